"""``verify`` against the load that it checks, and ``check`` of 200 configs against that of one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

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
        with one_study(bench, shape) as (name, config):
            load, verify = (measure(REDCAP_ETL, word, config) for word in ("run", "verify"))
            yield Result(f"verify {name}", "the load", load, verify, "", "")
    with many_studies(bench) as configs:
        for options in (["--offline"], []):
            paths = configs[0], configs[0].parent
            one, all_ = (measure(REDCAP_ETL, "check", *options, path) for path in paths)
            case = " ".join(["check", *options, f"of {len(configs)} configs"])
            yield Result(case, "one config", one, all_, f"{all_.wall / one.wall:.1f}x the time", "")


@contextmanager
def one_study(bench: Bench, shape: str) -> Iterator[tuple[str, Path]]:
    """Yield a large project's name and its config."""
    with (
        served(bench, shape, needs_peer=False) as project,
        bench.fresh("postgresql") as database,
        bench.folder() as folder,
    ):
        yield project.name, write_task(folder / "study.ini", project, database, db_ssl=False)


@contextmanager
def many_studies(bench: Bench) -> Iterator[list[Path]]:
    """Yield the configs of many small projects, all in one folder."""
    with (
        served(bench, "classic", 100, needs_peer=False) as project,
        bench.fresh("postgresql") as database,
        bench.folder() as folder,
    ):
        shared = {"db_ssl": False, "settings": UNLIMITED}
        yield [
            write_task(
                folder / f"study_{n}.ini", project, database, table_prefix=f"s{n}_", **shared
            )
            for n in range(bench.scaled(CONFIGS))
        ]
