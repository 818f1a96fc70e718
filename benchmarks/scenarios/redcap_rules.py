"""Rules that use a tenth of the fields, from the delayed server."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measure import Result
from benchmarks.redcap import Race, served
from tests.support.command import redcap_etl
from tests.support.configs import write_task
from tests.support.standin import ServedProject


def run(bench: Bench) -> Iterator[Result]:
    for shape in bench.options.shape or ["longitudinal"]:
        with served(bench, shape) as project:
            rules = _every_tenth_field(bench, project)
            for destination in bench.destinations("postgresql"):
                yield Race(bench, project, destination, delayed=True, rules=rules).run()


def _every_tenth_field(bench: Bench, project: ServedProject) -> str:
    with bench.folder() as folder:
        config = write_task(folder / "study.ini", project, db_connection="CSV:.")
        lines = redcap_etl("rules", config).splitlines()
    kept = list(dict.fromkeys(line for line in lines if line.startswith("FIELD")))[::10]
    return "\n".join(line for line in lines if line.startswith("TABLE") or line in kept)
