"""The job types that do work, each read from its ``configuration``."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from airflow_redcap_etl.formats.petl.config.datasources import Datasource
from airflow_redcap_etl.formats.petl.config.jobs import Library
from airflow_redcap_etl.formats.petl.config.sections import JobFile, Section

_LOAD_KEYS = ("datasource", "table", "schema", "dropAndRecreateTable", "extraColumns", "bulkCopy")
_WATERMARK_KEYS = (
    *("newWatermarkQuery", "previousWatermarkQuery"),
    *("deleteStatement", "updateWatermarkStatement"),
)
_LOG_LEVELS = ("Nothing", "Error", "Minimal", "Basic", "Detailed", "Debug", "Rowlevel")


@dataclass(eq=False)
class Hold:
    """Keeps the containers of a pipeline's datasources running until its last leaf ends."""

    pipeline: str
    datasources: tuple[Datasource, ...]
    last_leaf: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Leaf:
    """A job that does work of its own. There is a subclass for each such type."""

    id: str
    configuration: Section = field(repr=False)
    holds: tuple[Hold, ...] = ()
    source: Datasource | None = None
    target: Datasource | None = None
    table: str = ""

    @classmethod
    def read(cls, configuration: Section, library: Library) -> dict[str, Any]:
        """Return the values of this type's own fields."""
        return {}

    @property
    def is_repeatable(self) -> bool:
        """Say whether a run may do the job a second time."""
        return True

    def files(self) -> Iterator[JobFile]:
        return iter(())

    def fills_table_of(self, other: "Leaf") -> bool:
        return bool(self.table) and self._place == other._place

    @property
    def _place(self) -> tuple[Datasource | None, str]:
        return self.target, self.table.lower().removeprefix("dbo.")


class ExtraColumn(NamedTuple):
    name: str
    type: str
    value: str  # an expression in the source's SQL


class Incremental(NamedTuple):
    new_watermark: JobFile
    previous_watermark: JobFile
    delete: JobFile
    update_watermark: JobFile


class Partition(NamedTuple):
    scheme: str
    column: str
    value: str
    incremental: Incremental | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Import(Leaf):
    source: Datasource
    target: Datasource
    query: JobFile
    query_context: JobFile | None
    conditional: str = field(repr=False)
    schema: JobFile | None
    recreates: bool
    extra_columns: tuple[ExtraColumn, ...] = field(repr=False)
    partition: Partition | None
    test_only: bool

    # SQL Server's bulk copy matches columns by position, and gives a NULL the column's default.
    is_bulk_copy: ClassVar[bool]

    @classmethod
    def read(cls, configuration: Section, library: Library) -> dict[str, Any]:
        library.check_keys(configuration, ("extract", "load"))
        extract = configuration.section("extract", required=True)
        library.check_keys(extract, ("datasource", "query", "context", "conditional"))
        load = configuration.section("load", required=True)
        library.check_keys(load, (*_LOAD_KEYS, "partition") if cls.is_bulk_copy else _LOAD_KEYS)
        bulk_copy = library.check_keys(load.section("bulkCopy"), ("testOnly",))
        schema = load.file("schema")
        partition = _partition(load.section("partition"), library) if cls.is_bulk_copy else None
        extra_columns = tuple(
            ExtraColumn(*(column.text(key, required=True) for key in ExtraColumn._fields))
            for column in load.sections("extraColumns")
        )
        if (partition or extra_columns) and not schema:
            key = "partition" if partition else "extraColumns"
            raise load.error(key, "This needs a 'schema' file.", "Name one beside it.")
        return {
            "source": library.datasource(extract, "datasource"),
            "query": extract.required_file("query"),
            "query_context": extract.file("context"),
            "conditional": extract.text("conditional").strip(),
            "target": library.datasource(load, "datasource"),
            "table": load.text("table", required=True),
            "schema": schema,
            "recreates": bool(schema) and load.flag("dropAndRecreateTable", default=True),
            "extra_columns": extra_columns,
            "partition": partition,
            "test_only": bulk_copy.flag("testOnly"),
        }

    @property
    def is_repeatable(self) -> bool:
        return self.recreates or self.partition is not None  # any other import appends

    def files(self) -> Iterator[JobFile]:
        incremental = self.partition.incremental if self.partition else None
        return filter(None, (self.query_context, self.query, self.schema, *(incremental or ())))


