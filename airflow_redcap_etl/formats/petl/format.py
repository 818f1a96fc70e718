"""This format's catalog entry. Every command imports it, so the rest is imported on use."""

from pathlib import Path

from airflow_redcap_etl.core.format import Format, imported_on_use
from airflow_redcap_etl.formats.petl.settings import PetlSettings


def _recognises(path: Path) -> bool:
    if path.suffix.lower() not in (".yml", ".yaml"):
        return False
    from airflow_redcap_etl.formats.petl.entries import is_job

    return is_job(path)


PETL = Format(
    name="petl",
    files="a PETL job's .yml file",
    settings=PetlSettings,
    recognises=_recognises,
    compile=imported_on_use(f"{__package__}.process:compile_process"),
    is_enabled=imported_on_use(f"{__package__}.entries:is_entry"),
)
