"""A step's view of its run: the databases, the lease, the checkpoints and the plans."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, time
from functools import cached_property
from typing import Any, Literal

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.errors import raise_on_errors
from airflow_redcap_etl.core.run import Message, Run, Window, utc_now
from airflow_redcap_etl.core.values import time_zone
from airflow_redcap_etl.databases import live, open_database
from airflow_redcap_etl.databases.lease import Lease, NotBegunError
from airflow_redcap_etl.databases.turns import Turn
from airflow_redcap_etl.formats.epts.config.model import Connection
from airflow_redcap_etl.formats.epts.job import DATABASES, NOT_SUPPORTED, PARAMETER, Job, Pass
from airflow_redcap_etl.formats.epts.load.checkpoints import Attempt, Checkpoints
from airflow_redcap_etl.formats.epts.plan.planner import Plan, Rows
from airflow_redcap_etl.formats.epts.plan.sides import Scope, Side

BEFORE_ANY_CUTOFF = "1900-01-01 00:00:00"  # as NULL would select nothing
ATTEMPT = "attempt"


class Session:
    def __init__(self, job: Job, run: Run) -> None:
        self.job, self.config, self.run = job, job.config, run
        self.lease: Lease | None = None
        self._plans: dict[str, Plan] = {}

    @classmethod
    def of(cls, job: Job, run: Run) -> "Session":
        """Steps that share an interpreter share connections and plans."""
        session = run.resources.once(job, lambda: cls(job, run))
        session.run = run
        return session

    def say(self, text: str, level: Literal["info", "warning"] = "info") -> None:
        is_part = self.job.prefix or self.job.row is not None
        self.run.log(Message(text, level, task=self.job.id if is_part else ""))

    @property
    def is_dry(self) -> bool:
        return self.run.options.dry_run or self.config.testing_etl_item_configuration is not None

    @property
    def is_idle(self) -> bool:
        """A finished process is on record as a success from its first step on."""
        if self.is_dry:
            return self.awaits_database
        return self.lease is not None and self.lease.outcome == "success"

    def open(self, connection: Connection | None) -> Side:
        assert connection
        side = Side(open_database(self.job.address(connection), self.run.connections))
        self.run.resources.callback(side.close)
        if side.db.address.kind not in DATABASES:
            raise connection.error("connectionURI", *NOT_SUPPORTED)
        live.check_foreign_keys(side.db, not self.config.do_not_resolve_relationship)
        return side

    @cached_property
    def source(self) -> Side:
        config = self.config
        return self.open(config.main_conn_info if self.job.is_dynamic else config.src_conn_info)

    @cached_property
    def destination(self) -> Side | None:
        is_used = self.job.writes_database and not self.job.is_dynamic
        return self.open(self.config.dst_conn_info) if is_used else None

    @property
    def awaits_database(self) -> bool:
        """Whether the destination is still to be made by its script."""
        connection = self.config.dst_conn_info
        if not (self.destination and connection and connection.database_schema_path):
            return False
        return not live.exists(self.destination.db)

    @property
    def turn(self) -> Turn:
        opened = self.destination.db if self.destination else None
        return Turn(self._home(), self.job.id, self.run, opened)

    def _home(self) -> Address:
        """Where runs are recorded: the destination, or else a file beside the output."""
        job, connection = self.job, self.config.dst_conn_info
        if job.is_dynamic:
            is_fixed = connection and not connection.database_schema_path and job.writes_database
            if not (connection and is_fixed) or _depends_on_row(job, connection):
                connection = self.config.main_conn_info
        elif not job.writes_database:
            return Address(kind="sqlite", database=str(job.root / "process_status" / "state.db"))
        assert connection
        return job.address(connection)

    @contextmanager
    def working(self, needs_start: bool) -> Iterator[None]:
        if self.is_dry or not needs_start:
            yield
            return
        with self.turn.working() as self.lease:
            yield

    @property
    def is_backfill(self) -> bool:
        return bool(self.run.options.start or self.run.options.end)

    @property
    def checkpoints(self) -> Checkpoints:
        assert self.lease
        options, window = self.run.options, self.lease.window
        # An interval that ends now must be the same one in every task.
        series = f"{options.start} {window.new_cutoff}" if self.is_backfill else ""
        return Checkpoints(self.lease, series)

    def new_window(self) -> Window:
        options, ledger = self.run.options, self.turn.ledger
        if self.is_backfill or options.full or self.awaits_database:
            return Window(options.start, options.end or utc_now())
        with ledger.db.reading() as connection:
            return Window(ledger.state(connection).cutoff, utc_now())

    @cached_property
    def attempt(self) -> Attempt:
        if self.lease is None:  # a dry run, or a check
            window = self.new_window()
            return Attempt(0, window.previous_cutoff, window.new_cutoff)
        if not (found := self.checkpoints.all(ATTEMPT, Attempt)):
            raise NotBegunError
        return found[0]

    @cached_property
    def values(self) -> dict[str, Any]:
        """Of the parameters. Times are on the clock of the ``timezone`` setting."""
        zone, attempt = time_zone(self.job.settings.timezone), self.attempt

        def local(moment: datetime | None) -> datetime | None:
            return moment and moment.astimezone(zone).replace(tzinfo=None)

        previous, new = local(attempt.previous_cutoff), local(attempt.new_cutoff)
        times = {"previousCutoff": str(previous or BEFORE_ANY_CUTOFF), "newCutoff": str(new)}
        if self.is_backfill:
            for name, moment in (("startDate", previous), ("endDate", new)):
                if moment:
                    times[name] = str(moment.date() if moment.time() == time() else moment)
        return self.job.parameters | times

    def scope(self) -> Scope:
        return Scope(self.job, self.source, self.destination, self.values, self.job.row or {})

    def plan(self, of: Pass) -> Plan:
        def expand(name: str, read: Callable[[], Rows]) -> Rows:
            return self.checkpoints.once(f"rows {name}", Rows, read) if self.lease else read()

        if of.name not in self._plans:
            plan = Plan(self.scope(), of, expand)
            raise_on_errors(plan.problems)
            self._plans[of.name] = plan
        return self._plans[of.name]

    def forget_plans(self) -> None:
        self._plans.clear()
        for side in filter(None, (self.source, self.destination)):
            side.forget_tables()


def _depends_on_row(job: Job, connection: Connection) -> bool:
    """A bare '@' is common in a password, so only one that is a whole parameter counts."""
    texts = (connection.connection_uri.rpartition("://")[2], connection.schema)
    logins = (connection.data_base_user_name, connection.data_base_user_password)
    is_jdbc = connection.connection_uri.startswith("jdbc:")
    names = [name for text in texts for name in PARAMETER.findall(text)]
    names = names if is_jdbc or "@" not in texts[0].partition("/")[0] else names[1:]
    names += [found[1] for text in logins if (found := PARAMETER.fullmatch(text))]
    return any("@" in job.parameters.get(name, "@") for name in names)
