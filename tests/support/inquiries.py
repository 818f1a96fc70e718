"""What ``check`` and ``status`` would say of a config."""

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.cli.common import inquiry


def problems_of(config, **settings):
    process = load_process(config, settings)
    with inquiry() as run:
        return [str(each) for each in (*process.check_files(), *process.check_services(run))]


def lag_of(config):
    with inquiry() as run:
        return load_process(config).lag(run)


def status_of(config):
    with inquiry() as run:
        return load_process(config).status(run)[0]
