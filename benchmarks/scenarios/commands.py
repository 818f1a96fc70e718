"""``verify`` against the load that it checks, and ``check`` of 200 configs against that of one."""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.measure import Result, measure_often
from benchmarks.redcap import RECORDS, UNLIMITED, served
from tests.support.command import REDCAP_ETL
from tests.support.configs import write_task

CONFIGS = 200


def run(bench: Bench) -> Iterator[Result]:
    """Each command's exit status says that it found nothing wrong."""
    measure = partial(measure_often, bench.options.repeat)
    for shape in bench.options.shape or RECORDS:
        with (
            served(bench, shape, needs_peer=False) as project,
            bench.fresh("postgresql") as database,
            bench.folder() as folder,
        ):
            config = write_task(folder / "study.ini", project, database, db_ssl=False)
            load, verify = (measure(REDCAP_ETL, word, config) for word in ("run", "verify"))
            yield Result(f"verify {project.name}", "the load", load, verify, "", "")
    with (
        served(bench, "classic", 100, needs_peer=False) as project,
        bench.fresh("postgresql") as database,
        bench.folder() as folder,
    ):
        for number in range(count := bench.scaled(CONFIGS)):
            config = write_task(
                folder / f"study_{number}.ini",
                project,
                database,
                db_ssl=False,
                table_prefix=f"s{number}_",
                settings=UNLIMITED,
            )
        for options in (["--offline"], []):
            one, all_ = (measure(REDCAP_ETL, "check", *options, path) for path in (config, folder))
            case = " ".join(["check", *options, f"of {count} configs"])
            yield Result(case, "one config", one, all_, f"{all_.wall / one.wall:.1f}x the time", "")
