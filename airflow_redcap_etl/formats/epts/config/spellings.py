"""Lists the keys beyond the model's: other spellings, those without effect, and those refused."""

from collections.abc import Iterator
from typing import Any

from airflow_redcap_etl.config.json_files import Object
from airflow_redcap_etl.formats.epts.config import model

Keys = dict[type[model.Node], str]

# From the README, and from releases before mid-2024 and after January 2025.
_RENAMED: dict[type[model.Node], dict[str, str]] = {
    model.Config: {
        "srcConnConf": "srcConnInfo",
        "dstConnConf": "dstConnInfo",
        "mainConnConf": "mainConnInfo",
        "syncRootDirectory": "etlRootDirectory",
    },
    model.Operation: {
        "maxRecordPerProcessing": "processingBatch",
        "maxSupportedEngines": "maxSupportedProcessors",
    },
    model.Selection: {"selfJoinTables": "auxExtractTable"},
    model.Joined: {"joiningType": "joinType"},
    model.Parent: {"mapping": "refMapping"},
    model.Destination: {"preferredDataSource": "prefferredDataSource"},
}
WITHOUT_EFFECT: Keys = {
    model.Node: "comments",
    model.Config: "waitTimeToCheckStatus classPath resumable modelType pojoPackageName"
    " defaultSourceTable ensureEtlStageTablesExist disableDefaultObjectCreation"
    " doNotWarnOnNoDstObjectFound",
    model.Connection: "maxActiveConnections maxIdleConnections minIdleConnections isolationLevel"
    " defaultAutoCommit",
    model.Operation: "fisicalCpuMultiplier useSharedConnectionPerThread minRecordsPerEngine"
    " disableMultithreadingSearch useMysqlInsertIgnore doNotSaveOperationProgress"
    " parallelProcessingStrategy",
    model.Table: "metadata removeForbidden useMysqlInsertIgnore excludedFieldsFromObjectDesc",
    model.Destination: "joinFields",
    model.RefMapping: "ignorable",
}
# These say again what the URL or the class's name says.
REDUNDANT: Keys = {
    model.Connection: "driveClassName driverClassName",
    model.ObjectSource: "objectLanguage",
}
# Keys that are known and left out, each with why and what to do instead.
REFUSED = {
    "validators": "Here there is nothing to check. Move them to the process, an item, a srcConf, a"
    " dstConf or a mapping.",
    "useAsDataSource": "An item's destinations are mapped together, before any is written. Move"
    " those that need this one's row into a childItemConf.",
    "csvDelimiter": "CSV files are always written with commas. Remove it.",
    "excludedFields": "List the columns in ignorableFields instead.",
    "onMultipleSrcObjectsFound": "A query's first row is taken. Choose it with ORDER BY.",
    "onMultipleDataSourceForSameMapping": "Say which one is meant in preferredDataSource.",
    "onMultipleDataSourceWithSameName": "Give each data source a name of its own.",
    "ignorableStartupScripts": "List the scripts that are to run in startupScripts instead.",
    "mustRestartInTheEnd": "A run always ends. Give the process a schedule and reRunable instead.",
}
TWO_SPELLINGS = "This is given in two spellings.", "Keep one."
_CONNECTIONS = {"SRC": "srcConnInfo", "DST": "dstConnInfo", "MAIN": "mainConnInfo"}
_APPLICATIONS = {"main": "srcConnInfo", "destination": "dstConnInfo"}


def keys_of(kind: type[model.Node], table: Keys) -> list[str]:
    return [key for base in kind.__mro__ for key in table.get(base, "").split()]


def as_list(value: Any) -> list[Any]:
    """Return the value as a list, as a single value may stand for one."""
    return value if isinstance(value, list) else [value]


def respell(kind: type[Any], written: Object) -> Iterator[str]:
    """Bring the object to today's spelling. Yield each key that it gives in two ways."""
    for key in list(written):
        written.move(key, "".join(key.split()))
    for base in kind.__mro__:
        for old, new in _RENAMED.get(base, {}).items():
            if written.get(old) and written.get(new):
                yield new
            elif written.get(new):
                written.pop(old, None)
            written.move(old, new)
    if kind is model.Config:
        _respell_process(written)
    elif kind is model.Operation and isinstance(mode := written.get("processingMode"), str):
        older = {"sequencial": "SERIAL", "parallel": "PARALLEL"}
        written["processingMode"] = older.get(mode, mode)
    elif isinstance(names := written.get("prefferredDataSource"), str):
        written["prefferredDataSource"] = names.replace(",", " ").split()
    elif isinstance(name := written.get("connectionToUse"), str):
        written["connectionToUse"] = _CONNECTIONS.get(name.upper(), name)


def _respell_process(written: Object) -> None:
    automatic = str(written.get("automaticStart")).lower()
    if automatic in ("true", "false"):
        written.move("automaticStart", "manualStart")
        written["manualStart"] = automatic == "false"
    applications = as_list(written.get("appsInfo"))
    if all(isinstance(each, Object) for each in applications):
        for application in applications:
            if key := _APPLICATIONS.get(str(application.get("applicationCode"))):
                written.setdefault(key, application.get("connInfo"))
        del written["appsInfo"]
    if "tablesConfigurations" in written:
        tables = as_list(written.pop("tablesConfigurations"))
        written["etlItemConfiguration"] = [
            *as_list(written.get("etlItemConfiguration") or []),
            *map(_item_of, tables),
        ]
    for old, parent, key in (
        ("finalizerFullClassName", "finalizer", "finalizerFullClassName"),
        ("observationDate", "params", "startDate"),
    ):
        if value := written.pop(old, None):
            written[parent] = written.get(parent) or Object(written.lines[old])
            if isinstance(written[parent], Object):
                written[parent].setdefault(key, value)


def _item_of(table: Any) -> Any:
    if not isinstance(table, Object):
        return table
    item = Object(table.line)
    item.update(disabled=table.pop("disabled", None), srcConf=table)
    return item
