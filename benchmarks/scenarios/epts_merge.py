"""An epts-etl merge of a million parent and child rows, with history."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.epts import Merge
from benchmarks.measure import Result


def run(bench: Bench) -> Iterator[Result]:
    return Merge(bench).run()
