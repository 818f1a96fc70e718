"""100 records, where starting up is most of the work."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measure import Result
from benchmarks.redcap import Race, served


def run(bench: Bench) -> Iterator[Result]:
    with served(bench, "classic", records=100) as project:
        for destination in bench.destinations("postgresql"):
            yield Race(bench, project, destination).run()
