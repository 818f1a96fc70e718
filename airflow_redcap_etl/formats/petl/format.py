"""This format's line in the catalog. Every command imports it, so the rest loads on use."""

from pathlib import Path

from airflow_redcap_etl.core.format import Format
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.formats.petl.settings import PetlSettings


def _recognises(path: Path) -> bool:
    if path.suffix.lower() not in (".yml", ".yaml"):
        return False
    from airflow_redcap_etl.formats.petl.entries import is_job

    return is_job(path)


def _is_enabled(path: Path, settings: PetlSettings) -> bool:
    from airflow_redcap_etl.formats.petl.entries import is_entry

    return is_entry(path, settings)


def _compile(path: Path, process_id: str, settings: PetlSettings) -> Process:
    from airflow_redcap_etl.formats.petl.process import compile_process

    return compile_process(path, process_id, settings)


PETL = Format(
    name="petl",
    files="a PETL job's .yml file",
    settings=PetlSettings,
    recognises=_recognises,
    compile=_compile,
    is_enabled=_is_enabled,
)
