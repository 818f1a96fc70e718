"""The night after 1% of the records changed, from the delayed server. We load incrementally."""

import secrets
from collections.abc import Iterator

from benchmarks.bench import Bench, Destination
from benchmarks.measure import Result
from benchmarks.redcap import RECORDS, Race, served
from tests.support.standin import ServedProject

SETTINGS = {"incremental": True, "redcap_timezone": "UTC"}


def run(bench: Bench) -> Iterator[Result]:
    with served(bench, "longitudinal") as project:
        for destination in bench.destinations("postgresql"):
            race = Race(bench, project, destination, delayed=True, settings=SETTINGS)
            race.prepare = load_then_edit
            yield race.run()


def load_then_edit(race: Race, ours: Destination) -> None:
    race.load_with_ours(ours)
    edit_records(race.project, race.bench.scaled(RECORDS["longitudinal"]))


def edit_records(project: ServedProject, records: int) -> None:
    for record in range(1, records + 1, 100):
        project.control(
            "save_record",
            project=project.name,
            record=str(record),
            event="enrollment_arm_1",
            values={"text_1": f"edit {secrets.token_hex(4)}"},  # new in every round
        )
