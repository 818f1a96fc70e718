"""This format's line in the catalog. Every command imports it, so the rest loads on use."""

from collections.abc import Iterable
from pathlib import Path

from airflow_redcap_etl.core.format import Format
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.formats.redcap.settings import RedcapSettings


def _recognises(path: Path) -> bool:
    if path.suffix.lower() not in (".ini", ".json"):
        return False
    from airflow_redcap_etl.formats.redcap.config import recognises

    return recognises(path)


def _compile(path: Path, process_id: str, settings: RedcapSettings) -> Process:
    from airflow_redcap_etl.formats.redcap.process import compile_process

    return compile_process(path, process_id, settings)


def _includes(path: Path) -> Iterable[Path]:
    from airflow_redcap_etl.formats.redcap.config import included_files

    return included_files(path)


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
    compile=_compile,
    includes=_includes,
    stable_name=_stable_name,
)
