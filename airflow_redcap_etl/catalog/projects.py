"""The entries under ``projects`` in a settings file, as a format beside the others.

Every command imports this module, so REDCap's own are imported on use.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_redcap_etl.catalog.settings_file import FILE_NAME, Setting, project_name
from airflow_redcap_etl.core.format import Format
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.formats.redcap.settings import ProjectSettings


def _compile(path: Path, process_id: str, settings: ProjectSettings) -> Process:
    from airflow_redcap_etl.formats.redcap.tidy_process import compile_project

    file, name = path.with_name(FILE_NAME), project_name(path) or ""
    # Tasks find the project again by this path.
    return replace(compile_project(process_id, file, settings, name=name), path=path)


PROJECTS = Format(
    name="redcap",
    files=f"an entry under 'projects' in {FILE_NAME}",
    settings=ProjectSettings,
    recognises=lambda path: project_name(path) is not None,
    compile=_compile,
)


def share_of_default(setting: Setting, format: Format[Any]) -> Iterator[Setting]:
    """Yield this format's part of a default that both projects and configs may have."""
    value = setting.value
    if setting.name == "overrides" and isinstance(value, dict):
        yield replace(setting, value={k: v for k, v in value.items() if _takes(format, k)})
    else:
        yield setting


def _takes(format: Format[Any], key: str) -> bool:
    from airflow_redcap_etl.formats.redcap.config.properties import safeguard_like
    from airflow_redcap_etl.formats.redcap.tidy_process import PROPERTIES

    if format is PROJECTS:  # what is meant to keep data out must be refused, never passed over
        return key in PROPERTIES or safeguard_like(key) is not None
    return format.name == PROJECTS.name or key not in PROPERTIES
