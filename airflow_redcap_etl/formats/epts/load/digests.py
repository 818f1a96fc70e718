"""Keeps a digest of each source row as it was loaded, so that an edited row is not deleted."""

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.formats.epts.load.history import DENSE, History, at_slots, delete_at, slots
from airflow_redcap_etl.formats.epts.load.outcomes import KEPT, WRITTEN
from airflow_redcap_etl.formats.epts.load.table import DestinationTable
from airflow_redcap_etl.formats.epts.plan.keys import DIGEST, ID, OUTCOME, SKIPPED, TARGET

DIGESTS = sa.Table(
    "_etl_digests",
    sa.MetaData(),
    sa.Column("route", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("slot", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("digest", sa.BigInteger, nullable=False),
)
_ENTRY = pl.Schema({"slot": pl.Int64, DIGEST: pl.Int64})


class Digests:
    def __init__(self, table: DestinationTable) -> None:
        self.table, self.route, self.number = table, table.route, table.route.numbers[0]
        self._mine = f"{table.db.quote(DIGESTS.name)} WHERE route = {self.number}"

    def stored(self, ids: pl.Series) -> pl.DataFrame:
        """Return the keys and digests of those of these rows that have one."""
        select = f"SELECT slot, digest AS {DIGEST} FROM {self._mine}"
        found = (self.table.fetch(f"{select} AND {at}") for at in at_slots(ids, DENSE))
        stored = pl.concat([_ENTRY.to_frame(), *(each.cast(_ENTRY) for each in found)])
        return pl.DataFrame({ID: ids, "slot": slots(ids)}).join(stored, "slot").select(ID, DIGEST)

    def forget(self, ids: pl.Series) -> None:
        delete_at(self.table.db, self.table.connection, self._mine, ids)

    def record(self, history: History, decided: list[pl.DataFrame]) -> None:
        """Store the digests of the rows whose values the destination has taken or ruled out."""
        parts = [part.filter(pl.col(OUTCOME).is_in([*WRITTEN, SKIPPED])) for part in decided]
        for part in decided:
            if (kept := part.filter(pl.col(OUTCOME) == KEPT)).height:
                parts.append(self._without_edits(history, kept))
        rows = pl.concat([part.select(ID, DIGEST) for part in parts]).unique(ID)
        if rows.height:
            self.forget(rows[ID])
            number = pl.lit(self.number, pl.Int64)
            entries = rows.select(route=number, slot=slots(rows[ID]), digest=DIGEST)
            self.table.db.access.write(self.table.connection, DIGESTS.name, entries)

    def _without_edits(self, history: History, kept: pl.DataFrame) -> pl.DataFrame:
        """Leave out the rows that gave way to their own earlier copy, and now differ from it."""
        is_known = history.were_placed(self.table.connection, self.route, kept[ID])
        is_known |= kept[ID].is_in(self.stored(kept[ID])[ID].implode())
        known = kept.filter(is_known)
        if self.route.generates_key:
            known = known.with_columns(self.route.key.values(known[TARGET]))
        equal = known.filter(self.table.has_equal(known))
        return pl.concat([part.select(ID, DIGEST) for part in (kept.filter(~is_known), equal)])
