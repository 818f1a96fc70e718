"""The leases that a run takes, keeps alive and gives back."""

import secrets
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import sqlalchemy as sa

from airflow_redcap_etl.core.background import Heartbeat
from airflow_redcap_etl.core.errors import BusyError, EtlError, SupersededError
from airflow_redcap_etl.core.run import Run, Window, utc_now
from airflow_redcap_etl.core.version import __version__
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.engine.connections import homes, store_at
from airflow_redcap_etl.engine.job import Job
from airflow_redcap_etl.state import leases as lease_table
from airflow_redcap_etl.state.checkpoints import RUN_SERIES, forget_runs
from airflow_redcap_etl.state.leases import Holder, Lease, StoredLease, read_lease
from airflow_redcap_etl.state.runs import Selection, StoredRun
from airflow_redcap_etl.state.store import StateStore


class NotBegunError(EtlError):
    def __init__(self) -> None:
        super().__init__("This run has not begun.", "Clear it from its first task.")


@dataclass(frozen=True)
class HeldLease:
    """The run's lease in one database, and its record there."""

    lease: Lease
    record: StoredRun  # as it was when the lease was taken


def _next_number(latest: StoredRun | None, stored: StoredLease | None) -> int:
    return 1 + max(latest.run_number if latest else 0, stored.number if stored else 0)


