"""A setting that names a folder or a database."""

from dataclasses import dataclass, field
from pathlib import Path

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem
from airflow_redcap_etl.core.urls import is_url, parse_database_url


@dataclass(frozen=True)
class Location:
    """A URL, or a path from the settings file's folder (with ``--set``, the working one)."""

    text: str = field(repr=False)
    key: str
    file: Path | None = None
    line: int | None = None

    @property
    def _base(self) -> Path:
        return self.file.parent if self.file else Path.cwd()

    def url_or_path(self) -> str:
        return self.text if is_url(self.text) else str((self._base / self.text).resolve())

    def database(self) -> Address:
        try:
            return parse_database_url(self.text, self._base)
        except EtlError as error:
            raise ConfigError(Problem(str(error), "", self.file, self.line, self.key)) from None


def required(location: Location | None, key: str, config: Path, example: str) -> Location:
    if location is None:
        fix = f"Give it in redcap-etl.yaml or with --set, as in {key}={example}."
        raise ConfigError(Problem(f"The setting '{key}' is missing.", fix, config))
    return location
