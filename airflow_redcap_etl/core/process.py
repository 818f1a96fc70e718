"""A process: the graph of steps that a config compiles to."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeAlias

from airflow_redcap_etl.core.description import Description, InlineSecret
from airflow_redcap_etl.core.errors import EtlError, Problem
from airflow_redcap_etl.core.report import Mail, Report
from airflow_redcap_etl.core.run import Result, Run
from airflow_redcap_etl.core.settings import Settings
from airflow_redcap_etl.core.status import Status

MAX_BATCHES = 1024  # of a mapped step: Airflow's default max_map_length
NOTHING_TO_FETCH = "nothing_to_fetch"  # in a planning step's result: the other steps will be brief


class RetryPolicy(NamedTuple):
    """The retries that a config asks for, whatever the error. They win over the settings."""

    retries: int
    delay: timedelta


@dataclass(frozen=True, kw_only=True)
class Step(ABC):
    """One Airflow task, as a rule. Dots in its id nest it in groups."""

    id: str
    after: tuple[str, ...] = ()
    behind: tuple[str, ...] = ()  # steps that must have ended, well or badly
    retry_policy: RetryPolicy | None = None

    kind: ClassVar[str]
    retryable: ClassVar[bool] = True
    may_wait: ClassVar[bool] = False  # raises BusyError until its turn comes
    is_final: ClassVar[bool] = False  # runs last whatever happened, and cannot hide a failure
    shares_task: ClassVar[bool] = False  # runs in the task of the step before it, to save time

    @abstractmethod
    def run(self, run: Run) -> Result:
        """Do the work. The final step's ``rows``, a count per table, is the run's summary."""

    def forget(self, run: Run) -> None:  # noqa: B027
        """Stop counting the step as done, because its group is starting over."""


@dataclass(frozen=True, kw_only=True)
class MappedStep(Step):
    """A step that runs once per batch, where an earlier step decides how many there are."""

    planned_by: str
    max_parallel: int = 1

    def batches(self, planned: Result) -> list[int]:
        """Return the batch numbers, at least one, from that earlier step's result."""
        return list(range(planned["batches"][self.id]))


Node: TypeAlias = "Step | Group"


@dataclass(frozen=True, kw_only=True)
class Group:
    """Steps and other groups that run one after another, or side by side."""

    id: str
    members: tuple[Node, ...] = field(repr=False)
    attempts_all: bool = False  # whether a member starts although an earlier one has failed
    max_parallel: int = 1  # of the members of a group that attempts all
    # A retry runs every member again. Airflow cannot do that, so such a group goes in a Subtree.
    retry_policy: RetryPolicy | None = None


@dataclass(frozen=True, kw_only=True)
class Process:
    """What a config compiles to. A format subclasses it to answer the commands that apply."""

    id: str
    path: Path
    settings: Settings
    steps: tuple[Step, ...] = field(repr=False)  # each after those it depends on
    includes: tuple[Path, ...] = ()  # configs that are part of this one
    warnings: tuple[Problem, ...] = ()
    # All steps but the final one, where they do not simply follow one another.
    tree: Group | None = field(default=None, repr=False)
    quartz_cron: str | None = None  # the config's own schedule; the settings' wins

    format: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()  # the fields of RunOptions that it honours

    def steps_in_task(self, step: Step) -> list[Step]:
        """Return this step, and those after it that share its task."""
        following = self.steps[self._places[step.id] + 1 :]
        return [step, *takewhile(lambda later: later.shares_task, following)]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {step.id: place for place, step in enumerate(self.steps)}

    def planned_by(self, step_id: str) -> list[MappedStep]:
        """Return the steps whose batches this one decides."""
        return [s for s in self.steps if isinstance(s, MappedStep) and s.planned_by == step_id]

    def describe(self) -> Description:
        """Describe it offline and quickly, as Airflow asks each time it reads the DAG."""
        return Description()

    def form_options(self) -> tuple[str, ...]:
        """Return the options that its settings allow, which the trigger form offers."""
        return self.options

    def inline_secrets(self) -> list[InlineSecret]:
        return []

    def exclusive_tables(self, run: Run | None) -> list[tuple[str, str]]:
        """Return the (database, table) pairs it replaces; without a run, those known offline."""
        return []

    def mails(self, run: Run, report: Report | None) -> list[Mail]:
        """Return the mails that the config asks for; without a report, a test for each address."""
        return []

    def check_files(self) -> Iterator[Problem]:
        """Find problems, offline, in the files that steps read when they run."""
        return iter(())

    def check_services(self, run: Run) -> Iterator[Problem]:
        """Find problems with connections, rights and the source's design, changing nothing."""
        return iter(())

    def unfinished_run(self, run: Run) -> str | None:
        """Return the id of the run that ``--resume`` would continue."""
        return None

    def status(self, run: Run) -> list[Status]:
        """Return what each destination has stored about this process."""
        raise self._unsupported("status")

    def lag(self, run: Run) -> dict[str, str]:
        """Return what each part of the source holds that is not loaded yet, where it can tell."""
        return {}

    def set_cutoff(self, run: Run, cutoff: datetime) -> None:
        raise self._unsupported("state set")

    def reset_state(self, run: Run) -> None:
        raise self._unsupported("state reset")

    def verify(self, run: Run) -> list[str]:
        """Return a line for each way in which the live tables differ from the source."""
        raise self._unsupported("verify")

    def compare(self, run: Run, against: str) -> list[str]:
        """Return how the live tables differ from the original tool's, in the database named."""
        raise self._unsupported("compare")

    def _unsupported(self, command: str) -> EtlError:
        return EtlError(f"'{command}' does not apply to {self.format} processes.")