def _partition(section: Section, library: Library) -> Partition | None:
    keys = ("scheme", "column", "value")
    library.check_keys(section, (*keys, "incremental"))
    files = library.check_keys(section.section("incremental"), ("enabled", *_WATERMARK_KEYS))
    is_incremental = files.flag("enabled")
    if not (section.text("scheme") or section.text("column") or is_incremental):
        return None
    scheme, column, value = (section.text(key, required=True).strip() for key in keys)
    if "${" in value:
        raise section.error("value", "Its variable has no value.", "Set it under 'parameters'.")
    incremental = (
        Incremental(*map(files.required_file, _WATERMARK_KEYS)) if is_incremental else None
    )
    return Partition(scheme, column, value, incremental)


class BulkImport(Import):
    is_bulk_copy = True


class SqlTransfer(Import):
    is_bulk_copy = False


@dataclass(frozen=True, kw_only=True, eq=False)
class SqlExecution(Leaf):
    target: Datasource
    scripts: tuple[JobFile, ...]
    delimiter: str

    @classmethod
    def read(cls, configuration: Section, library: Library) -> dict[str, Any]:
        library.check_keys(configuration, ("datasource", "scripts", "delimiter"))
        names = configuration.list_of_text("scripts", required=True)
        return {
            "target": library.datasource(configuration, "datasource"),
            "scripts": tuple(JobFile(name, configuration, "scripts") for name in names),
            "delimiter": configuration.text("delimiter").strip(),
        }

    @property
    def is_repeatable(self) -> bool:
        return False

    def files(self) -> Iterator[JobFile]:
        return iter(self.scripts)


@dataclass(frozen=True, kw_only=True, eq=False)
class CreateTable(Leaf):
    target: Datasource
    sql_file: JobFile | None
    source_table: str
    if_exists: str

    @classmethod
    def read(cls, configuration: Section, library: Library) -> dict[str, Any]:
        library.check_keys(configuration, ("source", "target"))
        source = configuration.section("source", required=True)
        library.check_keys(source, ("sqlFile", "datasource", "tableName"))
        target = configuration.section("target", required=True)
        library.check_keys(target, ("datasource", "tableName", "actionIfExists"))
        sql_file = source.file("sqlFile")
        if bool(sql_file) == bool(source.text("datasource") and source.text("tableName")):
            fix = "Give sqlFile, or else datasource and tableName."
            raise configuration.error("source", "This names no source, or two.", fix)
        return {
            "source": None if sql_file else library.datasource(source, "datasource"),
            "source_table": source.text("tableName"),
            "sql_file": sql_file,
            "target": library.datasource(target, "datasource"),
            "table": target.text("tableName", required=True),
            "if_exists": target.choice("actionIfExists", ("drop", "dropIfChanged"), "keep"),
        }

    @property
    def is_repeatable(self) -> bool:
        return self.if_exists == "keep"  # the appends and scripts that fill it are done only once

    def files(self) -> Iterator[JobFile]:
        return filter(None, [self.sql_file])


@dataclass(frozen=True, kw_only=True, eq=False)
class Kettle(Leaf):
    file: JobFile
    level: str
    plugins: tuple[str, ...]

    @classmethod
    def read(cls, configuration: Section, library: Library) -> dict[str, Any]:
        job = configuration.section("job", required=True)
        file = job.required_file("filePath")
        if file.path.suffix.lower() not in (".kjb", ".ktr"):
            raise job.error("filePath", "This is not a Kettle file.", "Name a .kjb or a .ktr.")
        level = job.choice("logLevel", _LOG_LEVELS, "Minimal")
        return {"file": file, "level": level, "plugins": tuple(job.list_of_text("plugins"))}

    def files(self) -> Iterator[JobFile]:
        return iter([self.file])
