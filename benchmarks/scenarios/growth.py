"""Each format's large load at ten times its size, against our own at the usual size."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import observations
from benchmarks.bench import Bench
from benchmarks.epts import Merge
from benchmarks.measure import Cost, Result, measure
from benchmarks.redcap import RECORDS, UNLIMITED, Race, served
from benchmarks.scenarios import petl_import, radar_answers
from tests.radar.studies import write_process
from tests.support.command import REDCAP_ETL
from tests.support.databases import Database

FACTOR = 10
Loaded = tuple[Cost, int]  # with the number of records or rows that arrived


def count(database: Database, table: str) -> int:
    return database.rows(f"SELECT COUNT(*) FROM {table}")[0][0]


def redcap(shape: str, bench: Bench, factor: int) -> Loaded:
    with served(bench, shape, bench.scaled(RECORDS[shape]) * factor, needs_peer=False) as project:
        for _ in range(2):  # the first warms the stand-in
            with bench.fresh("postgresql") as database:
                cost = Race(bench, project, "postgresql", settings=UNLIMITED).load_with_ours(
                    database
                )
                records = count(database, "_etl_records")
    return cost, records


def petl(bench: Bench, factor: int) -> Loaded:
    with bench.fresh("mariadb") as source, bench.fresh("postgresql") as target, bench.folder() as f:
        observations.seed(source, bench.scaled(petl_import.ROWS) * factor)
        return petl_import.ours(source, target, f), count(target, "obs")


def epts(bench: Bench, factor: int) -> Loaded:
    with bench.fresh("postgresql") as source, bench.fresh("postgresql") as target:
        return Merge(bench, factor=factor).alone(source, target), count(target, "obs")


def radar(bench: Bench, factor: int) -> Loaded:
    with bench.folder() as folder, bench.fresh("postgresql") as target:
        radar_answers.write_exports(
            folder / "exports", bench.scaled(radar_answers.ANSWERS) * factor
        )
        cost = measure(REDCAP_ETL, "run", write_process(folder, target))
        return cost, count(target, "observation")


LOADS: dict[str, Callable[[Bench, int], Loaded]] = {
    **{shape: partial(redcap, shape) for shape in RECORDS},
    **{"petl": petl, "epts": epts, "radar": radar},
}


def run(bench: Bench) -> Iterator[Result]:
    for name in bench.options.load or LOADS:
        (usual, few), (large, many) = (LOADS[name](bench, factor) for factor in (1, FACTOR))
        differences = "" if many == few * FACTOR > 0 else f"{many} rows against {few}"
        note = f"{large.wall / usual.wall:.1f}x the time"
        yield Result(f"{name}, {many} rows", "usual size", usual, large, note, differences)
