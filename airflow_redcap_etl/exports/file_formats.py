"""The formats that can be written, and what an export's settings say before any data is read."""

import re
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import NamedTuple

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME
from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem
from airflow_redcap_etl.core.export_settings import ExportSettings, FormatName
from airflow_redcap_etl.core.urls import is_url, local_path

_STORES = r"(?:s3a?|gc?s|az|abfss?)://"


class FileFormat(NamedTuple):
    name: FormatName
    suffix: str
    writer: str  # below exports.writers, and imported on use
    library: str = ""  # which the extra of the format's name installs
    holds_all_tables: bool = False  # so that a path with its suffix means one file


FORMATS = {
    each.name: each
    for each in (
        FileFormat("duckdb", ".duckdb", "duckdb:DuckdbWriter", "duckdb", holds_all_tables=True),
        FileFormat("parquet", ".parquet", "parquet:ParquetWriter"),
        FileFormat("delta", ".delta", "delta:DeltaWriter", "deltalake"),
        FileFormat("csv", ".csv", "csv:CsvWriter"),
        FileFormat("excel", ".xlsx", "excel:ExcelWriter", "xlsxwriter", holds_all_tables=True),
        FileFormat("stata", ".dta", "statistics:StataWriter", "pyreadstat"),
        FileFormat("spss", ".sav", "statistics:SpssWriter", "pyreadstat"),
    )
}


def format_of(path: str) -> FileFormat | None:
    """Return the format that a path's extension stands for."""
    suffix = PurePosixPath(path).suffix.lower()
    return next((each for each in FORMATS.values() if each.suffix == suffix), None)


def require_library(format: FileFormat) -> None:
    if format.library and not find_spec(format.library):
        raise EtlError(
            f"The {format.name} format needs the library {format.library}, which is not installed.",
            f"Install it with: pip install 'airflow-redcap-etl[{format.name}]'",
        )


def checked_format(settings: ExportSettings) -> FileFormat:
    """Return the export's format, or refuse settings that cannot work. Nothing is looked up."""
    to = settings.to
    try:
        return _checked_format(settings)
    except EtlError as error:
        raise ConfigError(Problem(str(error), "", to.file, to.line, to.key)) from None


def _checked_format(settings: ExportSettings) -> FileFormat:
    to, deidentification = settings.to.text, settings.deidentification
    if not is_url(to):
        local_path(to)
    elif not re.fullmatch(rf"{_STORES}[^/:?#]+(/[^?#*]*)?", to):  # never quoted: it may hold a key
        raise EtlError(
            "This is not the URL of an object store, or it holds a login.",
            "Give a path, s3://bucket/folder, gs://... or az://..., and a login in 'connection'.",
        )
    if settings.connection and not (is_url(to) and settings.connection.startswith(AIRFLOW_SCHEME)):
        fix = "Write it as airflow://<conn_id>, and only for an object store."
        raise EtlError("This export cannot use its 'connection'.", fix)
    if deidentification and not (deidentification.key or AIRFLOW_SCHEME).startswith(AIRFLOW_SCHEME):
        fix = "Name its connection, as airflow://<conn_id>, or its variable, in key_env."
        raise EtlError("The key itself must not be written in the settings.", fix)
    implied = format_of(to)
    if settings.format and implied and implied.name != settings.format:
        fix = "Change the one or the other."
        raise EtlError(f"The extension {implied.suffix} is not that of {settings.format}.", fix)
    if not (format := FORMATS[settings.format] if settings.format else implied):
        fix = f"Add --format, or the setting 'format', with one of: {', '.join(FORMATS)}."
        raise EtlError("The export has no format, and its name has no known extension.", fix)
    return format
