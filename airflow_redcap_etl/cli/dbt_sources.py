"""``redcap-etl dbt-sources``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from airflow_redcap_etl.cli.common import Failed, inquiry, load_all
from airflow_redcap_etl.cli.output import complain
from airflow_redcap_etl.cli.parameters import path_argument, set_option
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.values import parse_duration
from airflow_redcap_etl.exports.step import exportable
from airflow_redcap_etl.runner import reading_option


@click.command()
@path_argument
@click.option(
    "--stale-after",
    default="26h",
    show_default=True,
    metavar="AGE",
    help="Have dbt warn when the data is this old, and fail at twice that age.",
)
@set_option
def dbt_sources(path: Path, stale_after: str, assignments: Sequence[str]) -> None:
    """Print a dbt sources.yml for the loaded tables."""
    import yaml

    from airflow_redcap_etl.exports.dbt import sources

    with reading_option("--stale-after"):
        age = parse_duration(stale_after)
    catalog = load_all(path, assignments)
    errors = [str(error) for error in catalog.broken.values()]
    found: list[dict[str, Any]] = []
    for process in catalog.processes:
        try:
            with inquiry() as run, exportable(process).dataset(run) as dataset:
                found += sources(dataset, age)
        except EtlError as error:
            errors.append(f"{process.id}: {error}")
    if found:
        print(yaml.safe_dump({"version": 2, "sources": found}, sort_keys=False, width=100), end="")
    if errors:
        complain("\n".join(errors))
        raise Failed
