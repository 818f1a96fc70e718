"""A full load of each shape into each destination."""

from collections.abc import Iterator

from benchmarks.bench import DESTINATIONS, Bench
from benchmarks.measure import Result
from benchmarks.redcap import RECORDS, Race, served


def run(bench: Bench) -> Iterator[Result]:
    for shape in bench.options.shape or RECORDS:
        with served(bench, shape) as project:
            for destination in bench.destinations(*DESTINATIONS):
                yield Race(bench, project, destination).run()
