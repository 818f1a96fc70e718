"""An export to Parquet and to DuckDB, against pandas.read_sql and to_parquet for each table."""

import sys
from collections.abc import Iterator
from pathlib import Path

import duckdb

from benchmarks.bench import Bench, settle
from benchmarks.measure import Cost, Result, measure, median
from benchmarks.redcap import UNLIMITED, served
from tests.support.command import REDCAP_ETL, redcap_etl
from tests.support.configs import write_task
from tests.support.databases import Database

PEER = Path(__file__).parents[1] / "peers" / "export_pandas.py"


def run(bench: Bench) -> Iterator[Result]:
    for shape in bench.options.shape or ["longitudinal"]:
        with served(bench, shape, needs_peer=False) as project:
            for kind in bench.destinations("postgresql", "mariadb", "sqlite"):
                with bench.fresh(kind) as database, bench.folder() as folder:
                    assert isinstance(database, Database), "pandas reads only databases."
                    config = write_task(folder / "study.ini", project, database, settings=UNLIMITED)
                    redcap_etl("run", config)
                    settle(database)
                    yield from _race(bench, f"{project.name} from {kind}", config, database)


def _race(bench: Bench, case: str, config: Path, database: Database) -> Iterator[Result]:
    tables = [name for (name,) in database.rows("SELECT table_name FROM _etl_tables")]
    peer: list[Cost] = []
    ours: dict[str, list[Cost]] = {"parquet": [], "duckdb": []}
    for _ in range(bench.options.repeat):
        with bench.folder() as folder:
            peer.append(measure(sys.executable, PEER, folder, *tables, SOURCE_URL=database.url))
            for format, costs in ours.items():
                words = ("export", config, "--to", folder / format, "--format", format)
                costs.append(measure(REDCAP_ETL, *words))
            differences = {format: _differences(folder, format, tables) for format in ours}
    for format, costs in ours.items():
        case_to = f"{case} to {format}"
        yield Result(case_to, "pandas", median(peer), median(costs), "", differences[format])


def _differences(folder: Path, format: str, tables: list[str]) -> str:
    """Return the tables whose rows differ. DuckDB compares across the two sides' types."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.execute("SET TimeZone = 'UTC'")
        if format == "duckdb":
            database.execute(f"ATTACH '{folder}/duckdb/study.duckdb' AS ours (READ_ONLY)")
        different = []
        for name in tables:
            ours = f'ours."{name}"' if format == "duckdb" else f"'{folder}/parquet/{name}.parquet'"
            sides = f"FROM '{folder}/{name}.parquet'", f"FROM {ours}"
            queries = (" EXCEPT ALL ".join(order) + " LIMIT 1" for order in (sides, sides[::-1]))
            if any(database.sql(query).fetchall() for query in queries):
                different.append(name)
    return ", ".join(different)
