"""What every step of one organisation's sync starts from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.errors import ConfigError, Problem
from airflow_redcap_etl.engine.job import Job, NamedLock
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.avni.config import Config
from airflow_redcap_etl.formats.avni.settings import AvniSettings


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AvniJob(Job):
    folder: Path
    config: Config
    settings: AvniSettings
    destination: Address

    needs_sql = True

    @property
    def homes(self) -> Sequence[Address]:
        return [self.destination]

    @property
    def own_schema(self) -> str:
        return (self.settings.schema or "{name}").replace("{name}", self.folder.name)

    @property
    def db_user(self) -> str:
        return self.settings.db_user or self.folder.name

    @property
    def owner(self) -> str:
        """Return the organisation's name, as all its processes share its tables and cutoff."""
        return f"avni {self.db_user}"

    @property
    def locks(self) -> Sequence[NamedLock]:
        return [NamedLock(self.owner, self.destination)]

    def file_problems(self) -> Iterator[Problem]:
        sources = (source for entry in self.config.dml for source in entry.sqls)
        names = [entry.sql for entry in self.config.ddl] + [n for s in sources for n in s.files]
        for name in dict.fromkeys(names):
            try:
                read_text(self.folder / name)
            except ConfigError as error:
                yield from error.problems
