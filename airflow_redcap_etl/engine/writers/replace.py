"""Replaces whole tables, so that readers see either all the old rows or all the new ones."""

from collections.abc import Callable, Collection
from typing import Self, TypeVar

from airflow_redcap_etl.core.errors import EtlError, listed
from airflow_redcap_etl.core.run import Message
from airflow_redcap_etl.databases.schema import TableSchema
from airflow_redcap_etl.databases.staging import Layout
from airflow_redcap_etl.engine.destination import Destination
from airflow_redcap_etl.engine.recovery import SWITCHED, SWITCHING, Switch
from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
from airflow_redcap_etl.engine.writers.in_place import InPlace
from airflow_redcap_etl.engine.writers.live import LiveTables, Target
from airflow_redcap_etl.engine.writers.staged import SharedRows, StagedWriter

T = TypeVar("T")


class ReplaceWriter(StagedWriter):
    """Swaps the tables or, where users' objects depend on them, refills them in place.

    A format that must know which beforehand decides by ``LiveTables.dependent_objects``, and says
    so in ``in_place``. A refill updates the rows of the ``keyed`` tables by their keys.
    """

    def __init__(
        self,
        destination: Destination,
        target: Target,
        name: str = "load",
        *,
        in_place: bool | None = None,
        keyed: Collection[str] = (),
        replaces_views: bool = True,  # False spares a refill the lock, if no view has changed
    ) -> None:
        self._in_place, self._keyed, self._replaces_views = in_place, keyed, replaces_views
        self.was_refilled = False
        self._additions: list[str] = []  # that the old tables had
        super().__init__(destination, target, name)

    @classmethod
    def of(cls, destination: Destination, *tables: TableSchema) -> Self:
        """Return a writer for tables that have no keys or views, named after those tables."""
        name = ", ".join(table.local_name for table in tables)
        return cls(destination, Target(layout=Layout(tables)), name)

    def _staged_layout(self) -> Layout:
        return self.target.layout.bare() if self._in_place else self.target.layout

    def refuse_harm(self, snapshot: Snapshot) -> None:
        """Refuse a refill that would damage users' objects. The staging tables must exist."""
        InPlace(self.live(snapshot), self.staging, self._keyed).refuse_harm()

    def publish(
        self,
        kind: type[T],
        then: Callable[[Transaction], T],
        shared_rows: SharedRows = lambda live: (),
    ) -> T:
        if self.staging.switch_outlives_rollback and not self._in_place:
            # So that a later run can tell, if this one dies between the switch and its commit.
            layout, staging = self.target.layout, self.staging
            names = tuple(TableSchema(table.name) for table in layout.tables)
            columns = {table.local_name: list(table.names) for table in layout.tables}
            switch = Switch(staging.number, staging.salt, Layout(names, layout.views), columns)
            with self.destination.transaction() as transaction:
                if transaction.checkpoints.get(self._published, kind) is None:
                    transaction.lasting_checkpoints(SWITCHING).put(self.name, switch)

        def finish(transaction: Transaction) -> T:
            result = then(transaction)  # which may make indexes
            self._report_dropped(transaction)
            return result

        return super().publish(kind, finish, shared_rows)

    def _report_dropped(self, transaction: Transaction) -> None:
        """Name the columns and indexes that could not be told to be users' own, and are gone."""
        kept = set(map(str, self.live(transaction).additions if self._additions else ()))
        if gone := [each for each in dict.fromkeys(self._additions) if each not in kept]:
            text = "The load does not make these, so they went with the old table: "
            self.destination.run.log(Message(f"{text}{listed(gone)}."))

    def _apply(self, transaction: Transaction, shared_rows: SharedRows) -> None:
        connection, staging = transaction.connection, self.staging
        if not staging.has_switched(connection):
            live = self.check(transaction)  # another process may have come since the load began
            objects, self._additions = live.dependent_objects, list(map(str, live.additions))
            if objects and self._in_place is False:
                raise EtlError(f"The {objects[0]} was made during this run.", "Start a new run.")
            for table, rows in shared_rows(live):
                staging.add(connection, table, rows)
            if not self.db.capabilities.has_transactional_ddl or staging.switch_outlives_rollback:
                self.destination.require_turn(connection)
            self._drop_stale_links(live)
            self.was_refilled = bool(objects or self._in_place)
            if self.was_refilled:
                self._refill(live)
            else:
                staging.switch(connection, self.target.shared, live.old_views)
        if not self.was_refilled:
            staging.complete(connection)
        if staging.switch_outlives_rollback:
            for series in (SWITCHING, SWITCHED):
                transaction.lasting_checkpoints(series).forget(self.name)

    def _drop_stale_links(self, live: LiveTables) -> None:
        for link in live.stale_links():
            holder, drop = self.db.quote(link.holder or ""), self.db.drop_foreign_key
            self.db.execute(live.connection, f"ALTER TABLE {holder} {drop} {link.name}")

    def _refill(self, live: LiveTables) -> None:
        in_place = InPlace(live, self.staging, self._keyed)
        in_place.refuse_harm()
        in_place.align(replaces_views=self._replaces_views)
        in_place.move_rows()
        for table in self.target.shared:
            in_place.delete_rows(table)
            in_place.copy_rows(table)
