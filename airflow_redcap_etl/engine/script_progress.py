"""How far a run has come in a user's script, and what a new session needs to go on from there."""

import secrets
from collections.abc import Sequence
from typing import Any

import msgspec

from airflow_redcap_etl.core.errors import TransientError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.effects import ROW_COUNT, Effect
from airflow_redcap_etl.databases.reflection import share_one_writer
from airflow_redcap_etl.databases.script_session import ScriptSession, StatementError
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.destination import Destination
from airflow_redcap_etl.engine.transaction import Transaction

# The numbers of a script's two checkpoints. Only the small one is written for each statement.
POSITION, DIGESTS = 0, 1


class Position(msgspec.Struct, frozen=True):
    attempt: str  # only the latest attempt may move it
    done: int = 0  # how many of the script's statements have been run
    started: int = 0  # if this is more, nobody knows whether those in between took effect


class Unrecorded:
    """The progress of a script that belongs to no run."""

    done = started = 0

    def take_over(self, statements: Sequence[Effect]) -> None:
        """Go on from where earlier attempts ended. From now on, they can apply nothing more."""

    def save(self, done: int, started: int = 0) -> None:
        """Record the position in a transaction of its own."""

    def save_within(self, session: ScriptSession, done: int) -> bool:
        """Record the position in the session's open transaction, and say whether that could be."""
        return True


class ScriptProgress(Unrecorded):
    """Progress, stored in the script's database if the run writes there, or in its home."""

    def __init__(self, context: RunContext[Any], db: Adapter, name: str) -> None:
        own = _destination_at(context, db)
        self._destination, self._is_in_same_database = own or context.home, own is not None
        self._name, self._attempt = context.step.checkpoint(name), secrets.token_hex(8)

    def take_over(self, statements: Sequence[Effect]) -> None:
        with self._destination.transaction() as transaction:
            checkpoints = transaction.checkpoints
            # The lock waits for a commit that is under way. In MySQL it must not fall on a gap.
            if checkpoints.get(self._name, Position, POSITION) is not None:
                stored = checkpoints.get(self._name, Position, POSITION, lock=True)
                digests = checkpoints.get(self._name, list[str], DIGESTS, lock=True)
                assert stored
                _require_unchanged(statements, (digests or [])[: stored.done])
                _require_known_outcomes(statements, digests or [], stored)
                self.done = stored.done
                write = checkpoints.replace
            else:
                write = checkpoints.add
            write(self._name, Position(self._attempt, self.done), POSITION)
            write(self._name, [statement.digest for statement in statements], DIGESTS)

    def save(self, done: int, started: int = 0) -> None:
        with self._destination.transaction() as transaction:
            self._move(transaction, done, started)

    def save_within(self, session: ScriptSession, done: int) -> bool:
        if not self._is_in_same_database or (connection := session.for_state_tables()) is None:
            return False
        with session.db.translating_errors(), self._destination.fenced(connection) as transaction:
            self._move(transaction, done, 0)
        return True

    def _move(self, transaction: Transaction, done: int, started: int) -> None:
        stored = transaction.checkpoints.get(self._name, Position, POSITION, lock=True)
        if stored is None or stored.attempt != self._attempt:
            raise TransientError("Another worker of this run has taken over this script.")
        position = Position(self._attempt, done, started)
        transaction.checkpoints.replace(self._name, position, POSITION)
        self.done, self.started = done, started


def _destination_at(context: RunContext[Any], db: Adapter) -> Destination | None:
    for destination in (*context.homes, *context.visited.values()):
        # Another login may not reach the state tables, but a file has room for only one writer.
        if destination.db is db or share_one_writer(destination.db, db):
            return destination
    return None


def _require_unchanged(statements: Sequence[Effect], done: Sequence[str]) -> None:
    for index, digest in enumerate(done):
        if index >= len(statements) or statements[index].digest != digest:
            raise StatementError(
                statements[min(index, len(statements) - 1)],
                "The script has been changed here, among the statements that this run has already"
                " applied.",
                "Put that part back as it was and resume, or start a new run.",
            )


def _require_known_outcomes(
    statements: Sequence[Effect], digests: list[str], stored: Position
) -> None:
    """Refuse a statement whose outcome is unknown, until the user changes or removes it."""
    before, now = digests[stored.done :], [s.digest for s in statements[stored.done :]]
    doubtful = digests[stored.done : stored.started]
    for statement in statements[stored.done :]:
        digest = statement.digest
        if (
            statement.is_lasting
            and digest in doubtful
            and now.count(digest) >= before.count(digest)
        ):
            raise StatementError(
                statement,
                "This statement was started, but it is not known whether it took effect, or how"
                " much of it did.",
                "Look in the database, and finish its work by hand if need be. Then take it out of"
                " the script and resume, or start a new run.",
            )


def restore_plan(statements: Sequence[Effect], done: int) -> tuple[list[Effect], set[int]]:
    """Return the settings to repeat on a new session, and the places of statements to pass over.

    Progress is recorded only after a lasting statement. So a temporary table or a variable from
    before that point could come out differently if it were filled again, and is lost.
    """
    settings: list[Effect] = []
    lost: dict[str, Effect] = {ROW_COUNT: statements[done - 1]} if done else {}
    needless = set()
    for index, statement in enumerate(statements):
        missing = sorted(statement.uses & lost.keys())
        if index < done:
            gone = statement.drops | {n for n in statement.defines if not n.startswith("@")}
            settings = [s for s in settings if not (s.defines and s.defines <= gone)]
            if statement.is_setting and not missing:
                settings.append(statement)
            elif statement.is_setting and not statement.defines and done < len(statements):
                raise _lost_error(statement, missing[0], lost)
            else:
                lost |= dict.fromkeys(statement.defines, statement)
                lost = {name: maker for name, maker in lost.items() if name not in statement.drops}
                continue
        elif statement.drops and not statement.is_lasting and statement.drops <= lost.keys():
            needless.add(index)  # and it could drop a lasting table of the same name
        elif missing:
            raise _lost_error(statement, missing[0], lost)
        else:
            lost.pop(ROW_COUNT, None)
        for name in statement.defines | statement.drops:
            lost.pop(name, None)
    return settings, needless


def _lost_error(statement: Effect, name: str, lost: dict[str, Effect]) -> StatementError:
    what = name if " " in name else f"'{name.lower()}'"
    return StatementError(
        statement,
        f"This statement needs {what} from line {lost[name].line}, which ended with the earlier"
        " attempt's session. It is not made again, because the database has been changed since.",
        "Add statements that make it again after those that have run and resume, or start a new"
        " run.",
    )
