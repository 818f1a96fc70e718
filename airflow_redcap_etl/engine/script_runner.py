"""Runs a script's statements on one session, so that each one's outcome is recorded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import takewhile

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.effects import Effect
from airflow_redcap_etl.databases.script_session import ScriptSession, Unit
from airflow_redcap_etl.engine.script_progress import Unrecorded, restore_plan

Locate = Callable[[int], AbstractContextManager[None]]  # adds a line's place to an error


class ScriptRunner:
    def __init__(self, session: ScriptSession, progress: Unrecorded, located: Locate) -> None:
        self._session, self._progress, self._located = session, progress, located
        self._needless: set[int] = set()

    def remaining(self, statements: Sequence[Effect], units: Sequence[Unit]) -> list[Unit]:
        """Make the session what the statements that are done left it, and return the others."""
        done = self._progress.done
        if done == len(statements):
            return []
        with self._located(statements[done].line):
            settings, self._needless = restore_plan(statements, done)
        undone = [unit for unit in units if unit.statements[-1].control == "rollback"]
        for setting in settings:
            if not (self._session.undoes_settings and any(setting in u.statements for u in undone)):
                self.run(Unit(-1, [setting]))
        return [
            Unit(max(done, unit.start), unit.statements[max(0, done - unit.start) :], unit.is_block)
            for unit in units
            if unit.end > done
        ]

    def run(self, unit: Unit) -> None:
        session = self._session
        wants = session.can_roll_back if unit.is_lasting else session.needs_transaction
        if not wants(unit):
            self._run_each(unit)
            return
        try:
            self._run_in_transaction(unit)
        except _NeedsNoTransactionError:
            session.roll_back()
            self._run_each(unit)

    def _run_in_transaction(self, unit: Unit) -> None:
        session, progress, last = self._session, self._progress, unit.statements[-1]
        opening = list(takewhile(_sets_up_transaction, unit.statements)) if unit.is_block else []
        ends_itself = unit.is_block and last.control in ("commit", "rollback")
        with self._located(unit.statements[0].line):
            session.begin(opening)
        for index, statement in self._numbered(unit)[len(opening) : -1 if ends_itself else None]:
            with self._located(statement.line):
                try:
                    session.run(statement)
                except EtlError as error:
                    if index == unit.start == unit.end - 1 and session.refused_transaction(error):
                        raise _NeedsNoTransactionError from None
                    raise
        closing = last if ends_itself else None
        with self._located(last.line):
            is_kept = unit.is_lasting and last.control != "rollback"
            if not is_kept or progress.save_within(session, unit.end):
                session.end(closing)
                return
            with self._in_doubt(unit.end, is_atomic=True):
                session.end(closing)
            progress.save(unit.end)

    def _run_each(self, unit: Unit) -> None:
        """Run statements that take effect at once, or whose transaction is the script's own."""
        session, last = self._session, unit.statements[-1]
        for index, statement in self._numbered(unit):
            with self._located(statement.line):
                is_commit = unit.is_block and unit.is_lasting and statement.control == "commit"
                is_deferred = unit.is_block and session.is_deferred(statement)
                if not is_commit and (is_deferred or not statement.is_lasting):
                    session.run_alone(statement)
                    continue
                with self._in_doubt(index + 1, is_atomic=session.is_atomic(statement)):
                    session.run_alone(statement)
                if not unit.is_block:
                    self._progress.save(index + 1)
        if unit.is_block and unit.is_lasting:
            with self._located(last.line):
                if last.control not in ("commit", "rollback"):  # the next statement would do so
                    with self._in_doubt(unit.end, is_atomic=False):
                        session.end(None)
                self._progress.save(unit.end)

    def _numbered(self, unit: Unit) -> list[tuple[int, Effect]]:
        numbered = enumerate(unit.statements, unit.start)
        return [(index, each) for index, each in numbered if index not in self._needless]

    @contextmanager
    def _in_doubt(self, started: int, *, is_atomic: bool) -> Iterator[None]:
        """Record that the block is about to take effect, which also checks the run's turn."""
        progress = self._progress
        before = progress.started
        progress.save(progress.done, started)
        try:
            yield
        except EtlError as error:
            if is_atomic and self._session.was_refused(error):
                progress.save(progress.done, before)
            raise


class _NeedsNoTransactionError(Exception):
    """The server refuses to run a statement within a transaction, and has undone it."""


def _sets_up_transaction(statement: Effect) -> bool:
    return statement.control == "begin" or statement.matches("SET TRANSACTION ")
