"""Each kind of load, against an earlier release of ours."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from benchmarks import observations
from benchmarks.bench import DESTINATIONS, Bench, settle
from benchmarks.dag_runs import installed_airflow
from benchmarks.epts import Merge
from benchmarks.measure import Cost, Failure, Result, measure, median
from benchmarks.redcap import RECORDS, UNLIMITED, Race, served
from benchmarks.scenarios import (
    commands,
    database_pairs,
    petl_import,
    radar_answers,
    redcap_dag,
    redcap_features,
    redcap_nightly,
    redcap_rules,
    redcap_workflow,
)
from tests.radar.studies import write_process
from tests.support.command import REDCAP_ETL

Cases = Iterator[tuple[str, Callable[[], Cost]]]  # each is measured before the next is asked for


def run(bench: Bench) -> Iterator[Result]:
    """The two take turns at going first. Their rows are compared in the other scenarios."""
    if not bench.options.release:
        raise Failure("name a checkout of an earlier release with --release")
    sides = [{"PYTHONPATH": str(bench.options.release.resolve())}, {}]
    for name in bench.options.case or GROUPS:
        for case, load in GROUPS[name](bench):
            costs: list[list[Cost]] = [[], []]
            for turn in range(bench.options.repeat):
                for side in (turn % 2, 1 - turn % 2):
                    with patch.dict(os.environ, sides[side]):
                        costs[side].append(load())
            earlier, ours = map(median, costs)
            note = f"{ours.wall / earlier.wall - 1:+.1%} time"
            yield Result(case, "release", earlier, ours, note, "")


def _redcap(name: str, race: Race) -> Cases:
    _load(replace(race, delayed=False))  # warms the stand-in
    yield f"{name}, {race.project.name} into {race.destination}", partial(_load, race)


def _load(race: Race) -> Cost:
    with race.bench.fresh(race.destination) as destination:
        return race.our_turn(destination)[0]


def small(bench: Bench) -> Cases:
    with served(bench, "classic", 100, needs_peer=False) as project:
        for kind in bench.destinations(*DESTINATIONS):
            yield from _redcap("full", Race(bench, project, kind))


def full(bench: Bench) -> Cases:
    for shape in bench.options.shape or RECORDS:
        with served(bench, shape, needs_peer=False) as project:
            for kind in bench.destinations(*DESTINATIONS):
                yield from _redcap("full", Race(bench, project, kind))
            again = Race(bench, project, "postgresql", prepare=Race.load_with_ours)
            yield from _redcap("reload", again)


def delayed(bench: Bench) -> Cases:
    with served(bench, "longitudinal", needs_peer=False) as project:
        race = Race(bench, project, "postgresql", delayed=True)
        yield from _redcap("delayed", race)
        rules = redcap_rules.every_tenth_field(bench, project)
        yield from _redcap("a tenth of the fields", replace(race, rules=rules))
        nightly = {"settings": redcap_nightly.SETTINGS, "prepare": redcap_nightly.load_then_edit}
        yield from _redcap("nightly", replace(race, **nightly))


def features(bench: Bench) -> Cases:
    for name, race in redcap_features.races(bench, needs_peer=False):
        yield from _redcap(name, race)
    records = bench.scaled(redcap_workflow.RECORDS_PER_TASK)
    with served(bench, "classic", records, needs_peer=False) as project:
        race = Race(bench, project, "postgresql", tasks=redcap_workflow.TASKS, settings=UNLIMITED)
        yield from _redcap("workflow", race)


def dags(bench: Bench) -> Cases:
    def load(race: Race) -> Cost:
        # Airflow keeps the package that it has imported, so each round needs a new one.
        # Without PYTHONSAFEPATH, both sides would import the package in the working directory.
        with (
            installed_airflow(bench, PYTHONSAFEPATH="1") as airflow,
            bench.fresh("postgresql") as destination,
        ):
            return redcap_dag.median_run_time(race, airflow, "study", destination, {})

    for shape, records in (("classic", 100), ("longitudinal", None)):
        with served(bench, shape, records, needs_peer=False) as project:
            _load(race := Race(bench, project, "postgresql"))  # warms the stand-in
            yield f"DAG run, {project.name}", partial(load, race)


def checks(bench: Bench) -> Cases:
    for shape in bench.options.shape or RECORDS:
        with commands.one_study(bench, shape) as (_, config):
            with patch.dict(os.environ, PYTHONPATH=str(bench.options.release.resolve())):
                measure(REDCAP_ETL, "run", config)  # as a release cannot read a later one's state
            yield f"verify {shape}", partial(measure, REDCAP_ETL, "verify", config)
    with commands.many_studies(bench) as configs:
        for words in (["check", "--offline"], ["check"]):
            yield " ".join(words), partial(measure, REDCAP_ETL, *words, configs[0].parent)


def petl(bench: Bench) -> Cases:
    def copy(source, kind: str, creates: bool) -> Cost:
        with bench.fresh(kind) as target, bench.folder() as folder:
            if not creates:
                observations.create(target)
            settle(target)
            return observations.run_job(folder, source, target, creates=creates)

    with bench.fresh("mariadb") as source:
        observations.seed(source, bench.scaled(petl_import.ROWS))
        yield "PETL import", partial(copy, source, "postgresql", True)
    with ExitStack() as stack:
        for name, source in database_pairs.seeded_sources(bench, stack).items():
            for kind in database_pairs.KINDS:
                yield f"PETL transfer, {name} to {kind}", partial(copy, source, kind, False)


def epts(bench: Bench) -> Cases:
    merges = {
        "plain": Merge(bench),
        "with a query source": Merge(bench, counts_by_query=True),
        "with half the rows there": Merge(bench, half_is_there=True),
    }
    for kind in bench.destinations("mariadb", "postgresql"):
        for name, merge in merges.items():
            yield f"epts merge in {kind}, {name}", partial(merge.alone_on, kind)


def radar(bench: Bench) -> Cases:
    def load() -> Cost:
        with bench.fresh("postgresql") as target:
            settle(target)
            return measure(REDCAP_ETL, "run", write_process(folder, target))

    with bench.folder() as folder:
        radar_answers.write_exports(folder / "exports", bench.scaled(radar_answers.ANSWERS))
        yield "RADAR-base answers", load


GROUPS = {g.__name__: g for g in (small, full, delayed, features, dags, checks, petl, epts, radar)}
