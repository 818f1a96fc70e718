"""REDCap-ETL's log: the log file and the two log tables, which get every message of a run."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import BusyError, EtlError, error_text
from airflow_redcap_etl.core.run import Message, Run
from airflow_redcap_etl.core.status import RunRecord
from airflow_redcap_etl.core.version import __version__
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.transaction import Snapshot
from airflow_redcap_etl.files import open_private
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.declared import Column, Table
from airflow_redcap_etl.formats.redcap.job import RedcapJob
from airflow_redcap_etl.formats.redcap.load.connections import Context, LoadDatabase, databases
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema

Entry = tuple[TaskConfig, Message]
LOG_IDS = "log ids"  # a lasting checkpoint, as a run logs its end after it has given up its turn
MAX_MESSAGE_LENGTH = 16000  # fits MySQL's TEXT in any script
LOG_COLUMNS: tuple[Column, ...] = (
    Column("log_id", "auto"),
    Column("start_time", "datetime", 6),
    Column("app", "varchar", 60),
    Column("table_prefix", "varchar", 60),
    Column("batch_size", "int"),
    Column("redcap_etl_version", "char", 10),
    Column("php_version", "varchar", 40),
    Column("timezone", "varchar", 40),
    Column("utc_offset", "int"),
)
EVENT_COLUMNS = (
    Column("log_event_id", "auto"),
    Column("log_id", "int"),
    Column("time", "datetime", 6),
    Column("message", "text"),
)


class LogIds(NamedTuple):
    run_id: str
    by_task: dict[str, int]


@contextmanager
def logged_under(task: TaskConfig) -> Iterator[None]:
    """Mark any error from the block, so that it is logged under this task."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("task", task.name)
        raise


def _local(moment: datetime, task: TaskConfig) -> datetime:
    return moment.astimezone(ZoneInfo(task.timezone) if task.timezone else None)


def _insert(name: str, columns: Sequence[Column]) -> sa.Insert:
    key = sa.Column(columns[0].name, sa.Integer, primary_key=True)
    others = [sa.Column[Any](column.name, quote=True) for column in columns[1:]]
    return sa.Table(name, sa.MetaData(), key, *others, quote=True).insert()


def _log_ids(snapshot: Snapshot, run: Run) -> dict[str, int]:
    latest = snapshot.lasting_checkpoints().get(LOG_IDS, LogIds)
    return latest.by_task if latest and latest.run_id == run.id else {}


def open_log_tables(context: Context, database: LoadDatabase) -> None:
    """Give each task its row in the log table, once per run."""
    tasks = [task for task in database.tasks if task.db_logging]
    if tasks and database.db.capabilities.has_sql:
        with database.destination.transaction(exclusive=True) as transaction:
            if not _log_ids(transaction, context.run):
                ids = _add_log_rows(transaction, tasks, context.started_at)
                transaction.lasting_checkpoints().put(LOG_IDS, LogIds(context.run.id, ids))


def _add_log_rows(
    snapshot: Snapshot, tasks: Sequence[TaskConfig], started_at: datetime
) -> dict[str, int]:
    db, connection = snapshot.db, snapshot.connection
    tables = {task.db_log_table: LOG_COLUMNS for task in tasks}
    tables |= {task.db_event_log_table: EVENT_COLUMNS for task in tasks}
    present = db.relations(connection)
    for name, columns in tables.items():
        if db.normalise(name) not in present:
            db.create_table(connection, Table(name, columns).schema)
    log_ids = {}
    for task in tasks:
        started = _local(started_at, task)
        row = {
            "start_time": db.moment(started),
            "app": "redcap_etl",
            "table_prefix": task.table_prefix[:60],
            "batch_size": task.batch_size,
            "redcap_etl_version": __version__[:10],
            "php_version": f"Python {platform.python_version()}",
            "timezone": task.timezone or started.tzname(),
            "utc_offset": int(offset.total_seconds()) if (offset := started.utcoffset()) else 0,
        }
        result = connection.execute(_insert(task.db_log_table, LOG_COLUMNS), row)
        log_ids[task.name] = result.inserted_primary_key[0]  # type: ignore[index]
    return log_ids


def release_runs(
    context: Context, snapshot: Snapshot, expired: Sequence[RunRecord]
) -> Sequence[RunRecord]:
    """Delete the logs of the expired runs that may go, and return those runs."""
    last = snapshot.state().details_as(StoredSchema)
    if last and last.retired is None:  # the runs are still the only list of retired tables
        return []
    _delete_logs(context, snapshot, expired)
    return expired


