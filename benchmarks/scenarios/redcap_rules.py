"""Rules that use a tenth of the fields, from the delayed server."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measure import Result
from benchmarks.redcap import Race, generated_rules, served
from tests.support.standin import ServedProject


def run(bench: Bench) -> Iterator[Result]:
    for shape in bench.options.shape or ["longitudinal"]:
        with served(bench, shape) as project:
            rules = every_tenth_field(bench, project)
            for destination in bench.destinations("postgresql"):
                yield Race(bench, project, destination, delayed=True, rules=rules).run()


def every_tenth_field(bench: Bench, project: ServedProject) -> str:
    lines = generated_rules(bench, project)
    kept = list(dict.fromkeys(line for line in lines if line.startswith("FIELD")))[::10]
    return "\n".join(line for line in lines if line.startswith("TABLE") or line in kept)
