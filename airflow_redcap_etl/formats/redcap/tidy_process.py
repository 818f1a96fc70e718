"""A project's settings compiled to a process with one task."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME, Address, RedcapEndpoint, Tls
from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem, listed, suggestion
from airflow_redcap_etl.core.location import Location, required
from airflow_redcap_etl.core.urls import is_url, local_path
from airflow_redcap_etl.formats.redcap.config import Autogen, TaskConfig, TextSource, Workflow
from airflow_redcap_etl.formats.redcap.config.entries import Entry, entry_from
from airflow_redcap_etl.formats.redcap.config.properties import DIRECT, PARSERS
from airflow_redcap_etl.formats.redcap.declared import Column
from airflow_redcap_etl.formats.redcap.process import RedcapProcess, process_of
from airflow_redcap_etl.formats.redcap.settings import ProjectSettings
from airflow_redcap_etl.formats.redcap.tidy.tables import ID_LENGTH
from airflow_redcap_etl.formats.redcap.tokens import checked_token

T = TypeVar("T")
# Those of REDCap-ETL's properties that a project takes under ``overrides``.
PROPERTIES = (
    *("ssl_verify", "ca_cert_file", "db_ssl", "db_ssl_verify"),
    *("batch_size", "time_limit", "extracted_record_count_check", "label_view_suffix"),
    *("autogen_remove_identifier_fields", "autogen_remove_notes_fields"),
)
_MAX_SCHEMA_BYTES = 63  # PostgreSQL's


def compile_project(
    process_id: str,
    path: Path,
    settings: ProjectSettings,
    *,
    token: str = "",
    name: str = "",
) -> RedcapProcess:
    """Return the process of the project that the settings file at ``path`` describes.

    A ``token`` takes the place of ``token_env``. ``name`` is the entry's, if its id differs.
    """
    values = _properties(settings, path)
    ca_file = path.parent / values["ca_cert_file"] if "ca_cert_file" in values else None
    redcap = required(settings.redcap, "redcap", path, "https://redcap.example.org/api/")
    url = _parsed(redcap, PARSERS["redcap_api_url"])
    variable = ""
    if not token and (settings.token_env or not url.startswith(AIRFLOW_SCHEME)):
        given = required(settings.token_env, "token_env", path, "REDCAP_TOKEN")
        variable = _parsed(given, _variable)
    destination = _destination(settings, name or process_id, path)
    if values.get("db_ssl") or values.get("db_ssl_verify"):
        verify = values.get("db_ssl_verify", False)
        destination = replace(destination, tls=Tls(True, verify, ca_file if verify else None))
    logic, filter_entry = settings.filter, None
    if logic:
        filter_entry = Entry("filter", logic.text, logic.file or Path("--set"), logic.line or 1)
    task = TaskConfig(
        path=path,
        is_tidy=True,
        endpoint=RedcapEndpoint(
            url,
            token and checked_token(token),
            values.get("ssl_verify", True),
            ca_file,
            url_name="the setting 'redcap'",
            token_name=f"the variable {variable}" if variable else "the token",
        ),
        token_env=variable,
        files_to=_files_to(settings, path),
        includes_log=_includes_log(settings, path, destination),
        extract_filter_logic=logic.text if logic else None,
        filter_entry=filter_entry,
        autogen=Autogen(
            remove_identifier_fields=values.get("autogen_remove_identifier_fields", False),
            remove_notes_fields=values.get("autogen_remove_notes_fields", False),
        ),
        destination=destination,
        generated_record_id_type=Column("", "varchar", ID_LENGTH),
        post_sql=_post_sql(settings, path, destination),
        db_foreign_keys=False,
        db_logging=False,
        config_name=name or process_id,
        **{key: value for key, value in values.items() if key in DIRECT},
    )
    return process_of(Workflow(None, path, (task,)), process_id, settings)


def _parsed(setting: Location, parse: Callable[[str], T]) -> T:
    try:
        return parse(setting.text.strip())
    except EtlError as error:
        problem = Problem(str(error), "", setting.file, setting.line, setting.key)
        raise ConfigError(problem) from None


def _variable(text: str) -> str:
    if not re.fullmatch(r"(?![0-9A-Fa-f]{32})[A-Za-z_][A-Za-z0-9_]*", text):
        fix = "Put the token in a variable, and write only its name here, as in REDCAP_TOKEN."
        raise EtlError("This is not the name of an environment variable.", fix)
    return text


def _properties(settings: ProjectSettings, path: Path) -> dict[str, Any]:
    values = {}
    for key, value in settings.overrides.items():
        entry = entry_from(key, value, path)
        try:
            if key not in PROPERTIES:
                fix = suggestion(key, PROPERTIES) or f"Use one of: {', '.join(PROPERTIES)}."
                raise EtlError("A project does not take this property.", fix)
            if not (isinstance(entry.value, str) and entry.value.strip()):
                raise EtlError("This needs one value.", "Give it one, or remove it.")
            values[key] = PARSERS[key](entry.value.strip())
        except EtlError as error:
            raise ConfigError(entry.problem(str(error))) from None
    return values


def _destination(settings: ProjectSettings, name: str, path: Path) -> Address:
    address = required(settings.to, "to", path, "sqlite:///study.db").database()
    if not (schema := settings.schema.replace("{name}", name)):
        return address
    if not re.fullmatch(r"\w[\w.-]*", schema) or len(schema.encode()) > _MAX_SCHEMA_BYTES:
        fix = f"Set 'schema' to at most {_MAX_SCHEMA_BYTES} letters, digits and underscores."
        raise ConfigError(Problem(f"'{schema}' cannot name a schema.", fix, path, key="schema"))
    return address.with_own_schema(schema)


def _files_to(settings: ProjectSettings, path: Path) -> str:
    if settings.files is None:
        return ""
    location = required(settings.files.to, "files.to", path, "/srv/study-files")
    if not is_url(location.text):
        _parsed(location, local_path)
    return location.url_or_path()


def _includes_log(settings: ProjectSettings, path: Path, to: Address) -> bool:
    if "log" in settings.include and to.kind in ("csv", "parquet"):
        fix = "Load into a database, or remove 'log' from 'include'."
        raise ConfigError(Problem("A folder of files cannot keep the log.", fix, path))
    return "log" in settings.include


def _post_sql(settings: ProjectSettings, path: Path, to: Address) -> tuple[TextSource, ...]:
    scripts = []
    if sql := settings.post_sql:
        scripts.append(
            TextSource(sql.file or Path(f"--set {sql.key}"), sql.key, sql.line or 1, sql.text)
        )
    if file := settings.post_sql_file:
        scripts.append(TextSource(Path(file.url_or_path()), file.key))
    if scripts and to.kind in ("csv", "parquet"):
        fix = f"Load into a database, or remove {listed([script.key for script in scripts])}."
        raise ConfigError(Problem("A folder of files cannot run SQL.", fix, path))
    return tuple(scripts)
