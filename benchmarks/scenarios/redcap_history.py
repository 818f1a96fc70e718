"""What history adds to a first and a nightly load, and one record's diff among many changes."""

from collections.abc import Iterator

from benchmarks.bench import Bench, settle
from benchmarks.measure import Cost, Result, measure, measure_often, median
from benchmarks.redcap import RECORDS, Race, served
from benchmarks.scenarios.redcap_nightly import SETTINGS, edit_records
from tests.support.command import REDCAP_ETL, redcap_etl
from tests.support.configs import write_task
from tests.support.databases import Database
from tests.support.standin import ServedProject

RECORDS_FOR_DIFF = 22_500  # which have ten million values


def run(bench: Bench) -> Iterator[Result]:
    with served(bench, "longitudinal", needs_peer=False) as project:
        for kind in bench.destinations("sqlite", "postgresql"):
            yield from _loads(bench, project, kind)
    records = bench.scaled(RECORDS_FOR_DIFF)
    with served(bench, "longitudinal", records, needs_peer=False) as project:
        for kind in bench.destinations("sqlite", "postgresql"):
            yield _diff(bench, project, kind)


def _loads(bench: Bench, project: ServedProject, kind: str) -> Iterator[Result]:
    costs: dict[tuple[str, bool], list[Cost]] = {}
    for _ in range(bench.options.repeat + 1):  # the first round warms the stand-in
        for history in (False, True):
            race = Race(bench, project, kind, settings=SETTINGS | {"history": history})
            with bench.fresh(kind) as destination:
                for load in ("first", "nightly"):
                    costs.setdefault((load, history), []).append(race.load_with_ours(destination))
                    settle(destination)
                    if load == "first":
                        edit_records(project, bench.scaled(RECORDS["longitudinal"]))
    for load in ("first", "nightly"):
        off, on = (median(costs[load, history][1:]) for history in (False, True))
        note = f"history adds {on.wall / off.wall - 1:.0%}, and {on.cpu / off.cpu - 1:.0%} of CPU"
        yield Result(f"{load} load of {project.name} into {kind}", "no history", off, on, note, "")


def _diff(bench: Bench, project: ServedProject, kind: str) -> Result:
    """History begins with one record, so that every value of the others is a change."""
    with bench.fresh(kind) as database, bench.folder() as folder:
        assert isinstance(database, Database)
        settings = SETTINGS | {"history": True}
        config = write_task(folder / "a.ini", project, database, db_ssl=False, settings=settings)
        redcap_etl("run", config, "--records", "1")
        redcap_etl("cut", config, "first")
        adding = measure(REDCAP_ETL, "run", config)
        settle(database)
        ((changes,),) = database.rows("SELECT COUNT(*) FROM redcap_changes")
        commands = (("status", config), ("diff", config, "--from", "first", "--record", "2"))
        rounds = bench.options.repeat
        status, diff = (measure_often(rounds, REDCAP_ETL, *words) for words in commands)
    note = f"{changes:,} changes stored, by a load of {adding.wall:.0f} s"
    return Result(f"diff of one record in {kind}", "status", status, diff, note, "")
