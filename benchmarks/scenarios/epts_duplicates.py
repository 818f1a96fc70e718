"""The same merge, where half of the rows are in the destination already."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.epts import Merge
from benchmarks.measure import Result


def run(bench: Bench) -> Iterator[Result]:
    return Merge(bench, half_is_there=True).run()
