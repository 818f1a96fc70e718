"""One run of a process, as a step sees it."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

from airflow_redcap_etl.core.connections import Connections, DagRun
from airflow_redcap_etl.core.option_names import as_field, as_flag

# A step's result goes to XCom: timestamps, counts and batch numbers, never ids or values.
Result = dict[str, Any]
T = TypeVar("T")


def utc_now() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True)
class Window:
    """The span of changes that a run covers."""

    previous_cutoff: datetime | None
    new_cutoff: datetime

    def as_result(self) -> Result:
        previous = self.previous_cutoff and self.previous_cutoff.isoformat()
        return {"previous_cutoff": previous, "new_cutoff": self.new_cutoff.isoformat()}


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What the command's flags and the trigger form can ask for."""

    full: bool = False
    start: datetime | None = None  # with ``end``, a backfill's interval; both carry a zone
    end: datetime | None = None
    records: tuple[str, ...] = field(default=(), repr=False)
    only: tuple[str, ...] = ()  # globs over step ids
    rebuild: str | None = None  # a table to fill again from the beginning
    resume: bool = False
    dry_run: bool = False  # change nothing; each step works alone
    commit: bool = False  # in a dry run, still run users' SQL
    allow_shrink: bool = False
    adopt: bool = False
    accept_schema_change: bool = False
    cut: str | None = None  # a name for the data as this run leaves it

    @property
    def is_backfill(self) -> bool:
        return bool(self.start or self.end)

    @property
    def is_partial(self) -> bool:
        """Say whether the run covers only a chosen part of the work."""
        return self.is_backfill or bool(self.records or self.only)


@dataclass(frozen=True)
class Message:
    text: str
    level: Literal["debug", "info", "warning", "error"] = "info"
    task: str = ""  # within a workflow
    quiet: bool = False  # the config asks not to print it
    explains_wait: bool = False  # so that it is shown where routine messages are not
    time: datetime = field(default_factory=utc_now)

    def __str__(self) -> str:
        return f"[{self.task}] {self.text}" if self.task else self.text


class Resources(ExitStack):
    """Connections and the like, opened once per interpreter and closed when it is done."""

    def __init__(self, databases: "Resources | None" = None) -> None:
        super().__init__()
        self.databases = databases or self  # where those are kept, which may outlast the rest
        self._kept: dict[object, Any] = {}
        self._locks: dict[object, threading.Lock] = {}

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Return what was made for this key, even if several threads ask at the same time."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._kept:
                self._kept[key] = make()
        kept: T = self._kept[key]
        return kept


@dataclass(frozen=True, kw_only=True)
class Run:
    id: str
    trigger: str  # "command", or Airflow's run type
    connections: Connections
    resources: Resources
    options: RunOptions = RunOptions()
    log: Callable[[Message], None] = lambda message: None
    progress: Callable[[int, int], None] = lambda done, total: None  # within this step or batch
    results: Mapping[str, Result] = field(default_factory=dict)  # of unmapped earlier steps
    upstream: tuple[Result, ...] = ()  # the final results of the runs that triggered this one
    in_one_process: bool = False  # every step runs in this interpreter, one after another
    batch: int | None = None  # of a mapped step; None, in a dry run only, means all of them
    failed: bool = False  # for the final step: some other step did not succeed
    failure_cause: str | None = None  # for the final step: what the failed steps have logged
    dag_run: DagRun | None = None  # where Airflow runs the steps
    # Raises an error once someone has stopped the run. It is called before every commit.
    require_active: Callable[[], None] = lambda: None

    @property
    def is_outside_airflow(self) -> bool:
        return self.in_one_process and self.dag_run is None

    def option_name(self, option: str) -> str:
        """Name a field of RunOptions as whoever started this run sees it."""
        if self.trigger == "command":
            return as_flag(option)
        return f"the trigger form's {as_field(option)}"