def _delete_logs(context: Context, snapshot: Snapshot, runs: Sequence[RunRecord]) -> None:
    """Delete these runs' rows. The log tables are shared, and name a run only by its start."""
    db, connection = snapshot.db, snapshot.connection
    present = db.relations(connection)
    for task in next(each.tasks for each in databases(context) if each.db is db):
        names = (task.db_event_log_table, task.db_log_table)
        if all(db.normalise(name) in present for name in names):
            starts = ", ".join(db.literal(db.moment(_local(run.started_at, task))) for run in runs)
            events, log = map(db.quote, names)
            sql = f"SELECT log_id FROM {log} WHERE start_time IN ({starts})"
            sql += f" AND table_prefix = {db.literal(task.table_prefix[:60])}"
            if ids := ", ".join(map(str, db.execute(connection, sql).scalars())):
                for table in (events, log):
                    db.execute(connection, f"DELETE FROM {table} WHERE log_id IN ({ids})")


class RunLog:
    """Logs one step. Rows for the log tables wait for its end, as it may hold the only writer."""

    def __init__(self, job: RedcapJob, run: Run) -> None:
        self._job, self._run = job, run
        self._tasks = {task.name: task for task in job.tasks}
        self._unwritten: list[Entry] = run.resources.once((job, "unwritten messages"), list)
        self._entries: list[Entry] = run.resources.once((job, "messages"), list)

    @contextmanager
    def recording(self) -> Iterator[Run]:
        """Yield the run with this log attached. A failure of the block is logged as well."""
        try:
            yield replace(self._run, log=self.add)
        except BusyError:
            raise
        except Exception as error:
            with suppress(EtlError, OSError):  # the log's own file or database may be the trouble
                self.add(Message(error_text(error), "error", getattr(error, "task", "")))
            with suppress(EtlError):
                self._flush()
            raise
        self._flush()

    def end(self, succeeded: bool) -> None:
        """Log the line by which REDCap-ETL's users tell how a task has ended."""
        text = "Processing complete." if succeeded else "Processing failed."
        with suppress(EtlError, OSError):  # the outcome is on record whatever happens here
            for task in () if self._run.options.dry_run and succeeded else self._tasks:
                self.add(Message(text, "info" if succeeded else "error", task))
        with suppress(EtlError):
            self._flush()

    def add(self, message: Message) -> None:
        """Log a message. One about no task in particular is filed with the first."""
        task = self._tasks.get(message.task, self._job.tasks[0])
        self._run.log(replace(message, quiet=not task.print_logging))
        if self._run.options.dry_run:
            return
        if message.level == "warning":  # a file or a table has no other way to show it
            message = replace(message, text=f"WARNING: {message.text}")
        self._unwritten.append((task, message))
        self._entries.append((task, message))
        if task.log_file and task.log_file.parent.is_dir():
            time = f"{_local(message.time, task):%Y-%m-%d %H:%M:%S.%f}"
            with open_private(task.log_file, "a") as file:
                file.write(f"{time}: [{self._run.id}] {message}\n")

    def messages(self, tasks: Sequence[TaskConfig]) -> list[str]:
        """Return these tasks' messages in this run. Other workers' come from the log tables."""
        if self._run.in_one_process:
            return [str(message) for task, message in self._entries if task in tasks]
        lines: list[str] = []
        context = RunContext(self._job, self._run)
        with suppress(EtlError):
            for task in tasks:
                with context.destination(task.destination).reading() as snapshot:
                    if log_id := _log_ids(snapshot, self._run).get(task.name):
                        table = snapshot.db.quote(task.db_event_log_table)
                        sql = f"SELECT message FROM {table} WHERE log_id = {log_id}"
                        sql += " ORDER BY log_event_id"
                        lines += snapshot.db.execute(snapshot.connection, sql).scalars()
        return lines

    def _flush(self) -> None:
        pending = self._unwritten[:]
        del self._unwritten[: len(pending)]
        if entries := [(task, message) for task, message in pending if task.db_logging]:
            for database in databases(RunContext(self._job, self._run)):
                names = {task.name for task in database.tasks if database.db.capabilities.has_sql}
                if own := [(task, message) for task, message in entries if task.name in names]:
                    self._write(database, own)

    def _write(self, database: LoadDatabase, entries: list[Entry]) -> None:
        with database.destination.reading() as snapshot:
            db, log_ids = database.db, _log_ids(snapshot, self._run)
        rows: dict[str, list[dict[str, object]]] = {}
        for task, message in entries:
            if task.name in log_ids:
                rows.setdefault(task.db_event_log_table, []).append(
                    {
                        "log_id": log_ids[task.name],
                        "time": db.moment(_local(message.time, task)),
                        "message": str(message)[:MAX_MESSAGE_LENGTH],
                    }
                )
        if not rows:  # the run has not begun here, and may have been stopped waiting for a lock
            return
        with db.transaction() as connection:
            for table, events in rows.items():
                connection.execute(_insert(table, EVENT_COLUMNS), events)
