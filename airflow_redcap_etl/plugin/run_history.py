"""A process's recent runs, and what they say about its tables today."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum
from typing import NamedTuple

from airflow_redcap_etl.core.report import Report

FINAL_TASK = "finish"
GRACE = timedelta(minutes=5)  # for the scheduler to start a run that has fallen due
SOURCE_GRACE = timedelta(days=1)  # for a source that loads nightly


class State(Enum):
    """The states of runs and processes, the most urgent first. A sign backs up each colour."""

    BROKEN = "Broken config", "✕", "bad"
    FAILED = "Failed", "✕", "bad"
    LATE = "Late", "▲", "warn"
    STALE = "Source is behind", "▲", "warn"
    NEVER = "Not loaded yet", "○", "idle"
    PAUSED = "Paused", "‖", "idle"
    RUNNING = "Running", "▶", "busy"
    QUEUED = "Queued", "…", "busy"
    FRESH = "Up to date", "✓", "good"
    LOADED = "Loaded", "✓", "good"
    DRY_RUN = "Dry run", "◇", "idle"
    SKIPPED = "Skipped", "»", "idle"
    UNREPORTED = "No report", "?", "idle"

    def __init__(self, label: str, sign: str, tone: str) -> None:
        self.label, self.sign, self.tone = label, sign, tone

    @property
    def urgency(self) -> int:
        return list(State).index(self)


class Task(NamedTuple):
    id: str
    map_index: int = -1


@dataclass(frozen=True, kw_only=True)
class Load:
    """One DAG run, as far as it concerns one process."""

    run_id: str
    trigger: str
    state: State
    due_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    is_dry_run: bool = False
    report: Report | None = None
    failed_task: Task | None = None  # the first to fail, whose log has the cause

    @property
    def is_whole(self) -> bool:
        """Say whether it was meant to be complete, unlike a backfill, dry run or partial run."""
        is_partial = self.report is not None and self.report.scope == "partial"
        return not (self.trigger == "backfill" or self.is_dry_run or is_partial)

    @property
    def time(self) -> datetime:
        return self.started_at or self.due_at

    @property
    def seconds(self) -> float | None:
        if self.started_at and self.finished_at:
            return max((self.finished_at - self.started_at).total_seconds(), 0)
        return None

    @property
    def rows(self) -> int | None:
        is_loaded = self.state is State.LOADED
        return sum(self.report.rows.values()) if self.report and is_loaded else None


@dataclass(frozen=True, kw_only=True)
class RunHistory:
    process: str
    dag_id: str
    final_task: str = ""  # a broken config has none
    problems: str | None = None  # of a broken config, one on each line
    problems_found_at: datetime | None = None  # if they are in files that a load reads anew
    schedule: str | None = None
    is_paused: bool = False
    ticks: tuple[datetime, ...] = ()  # the ends of the interval that Airflow will schedule next
    loads: list[Load] = field(default_factory=list)  # newest first

    @property
    def loaded_at(self) -> datetime | None:
        """Return when the last complete run ended."""
        times = (load.report.last_success for load in self.loads if load.report)
        return max(filter(None, times), default=None)

    @property
    def fresh_as_of(self) -> datetime | None:
        """Return how far into the source's time that run reached, if a report says so."""
        times = (load.report.fresh_as_of for load in self.loads if load.report)
        return max(filter(None, times), default=None)

    @property
    def standing_problems(self) -> str | None:
        """Return the config's problems, unless a load has succeeded in spite of them."""
        found_at, loaded_at = self.problems_found_at, self.loaded_at
        return None if found_at and loaded_at and loaded_at > found_at else self.problems

    @property
    def last_loaded(self) -> Load | None:
        """Return the last run that loaded anything, which knows the tables as they are now."""
        return next((load for load in self.loads if load.rows is not None), None)

    @property
    def headline(self) -> Load | None:
        """Return the run that ended at ``loaded_at``, unless it was a command's.

        Until a load is complete, the last partial one takes its place.
        """
        if (loaded_at := self.loaded_at) is None:
            return self.last_loaded
        for load in self.loads:
            if load.report and load.report.is_complete and load.report.last_success == loaded_at:
                return load
        return None

    @property
    def has_new_rejects(self) -> bool:
        """Say whether the last run that succeeded found any. A skipped one has found none."""
        reports = (load.report for load in self.loads if load.report and not load.is_dry_run)
        return next((report.has_new_rejects for report in reports if report.succeeded), False)

    @property
    def last_failed(self) -> Load | None:
        return next((load for load in self.loads if load.state is State.FAILED), None)

    @property
    def standing_failure(self) -> Load | None:
        """Return the last failure that no load has made up for, or the run that reports it."""
        failures = (load for load in self.loads if load.is_whole and load.state is State.FAILED)
        load, loaded_at = next(failures, None), self.loaded_at
        if load and not (loaded_at and loaded_at > (load.finished_at or load.time)):
            return load
        # It may be a command's run, or older than the runs that were read.
        last = next((load for load in self.loads if load.report and not load.is_dry_run), None)
        return last if last and last.report and last.report.standing_failure else None

    @property
    def standing_cause(self) -> str | None:
        """Return why that load failed, if a report says so."""
        if not ((load := self.standing_failure) and load.report):
            return None
        is_own = load.is_whole and load.state is State.FAILED
        return load.report.error if is_own else load.report.standing_failure

    @property
    def running(self) -> Load | None:
        under_way = (load for load in self.loads if load.state is State.RUNNING)
        return next((load for load in under_way if load.is_whole), None)

    def has_overrun(self, now: datetime) -> bool:
        """Say whether a load is still running although the schedule has called for another."""
        if not (running := self.running):
            return False
        # On a schedule of minutes, the ticks that Airflow tells of are never older than the grace.
        passed = {tick for tick in self.ticks if running.time < tick <= now}
        is_lapped = bool(passed) and min(self.ticks) in passed and running.time < now - GRACE
        return is_lapped or any(tick > running.time for tick in self.missed(now))

    def missed(self, now: datetime) -> list[datetime]:
        """Return the known times, since the last load, at which the schedule called for another."""
        since = self.loaded_at
        return [tick for tick in self._past_ticks(now) if not (since and since >= tick)]

    def _past_ticks(self, now: datetime) -> list[datetime]:
        ticks = {*self.ticks, *(load.due_at for load in self.loads if load.trigger == "scheduled")}
        return sorted(tick for tick in ticks if tick <= now - GRACE)

    def _is_source_behind(self, now: datetime) -> bool:
        """Say whether loads succeed, but their data is over a day and a whole interval old."""
        ticks, fresh_as_of = self._past_ticks(now)[-2:], self.fresh_as_of
        return bool(ticks and fresh_as_of and fresh_as_of < min(ticks[0], now - SOURCE_GRACE))

    def state(self, now: datetime) -> State:
        if self.standing_problems is not None:
            return State.BROKEN
        if self.standing_failure:
            return State.FAILED
        if self.is_paused:
            return State.PAUSED
        if self.running:
            return State.LATE if self.has_overrun(now) else State.RUNNING
        if self.missed(now):
            return State.LATE
        if self.loaded_at is None:
            return State.NEVER
        if self._is_source_behind(now):
            return State.STALE
        return State.FRESH if self.ticks else State.LOADED
