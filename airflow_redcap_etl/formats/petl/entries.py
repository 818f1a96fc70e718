"""Which files are jobs, and which jobs run by themselves."""

import re
from pathlib import Path

from airflow_redcap_etl.config.yaml_files import read_map
from airflow_redcap_etl.core.errors import ConfigError
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.petl.config.application import Application
from airflow_redcap_etl.formats.petl.config.variables import REFERENCE
from airflow_redcap_etl.formats.petl.expansion import AZURE, ITERATING, PIPELINE
from airflow_redcap_etl.formats.petl.process import open_library
from airflow_redcap_etl.formats.petl.settings import PetlSettings
from airflow_redcap_etl.formats.petl.steps import LEAF_TYPES

_TYPES = (*LEAF_TYPES, PIPELINE, ITERATING, AZURE)
_KNOWN_TYPE = re.compile(rf"""\btype["']?\s*:\s*["']?(?:{"|".join(_TYPES)})\b""")
_JOB_KEY = re.compile(r"^(?:type|path|configuration)\s*:", re.MULTILINE)


def is_job(path: Path) -> bool:
    if re.match(r"application[.-]", path.name):
        return False
    try:
        text = read_text(path)
    except ConfigError:
        return _is_among_jobs(path)
    return bool(_KNOWN_TYPE.search(text) or (_JOB_KEY.search(text) and _is_among_jobs(path)))


def _is_among_jobs(path: Path) -> bool:
    try:
        application = Application(path)
        is_datasource = path.parent == application.datasource_dir != application.job_dir
        return path.is_file() and path.is_relative_to(application.job_dir) and not is_datasource
    except (ConfigError, OSError):
        return False


def is_entry(path: Path, settings: PetlSettings) -> bool:
    """Say whether the job has a schedule or runs at start-up. If not, it may be a template."""
    library = open_library(path, settings)
    if settings.schedule or path.resolve() in library.application.startup_jobs():
        return True
    written = read_map(path, last_wins=True)
    try:
        job = library.entry(path)
    except ConfigError:
        if REFERENCE.search(str(written.get("path"))) and "schedule" not in written:
            return False  # a template, which only its caller's parameters complete
        raise
    # One of an unknown type is compiled too, so that it is reported.
    return library.cron(job) is not None or job.type not in _TYPES
