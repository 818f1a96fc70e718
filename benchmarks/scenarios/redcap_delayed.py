"""A full load from a server delayed 0.2 s a request and 2 microseconds a cell."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measure import Result
from benchmarks.redcap import RECORDS, Race, served


def run(bench: Bench) -> Iterator[Result]:
    for shape in bench.options.shape or RECORDS:
        with served(bench, shape) as project:
            for destination in bench.destinations("postgresql"):
                yield Race(bench, project, destination, delayed=True).run()