class RunLeases:
    """A run's leases and their heartbeat, which all its steps in one interpreter share.

    The run is recorded in its homes. In any other database that it writes to, it has a lease
    as a fence but waits for nobody, since its homes say whose turn it is.
    """

    def __init__(self, job: Job, run: Run) -> None:
        self.job, self._run, self._holder = job, run, Holder.of(run)
        self.homes = homes(job, run)
        # Opened now, so that they are closed only after the leases have been left.
        self._lock_places = [(name, store_at(job, run, place)) for name, place in job.locks]
        self._held: dict[StateStore, HeldLease] = {}
        self._locks: list[Lease] = []
        self._changing = threading.RLock()
        self.may_have_errors = False  # whether a step that succeeds may have one to take back
        run.resources.callback(self._leave)
        run.resources.enter_context(Heartbeat(self._beat, lease_table.RENEWAL_SECONDS))

    @classmethod
    def of(cls, job: Job, run: Run) -> "RunLeases":
        return run.resources.once((job, run.id, "leases"), lambda: cls(job, run))

    @property
    def is_held(self) -> bool:
        return all(home in self._held for home in self.homes)

    @property
    def record(self) -> StoredRun:
        return self._held[self.homes[0]].record

    def find(self, store: StateStore) -> StoredRun | None:
        """Return this run's record in a home, as it is now."""
        if not store.is_installed():
            return None
        with store.db.reading() as connection:
            return store.runs(connection).find(self._run.id)

    def take(self, *, may_begin: bool) -> None:
        """Begin the run or carry on with it. Raises BusyError while it is another run's turn."""
        with self._changing:
            if self.is_held:
                return
            if self.job.locks and not may_begin:  # a run that cannot go on need not wait for them
                self._require_latest(self.homes[0])
            try:
                for name, store in self._lock_places:
                    self._take_lock(store, name)
                for home in self.homes:
                    self._take_lease(home, may_begin)
            except BusyError:
                self._release_locks()  # a run that only waits must block nobody
                raise

    def take_unrecorded(self) -> None:
        """Take the turn without recording a run. No earlier run can then go on where it stopped."""
        with self._changing:
            for home in (home for home in self.homes if home not in self._held):
                home.install()
                with self._in_turn(home.db, home.process, None) as (connection, stored):
                    number = _next_number(home.runs(connection).latest(), stored)
                    lease, now = Lease(home.db, home.process, number, self._holder), utc_now()
                    lease.take(connection, stored)
                record = StoredRun(
                    run_number=number,
                    run_id=self._run.id,
                    outcome="running",
                    scope="partial",
                    started_at=now,
                    new_cutoff=now,
                )
                self._held[home] = HeldLease(lease, record)

    def held_in(self, store: StateStore) -> HeldLease:
        with self._changing:
            if store not in self._held:
                if store in self.homes:
                    raise NotBegunError
                self._join(store)
            return self._held[store]

    def fence(self, store: StateStore, connection: sa.Connection) -> None:
        """Fail unless the run still has its turn. Call it last, as it locks the lease."""
        entry = self._held.get(store)
        if store not in self.homes:
            with self.homes[0].db.transaction() as at_home:
                self.fence(self.homes[0], at_home)
        held = [lock for lock in self._locks if lock.db is store.db]
        if not entry or not all(lease.renew(connection) for lease in (*held, entry.lease)):
            raise SupersededError

    def is_lost(self) -> bool:
        home = self.homes[0]
        with suppress(EtlError), home.db.reading() as connection:
            stored = read_lease(home.db, connection, home.process)
            return home in self._held and not self._held[home].lease.is_mine(stored)
        return False

    def release(self, store: StateStore, connection: sa.Connection, number: int) -> None:
        """Free the lease in one database, if it is still this run's."""
        self._held.pop(store, None)
        Lease(store.db, store.process, number, self._holder).release(connection)

    def release_all(self) -> None:
        with self._changing:
            for store, entry in list(self._held.items()):
                with suppress(EtlError), store.db.transaction() as connection:
                    self.release(store, connection, entry.lease.number)
            self._held.clear()
            for name, store in self._lock_places:  # which an earlier task may have taken
                if (lock := self._lock(store.db, name)) not in self._locks:
                    # Look first, so that a run which has nothing to free waits for no writer.
                    with suppress(EtlError), lock.db.reading() as connection:
                        if lock.is_mine(read_lease(lock.db, connection, name)):
                            self._locks.append(lock)
            self._release_locks()

    def _require_latest(self, home: StateStore) -> StoredRun:
        if (record := self.find(home)) is None:
            raise NotBegunError
        home.install()  # the run may have begun under an older release
        with home.db.reading() as connection:
            stored = read_lease(home.db, connection, home.process)
        if stored is None or stored.number != record.run_number:
            was_resumed = record.outcome != "success" and record.finished_at is not None
            raise SupersededError(can_start_over=was_resumed)
        return record

    @contextmanager
    def _in_turn(
        self, db: Adapter, name: str, own: Lease | None
    ) -> Iterator[tuple[sa.Connection, StoredLease | None]]:
        """Open a transaction in which the lease is ours or free to take."""
        busy = BusyError(
            f"Another run of {name} is working in {db}."
            if name == self.job.id
            else f"Another run holds the lock '{name}' in {db}."
        )
        with db.reading() as connection:
            seen = read_lease(db, connection, name)
        # Airflow is asked before the transaction, so that a slow answer holds nobody up.
        is_mine = own is not None and own.is_mine(seen)
        if seen and not is_mine and seen.is_held(self._run.connections.dag_run_state):
            raise busy
        with db.transaction() if is_mine else db.exclusive() as connection:
            stored = read_lease(db, connection, name, lock=True)
            is_unchanged = (stored and stored[:3]) == (seen and seen[:3])
            if not (is_unchanged or (own and own.is_mine(stored))):
                raise busy
            yield connection, stored

    def _hold(self, connection: sa.Connection, lease: Lease, stored: StoredLease | None) -> None:
        if lease.is_mine(stored):
            lease.renew(connection, workers=1)
        else:
            lease.take(connection, stored)

    def _lock(self, db: Adapter, name: str) -> Lease:
        # Several jobs may share a run's id, and one must not free the lock that the next holds.
        number = zlib.crc32(f"{self.job.id} {self._run.id}".encode()) >> 1
        return Lease(db, name, number, self._holder)

    def _take_lock(self, store: StateStore, name: str) -> None:
        if (lock := self._lock(store.db, name)) not in self._locks:
            store.install()
            with self._in_turn(store.db, name, lock) as (connection, stored):
                self._hold(connection, lock, stored)
            self._locks.append(lock)

    def _release_locks(self) -> None:
        locks, self._locks = self._locks, []
        for lock in locks:
            with suppress(EtlError), lock.db.transaction() as connection:  # or else it expires
                lock.release(connection)

    def _take_lease(self, home: StateStore, may_begin: bool) -> None:
        if home in self._held:
            return
        if may_begin:
            home.install()
        db, record = home.db, self.find(home) if may_begin else self._require_latest(home)
        own = Lease(db, home.process, record.run_number, self._holder) if record else None
        with self._in_turn(db, home.process, own) as (connection, stored):
            runs = home.runs(connection)
            record = runs.find(self._run.id)
            is_latest = record and stored and record.run_number == stored.number
            if not (record and is_latest):
                if not may_begin:
                    raise SupersededError
                record = self._begin(home, connection, record, stored)
            elif record.outcome not in ("running", "success"):
                runs.update(record.run_number, outcome="running", finished_at=None)
            lease = Lease(db, home.process, record.run_number, self._holder)
            self._hold(connection, lease, stored)
        self._held[home] = HeldLease(lease, record)
        self.may_have_errors |= bool(record.step_errors)

    def _begin(
        self,
        home: StateStore,
        connection: sa.Connection,
        earlier: StoredRun | None,
        stored: StoredLease | None,
    ) -> StoredRun:
        """Record a new run. ``earlier`` is its own record, if it is starting over."""
        runs, job = home.runs(connection), self.job
        selection = earlier.options if earlier else Selection.of(self._run.options)
        is_partial = selection.applied_to(self._run.options).is_partial
        standing = [run.series for run in runs.unfinished()] if job.steps_are_independent else []
        if earlier and earlier.series in standing:
            series = earlier.series
        elif home is self.homes[0]:
            series = RUN_SERIES + secrets.token_hex(8)
        else:
            series = self.record.series
        forget_runs(connection, job.id, keep=[series, *(standing if is_partial else ())])
        window = earlier.window if earlier else Window(None, utc_now())
        runs.add(
            run_number=_next_number(runs.latest(), stored),
            run_id=self._run.id,
            triggered_by=self._run.trigger,
            outcome="running",
            scope="partial" if is_partial else "complete",
            options=selection,
            series=series,
            started_at=utc_now(),
            version=__version__,
            **vars(window),
        )
        record = runs.find(self._run.id)
        assert record
        return record

    def _join(self, store: StateStore) -> None:
        home, record = self.homes[0], self.record
        store.install()
        with home.db.transaction() as connection:
            self.fence(home, connection)
            keep = [record.series, *(run.series for run in home.runs(connection).unfinished())]
        lease = Lease(store.db, store.process, record.run_number, self._holder)
        with store.db.exclusive() as connection:
            forget_runs(connection, store.process, keep)
            self._hold(connection, lease, read_lease(store.db, connection, lease.name, lock=True))
        self._held[store] = HeldLease(lease, record)

    def _renew_all(self, workers: int) -> None:
        entries = list(self._held.items())
        for lease in (
            *self._locks,
            *(entry.lease for store, entry in entries if store in self.homes),
        ):
            # A lasting failure stops the step's next commit.
            with suppress(EtlError), lease.db.transaction() as connection:
                lease.renew(connection, workers)

    def _beat(self) -> None:
        self._renew_all(workers=0)

    def _leave(self) -> None:
        """Record that a task has ended. Its run keeps the turn until its last task.

        The turn is given up at once if the task was cleared after its run had ended, or if the
        run is outside Airflow, where it ends with this interpreter even if its last step failed.
        """
        is_over = self._run.is_outside_airflow
        has_ended = self.is_held and self.record.outcome == "success"
        if has_ended or (is_over and (self._held or self._locks)):
            self.release_all()
        else:
            self._renew_all(workers=-1)
