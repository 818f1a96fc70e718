"""An attempt is one pass through a process. It outlives a failed run, so the next carries on."""

import secrets
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.run import Window
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.epts.job import EptsJob, Pass
from airflow_redcap_etl.formats.epts.load.incremental import note_full_run
from airflow_redcap_etl.formats.epts.load.outcomes import Outcomes

T = TypeVar("T")
# The names of checkpoints. They are stored, so they keep their spelling.
_ATTEMPT = "attempt"
PAGES_READ, RANGE_DONE, VERIFIED = "read ", "done ", "tally "


class _StoredAttempt(msgspec.Struct, frozen=True):
    token: int
    previous_cutoff: datetime | None
    new_cutoff: datetime
    source: int | None = None  # a digest of its place, which earlier releases did not store


class Attempt:
    """Gives a step the checkpoints of the attempt that its run is working on."""

    def __init__(self, context: RunContext[EptsJob]) -> None:
        self._context, self._home = context, context.home
        options = context.options
        # Each backfill's interval has an attempt, and a history, of its own.
        self.series = f"{options.start} {context.window.new_cutoff}" if options.is_backfill else ""

    @property
    def is_under_way(self) -> bool:
        return bool(self.all(_ATTEMPT, _StoredAttempt))

    @cached_property
    def token(self) -> int:
        """Return the number that marks the attempt's history entries, and its rows in files."""
        if self._context.is_dry:
            return 0
        if not (found := self.all(_ATTEMPT, _StoredAttempt)):
            raise EtlError("The process's state was reset during this run.", "Start a new run.")
        return found[0].token

    def begin(self, source: int) -> Window:
        """Begin an attempt, or carry on with one that an earlier run left. Return its window."""
        context = self._context

        def begin(transaction: Transaction) -> _StoredAttempt:
            checkpoints = transaction.lasting_checkpoints(self.series)
            left = None if context.options.full else checkpoints.get(_ATTEMPT, _StoredAttempt)
            if left and left.source in (source, None):
                context.log("Carrying on where an unfinished run stopped.")
                stored = replace(left, source=source)
            elif left and checkpoints.under(PAGES_READ, int):
                raise EtlError(
                    "An unfinished run has loaded rows from another source database, so this run"
                    " cannot carry on from its pages.",
                    "Put the source back as it was, or start afresh with"
                    f" {context.run.option_name('full')}.",
                )
            else:
                checkpoints.forget()
                window = context.window
                if context.job.settings.incremental and not (window.previous_cutoff or self.series):
                    note_full_run(context.job, transaction)
                token = secrets.randbits(62)
                stored = _StoredAttempt(token, window.previous_cutoff, window.new_cutoff, source)
            checkpoints.put(_ATTEMPT, stored)
            return stored

        begun = self._home.commit_once(_ATTEMPT, _StoredAttempt, begin, exclusive=True)
        assert begun
        return Window(begun.previous_cutoff, begun.new_cutoff)

    def all(self, name: str, kind: type[T]) -> dict[int, T]:
        """Return the checkpoints of this name by their numbers."""
        with self._home.reading() as snapshot:
            return snapshot.lasting_checkpoints(self.series).all(name, kind)

    def has_verified(self, pass_: Pass) -> bool:
        return bool(self.all(VERIFIED + pass_.name, Outcomes))

    def commit_once(
        self, name: str, kind: type[T], work: Callable[[Transaction], T], number: int = 0
    ) -> T:
        """Commit work with its checkpoint, unless any run of the attempt has done so before."""
        with self._home.transaction(exclusive=True) as transaction:
            checkpoints = transaction.lasting_checkpoints(self.series)
            if (result := checkpoints.get(name, kind, number)) is None:
                result = work(transaction)
                checkpoints.add(name, result, number)
        return result

    def once(self, name: str, kind: type[T], make: Callable[[], T], number: int = 0) -> T:
        """Return what the first task to ask has made. It is made outside any transaction."""
        if number in (found := self.all(name, kind)):
            return found[number]
        made = make()
        return self.commit_once(name, kind, lambda _: made, number)
