"""Run health-data ETL config files unchanged, as Airflow DAGs or from the shell."""

from importlib import import_module
from typing import TYPE_CHECKING

from airflow_redcap_etl.core.version import __version__

__all__ = ["EtlTaskGroup", "RedcapHook", "__version__", "load_dags", "report_broken_configs", "run"]

# Imported on first use, so that the command does not wait for Airflow.
_MODULES = {
    "EtlTaskGroup": "factory",
    "RedcapHook": "hooks.redcap",
    "load_dags": "factory",
    "report_broken_configs": "factory",
    "run": "api",
}

if TYPE_CHECKING:
    from airflow_redcap_etl.api import run
    from airflow_redcap_etl.factory import EtlTaskGroup, load_dags, report_broken_configs
    from airflow_redcap_etl.hooks.redcap import RedcapHook
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
