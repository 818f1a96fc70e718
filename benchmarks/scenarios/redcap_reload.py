"""A second full load over the existing tables, against our first."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measure import Result, median
from benchmarks.redcap import RECORDS, Race, served


def run(bench: Bench) -> Iterator[Result]:
    for shape in bench.options.shape or RECORDS:
        with served(bench, shape, needs_peer=False) as project:
            for kind in bench.destinations("postgresql"):
                race, first, second = Race(bench, project, kind), [], []
                with bench.fresh(kind) as once:
                    race.load_with_ours(once)  # which also warms the stand-in
                    for _ in range(bench.options.repeat):
                        with bench.fresh(kind) as twice:
                            first.append(race.load_with_ours(twice))
                            second.append(race.load_with_ours(twice))
                            differences = race.differences(once, twice)
                case = f"{project.name} into {kind}"
                yield Result(case, "first load", median(first), median(second), "", differences)
