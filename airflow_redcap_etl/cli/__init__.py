"""The ``redcap-etl`` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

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
from airflow_redcap_etl.core.urls import local_path
from airflow_redcap_etl.core.version import __version__
from airflow_redcap_etl.runner import OptionError

DONE, WRONG_USAGE, FAILED = 0, 1, 2

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(pull.pull)
app.command()(running.run)
app.command()(checking.check)
app.command()(checking.plan)
app.command()(checking.rules)
app.command()(state.status)
app.command()(checking.verify)
app.command()(export.export)
app.command()(history.cut)
app.command()(history.diff)
app.command()(forget.forget)
app.command()(dbt_sources.dbt_sources)
app.command()(migrate.init)
app.command()(migrate.secrets)
app.command()(migrate.compare)
app.add_typer(state.app, name="state")


@app.command()
def demo(
    folder: Annotated[
        Path | None, typer.Argument(metavar="FOLDER", help="The folder in which to keep its files.")
    ] = None,
    ui: Annotated[
        bool,
        typer.Option(
            "--ui",
            help="Start Airflow's web pages instead, with the study and an example of each format.",
        ),
    ] = False,
) -> None:
    """Try it all on a sample study.

    Serves a made-up REDCap project on this machine, and loads it into SQLite by a real DAG run. It
    needs no token and no network.
    """
    from airflow_redcap_etl.demo import run_demo

    local_path(str(folder or ""))
    run_demo(folder, ui)


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Load REDCap projects and other health data into a database.

    A process is one load that can be run again and again: a config file, or a project in
    redcap-etl.yaml. To begin, try 'redcap-etl demo' or 'redcap-etl pull URL'.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        typer.main.get_command(app).main(arguments, prog_name="redcap-etl")
    except SystemExit as exit:  # Typer's 2 is wrong usage; REDCap-ETL's users know that as 1
        return {0: DONE, 2: WRONG_USAGE}.get(int(exit.code or 0), FAILED)
    except OptionError as error:
        complain(str(error))
        return WRONG_USAGE
    except Failed:
        pass
    except Exception as error:
        show_error(error)
    return FAILED
