"""This format's entry in the catalog. Every command imports it, so the rest loads on use."""

from pathlib import Path

from airflow_redcap_etl.core.format import Format, imported_on_use
from airflow_redcap_etl.formats.redcap.settings import RedcapSettings


def _recognises(path: Path) -> bool:
    if path.suffix.lower() not in (".ini", ".json"):
        return False
    from airflow_redcap_etl.formats.redcap.config import recognises

    return recognises(path)


def _stable_name(path: Path) -> str | None:
    if not path.name.startswith("etl_config_"):
        return None
    from airflow_redcap_etl.formats.redcap.config import stable_name

    return stable_name(path)


REDCAP = Format(
    name="redcap",
    files="a REDCap-ETL .ini or .json file that sets redcap_api_url or db_connection",
    settings=RedcapSettings,
    recognises=_recognises,
    compile=imported_on_use(f"{__package__}.process:compile_process"),
    includes=imported_on_use(f"{__package__}.config:included_files"),
    stable_name=_stable_name,
)
