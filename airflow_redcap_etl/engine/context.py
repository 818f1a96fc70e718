"""One run as a step sees it."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Generic, Literal, TypeVar

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.run import Message, Run, Window, utc_now
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.staging import short_hash
from airflow_redcap_etl.engine.connections import database, homes, store_at
from airflow_redcap_etl.engine.destination import Destination
from airflow_redcap_etl.engine.job import Job
from airflow_redcap_etl.engine.run_leases import RunLeases
from airflow_redcap_etl.engine.transaction import StepKey, Transaction
from airflow_redcap_etl.state.runs import StoredRun
from airflow_redcap_etl.state.store import StateStore

J = TypeVar("J", bound=Job, covariant=True)
T = TypeVar("T")
_NO_STEP = StepKey("")


class RunContext(Generic[J]):
    """A run's window, options, log and databases.

    Without leases it can change nothing, so ``RunContext(job, run)`` serves dry runs and checks.
    """

    def __init__(
        self,
        job: J,
        run: Run,
        step: StepKey = _NO_STEP,
        leases: RunLeases | None = None,
        record: StoredRun | None = None,
    ) -> None:
        # A resumed run covers what it was first asked to cover.
        options = record.options.applied_to(run.options) if record else run.options
        self.job, self.run, self.step = job, replace(run, options=options), step
        self.options = options
        self.visited: dict[StateStore, Destination] = {}
        self.record, self._leases = record, leases

    @property
    def is_dry(self) -> bool:
        return self._leases is None

    @property
    def is_skipped(self) -> bool:
        return self.record is not None and self.record.scope == "skipped"

    @property
    def started_at(self) -> datetime:
        if self.record:
            return self.record.started_at
        return self.run.resources.once("start of a dry run", utc_now)

    @property
    def window(self) -> Window:
        """Return the span of changes that the run covers, as its first step fixed it."""
        return self.record.window if self.record else self.default_window()

    def default_window(self) -> Window:
        """Return the span that the options name, or else that from the stored cutoff to now."""
        if self.options.is_backfill:
            return Window(self.options.start, self.options.end or self.started_at)
        cutoffs = [home.state().cutoff for home in self.homes]
        return Window(None if None in cutoffs else min(filter(None, cutoffs)), self.started_at)

    def log(self, text: str, level: Literal["info", "warning"] = "info", task: str = "") -> None:
        self.run.log(Message(text, level, task))

    # Databases

    @property
    def homes(self) -> list[Destination]:
        return [self.destination_of(store) for store in homes(self.job, self.run)]

    @property
    def home(self) -> Destination:
        return self.homes[0]

    def destination(self, address: Address) -> Destination:
        """Return a database to load. If it is not a home, it gets state tables when first used."""
        store = store_at(self.job, self.run, address)
        if store not in homes(self.job, self.run):
            self.pin_source(f"database {address}", store.db.address.place)
        return self.destination_of(store)

    def destination_of(self, store: StateStore) -> Destination:
        return self.visited.setdefault(store, Destination(store, self.run, self._leases, self.step))

    def source(self, address: Address) -> Adapter:
        """Return a database that gets no state tables. It must stay the same throughout the run."""
        db = database(self.run, address)
        if db.hooked:  # only a connection can change while its name stays the same
            self.pin_source(f"database {address}", db.address.place)
        return db

    # What the steps of a run agree on

    def once(
        self,
        name: str,
        kind: type[T],
        make: Callable[[], T],
        *,
        at: Destination | None = None,
        store: Callable[[Transaction, T], T] = lambda transaction, made: made,
    ) -> T:
        """Return what the first step to ask has made. In a dry run each task makes its own.

        It is kept in the first home, or ``at`` another. ``store`` adds work to the transaction
        that keeps it, and returns what is kept.
        """
        place = at or self.home

        def find() -> T:
            if (found := place.checkpoint(name, kind)) is not None:
                return found
            made = make()
            stored = place.commit_once(name, kind, lambda t: store(t, made), exclusive=True)
            return made if stored is None else stored

        return self.run.resources.once((place, place.load_id, name), find)

    def pin_source(self, name: str, *identity: object) -> None:
        """Fail if an earlier task of the run found something else under this name.

        ``name`` appears in the error. Only a digest of the identity is stored.
        """
        digest = short_hash(*identity)
        if not self.is_dry and self.once(f"source {name}", str, lambda: digest) != digest:
            raise EtlError(
                f"The {name} is not the one that this run began with, so the run cannot go on.",
                "Put it back as it was, or start a new run.",
            )

    def skip(self, reason: str) -> None:
        """Record that there is nothing to do. The run's later steps are then passed over."""
        self.log(f"Skipped. {reason}")
        for store in homes(self.job, self.run) if self._leases else ():
            destination = self.destination_of(store)
            with destination.transaction() as transaction:
                facts = {"scope": "skipped", "mode": "skipped", "reason": reason}
                store.runs(transaction.connection).update(destination.load_id[1], **facts)
