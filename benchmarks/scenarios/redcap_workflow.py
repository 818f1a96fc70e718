"""A workflow of 40 tasks, each of 1,000 records."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measure import Result
from benchmarks.redcap import UNLIMITED, Race, served

TASKS, RECORDS_PER_TASK = 40, 1000


def run(bench: Bench) -> Iterator[Result]:
    with served(bench, "classic", bench.scaled(RECORDS_PER_TASK)) as project:
        for kind in bench.destinations("postgresql"):
            yield Race(bench, project, kind, tasks=TASKS, settings=UNLIMITED).run()
