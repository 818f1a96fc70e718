"""What every step of one RADAR-base process starts from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.core.urls import without_secrets
from airflow_redcap_etl.engine.job import Job
from airflow_redcap_etl.formats.radar.format import ksql_files
from airflow_redcap_etl.formats.radar.settings import RadarSettings

if TYPE_CHECKING:
    from airflow_redcap_etl.formats.radar.ksql.script import Script


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RadarJob(Job):
    folder: Path
    settings: RadarSettings
    source: str  # a URL, or an absolute path
    destination: Address

    needs_sql = True

    @property
    def homes(self) -> Sequence[Address]:
        return [self.destination]

    @property
    def source_label(self) -> str:
        return without_secrets(re.sub(r"://.*@", "://", self.source))

    def script(self) -> "Script":
        """Return the queries as they are now, with their names and types checked."""
        from airflow_redcap_etl.formats.radar.evaluator.queries import check_script
        from airflow_redcap_etl.formats.radar.ksql.script import read_script

        files = [self.folder / name for name in self.settings.queries] or ksql_files(self.folder)
        script = read_script(files, self.folder)
        check_script(script)
        return script

    def script_in(self, run: Run) -> "Script":
        """Return the queries, which are read once for all the steps that share an interpreter."""
        return run.resources.once((self, "script"), self.script)
