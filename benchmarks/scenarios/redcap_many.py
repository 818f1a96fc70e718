"""30 small projects on a delayed server: ``run FOLDER`` against REDCap-ETL's cron lines in turn."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.bench import Bench, Destination
from benchmarks.measure import Cost, Result, measure, median
from benchmarks.redcap import DELAY, Race, served
from tests.support.command import REDCAP_ETL
from tests.support.configs import write_task

PROJECTS = 30
# REDCap-ETL keeps only the last project's rows in these, and we keep every project's.
SYSTEM_TABLES = ("redcap_metadata", "redcap_project_info")


def run(bench: Bench) -> Iterator[Result]:
    """Each project has its own prefix in one database. The request budget is the default one."""
    count = bench.scaled(PROJECTS)
    with served(bench, "classic", records=100) as project:
        project.control("latency", **DELAY)
        races = {
            kind: [
                Race(bench, project, kind, properties={"table_prefix": f"s{number}_"})
                for number in range(count)
            ]
            for kind in bench.destinations("postgresql")
        }
        for kind, each in races.items():
            peer_costs, our_costs, differences = [], [], ""
            for _ in range(bench.options.repeat):
                with ExitStack() as stack:
                    theirs, ours = (stack.enter_context(bench.fresh(kind)) for _ in range(2))
                    peer_costs.append(_in_turn([race.load_with_peer(theirs) for race in each]))
                    folder = _configs(stack.enter_context(bench.folder()), each, ours)
                    our_costs.append(measure(REDCAP_ETL, "run", folder))
                    differences = each[0].differences(theirs, ours, *SYSTEM_TABLES)
            case = f"{count} of {project.name} into {kind}"
            yield Result(case, "REDCap-ETL", median(peer_costs), median(our_costs), "", differences)


def _configs(folder: Path, races: list[Race], destination: Destination) -> Path:
    for number, race in enumerate(races):
        path = folder / f"study_{number}.ini"
        write_task(path, race.project, destination, db_ssl=False, **race.properties)
    return folder


def _in_turn(costs: list[Cost]) -> Cost:
    wall, cpu = sum(cost.wall for cost in costs), sum(cost.cpu for cost in costs)
    return Cost(wall, cpu, max(cost.megabytes for cost in costs))
