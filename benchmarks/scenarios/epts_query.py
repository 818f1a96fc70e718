"""The same merge, with a query source that counts each parent's children."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.epts import Merge
from benchmarks.measure import Result


def run(bench: Bench) -> Iterator[Result]:
    return Merge(bench, counts_by_query=True).run()
