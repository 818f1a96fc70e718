"""The ``redcap-etl`` command."""

from collections.abc import Sequence
from pathlib import Path

import click

from airflow_redcap_etl.cli import (
    checking,
    dbt_sources,
    export,
    forget,
    history,
    migrate,
    pull,
    running,
    state,
)
from airflow_redcap_etl.cli.common import Failed
from airflow_redcap_etl.cli.output import complain, show_error
from airflow_redcap_etl.cli.parameters import OrderedGroup, argument
from airflow_redcap_etl.core.urls import local_path
from airflow_redcap_etl.core.version import __version__
from airflow_redcap_etl.runner import OptionError

DONE, WRONG_USAGE, FAILED = 0, 1, 2


@click.command()
@argument(
    "folder",
    type=click.Path(path_type=Path),
    required=False,
    help="The folder in which to keep its files.",
)
@click.option(
    "--ui",
    is_flag=True,
    help="Start Airflow's web pages instead, with the study and an example of each format.",
)
def demo(folder: Path | None, ui: bool) -> None:
    """Try it all on a sample study.

    Serves a made-up REDCap project on this machine, and loads it into SQLite by a real DAG run. It
    needs no token and no network.
    """
    from airflow_redcap_etl.demo import run_demo

    local_path(str(folder or ""))
    run_demo(folder, ui)


@click.group(
    cls=OrderedGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        pull.pull,
        running.run,
        checking.check,
        checking.plan,
        checking.rules,
        state.status,
        checking.verify,
        export.export,
        history.cut,
        history.diff,
        forget.forget,
        dbt_sources.dbt_sources,
        migrate.init,
        migrate.secrets,
        migrate.compare,
        demo,
        state.state,
    ],
)
@click.version_option(__version__, message="%(version)s", help="Print the version.")
def app() -> None:
    """Load REDCap projects and other health data into a database.

    A process is one load that can be run again and again: a config file, or a project in
    redcap-etl.yaml. To begin, try 'redcap-etl demo' or 'redcap-etl pull URL'.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        app.main(arguments, prog_name="redcap-etl")
    except SystemExit as exit:  # Click's 2 is wrong usage; REDCap-ETL's users know that as 1
        return {0: DONE, 2: WRONG_USAGE}.get(int(exit.code or 0), FAILED)
    except OptionError as error:
        complain(str(error))
        return WRONG_USAGE
    except Failed:
        pass
    except Exception as error:
        show_error(error)
    return FAILED
