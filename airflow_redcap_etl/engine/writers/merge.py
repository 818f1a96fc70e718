"""Replaces some of the rows of tables that stay."""

from collections.abc import Collection
from typing import NamedTuple

from airflow_redcap_etl.databases.staging import Layout
from airflow_redcap_etl.engine.destination import Destination
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.engine.writers.in_place import InPlace, Scope
from airflow_redcap_etl.engine.writers.live import Target
from airflow_redcap_etl.engine.writers.staged import SharedRows, StagedWriter


class Partition(NamedTuple):
    """The rows that have this value in this column. Some servers can switch them in at once."""

    column: str
    value: str


class MergeWriter(StagedWriter):
    """The staged rows take the place of the live rows that are within ``scope``.

    The rows of the ``keyed`` tables are updated by their keys, so that references stay valid.
    """

    def __init__(
        self,
        destination: Destination,
        target: Target,
        name: str = "load",
        *,
        scope: Scope | Partition,
        keyed: Collection[str] = (),
    ) -> None:
        self._scope, self._keyed = scope, keyed
        super().__init__(destination, target, name)

    def _staged_layout(self) -> Layout:
        return self.target.layout.bare()

    def _apply(self, transaction: Transaction, shared_rows: SharedRows) -> None:
        live = self.check(transaction)
        if not isinstance(self._scope, Partition):
            live.refuse_losing_values(but=self._keyed)
            InPlace(live, self.staging, self._keyed).move_rows(self._scope)
            return
        for table in self.target.layout.tables:
            names = table.name, self.staging.table(table.local_name)
            self.db.access.replace_partition(transaction.connection, *names, *self._scope)
