"""Records where the source rows without a unique key went, so that later runs recognise them.

History says the same, but an entry there is replaced when its row is rejected, is per backfill,
may be switched off, and may outlive the destination. This table lies beside the rows.
"""

from collections.abc import Sequence

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.formats.epts.load.history import DENSE, History, at_slots, delete_at, slots
from airflow_redcap_etl.formats.epts.load.outcomes import INSERTED, REJECTED
from airflow_redcap_etl.formats.epts.load.table import DestinationTable
from airflow_redcap_etl.formats.epts.plan.keys import (
    ID,
    JOINED,
    OCCURRENCE,
    OUTCOME,
    TARGET,
    digest,
)
from airflow_redcap_etl.formats.epts.plan.lookup import FOUND, Lookup
from airflow_redcap_etl.formats.epts.plan.routes import Columns

KEY_MAP = sa.Table(
    "_etl_key_map",
    sa.MetaData(),
    sa.Column("route", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("slot", sa.BigInteger, primary_key=True, autoincrement=False),
    # Tells apart the repeats that a join makes: a digest of the joined rows' keys, or else 0.
    # An entry from history has only the repeat's position, which is stored as a negative number.
    sa.Column("variant", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("destination", sa.BigInteger, nullable=False),  # a digest of the table's name
    sa.Column("destination_key", sa.BigInteger),  # NULL if the table does not number its rows
    # Only for its index. On MySQL, CREATE INDEX would need one more right.
    sa.UniqueConstraint("destination", "destination_key", "route", "slot", "variant"),
)
_ENTRY = pl.Schema({"slot": pl.Int64, "variant": pl.Int64, "destination_key": pl.Int64})
_IDENTITY = ["slot", "variant"]


class KeyMap:
    def __init__(self, table: DestinationTable) -> None:
        self.table, self.route, self.db = table, table.route, table.db
        self.number, self.destination = self.route.numbers[0], digest(str(table.table.name).lower())
        self._name = self.db.quote(KEY_MAP.name)
        self._mine = f"{self._name} WHERE route = {self.number}"
        self._of_table = f"{self._name} WHERE destination = {self.destination}"

    def _read(self, rows: str, conditions: Sequence[str]) -> pl.DataFrame:
        select = f"SELECT {', '.join(_ENTRY)} FROM {rows}"
        found = (self.table.fetch(f"{select} AND {where}").cast(_ENTRY) for where in conditions)
        return pl.concat([_ENTRY.to_frame(), *found])

    def _write(self, entries: pl.DataFrame, number: int) -> None:
        if entries.height:
            fixed = {"route": number, "destination": self.destination}
            entries = entries.select(*_ENTRY, **{n: pl.lit(v, pl.Int64) for n, v in fixed.items()})
            self.db.access.write(self.table.connection, KEY_MAP.name, entries.sort(_IDENTITY))

    def _identities(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return each row's slot and variant, and the variant that history would give it."""
        position = -pl.col(OCCURRENCE).clip(1)
        variant = pl.Series(map(digest, rows[JOINED]), dtype=pl.Int64) if JOINED in rows else 0
        return rows.with_columns(slot=slots(rows[ID]), variant=variant, position=position).select(
            pl.col(*_IDENTITY, "position").cast(pl.Int64)
        )

    def _entries_of(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return for each row its destination key, and whether it has an entry at all."""
        stored = self._read(self._mine, [*at_slots(rows[ID], DENSE)])
        stored = stored.with_columns(pl.lit(True).alias(FOUND))
        asked = self._identities(rows)
        own, adopted = (
            asked.select("slot", variant=name).join(
                stored, _IDENTITY, "left", maintain_order="left"
            )
            for name in ("variant", "position")
        )
        return pl.DataFrame([own[n].fill_null(adopted[n]) for n in ("destination_key", FOUND)])

    def with_keys(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, list[Columns]]:
        """Return the rows with the primary keys that they got before, and the key if any did."""
        if not (self.route.needs_key_map and self.route.generates_key):
            return rows, []
        given, key = self._entries_of(rows)["destination_key"], self.route.key.names
        if given.null_count() == rows.height:
            return rows, []
        return rows.with_columns(given.alias(key[0])), [key]

    def are_there_without_key(self, rows: pl.DataFrame) -> pl.Series:
        """Return which rows were loaded into a table without keys, and are there unchanged."""
        found = pl.repeat(False, rows.height, eager=True)
        if not self.route.needs_key_map or self.route.generates_key:
            return found
        known = self._entries_of(rows)[FOUND].fill_null(False).arg_true()
        return found.scatter(known, self.table.has_equal(rows[known])) if len(known) else found

    def record(self, decided: list[pl.DataFrame]) -> None:
        """Store where the rows went that have no reliable key."""
        any_key = f"SELECT 1 FROM {self._of_table} AND destination_key IS NOT NULL LIMIT 1"
        has_keys = self.route.generates_key and self.table.fetch(any_key).height
        for rows in decided:
            if has_keys:  # a key may be given out again after its row is deleted
                new = rows.filter(pl.col(OUTCOME) == INSERTED)[TARGET]
                delete_at(self.db, self.table.connection, self._of_table, new, "destination_key")
            if not self.route.needs_key_map:
                continue
            lacks = (pl.any_horizontal(pl.col(*key).is_null()) for key in self.route.reliable_keys)
            if (rows := rows.filter(pl.col(OUTCOME) != REJECTED, *lacks)).height:
                self._store(rows)

    def _numbers(self, rows: pl.DataFrame) -> pl.Series:
        texts = rows[TARGET] if self.route.generates_key else rows[ID].clear(rows.height)
        return texts.cast(pl.Int64).alias("destination_key")

    def _store(self, rows: pl.DataFrame) -> None:
        new = self._identities(rows).with_columns(self._numbers(rows))
        stored = self._read(self._mine, [*at_slots(rows[ID])])
        others = stored.join(new, _IDENTITY, "anti")
        others = others.join(new.select("slot", variant="position"), _IDENTITY, "anti")
        if stored.height:
            self.forget(rows[ID])
        self._write(pl.concat([others, new.select(*_ENTRY).unique(_IDENTITY)]), self.number)

    def forget(self, ids: pl.Series) -> None:
        delete_at(self.db, self.table.connection, self._mine, ids)

    def _still_there(self, entries: pl.DataFrame, also: Sequence[str] = ()) -> pl.DataFrame:
        key = self.route.key
        lookup = Lookup.by_columns(self.db, self.table.table.name, key.names, key.names, also)
        found = lookup.first_rows(key.values(entries[TARGET]), self.table.fetch)
        return entries.filter(found[FOUND])

    def _is_first_time(self, what: str) -> bool:
        """Return whether this was never done for the route, and mark it as done."""
        number = digest(self.number, what)
        if self._read(f"{self._name} WHERE route = {number}", ["slot = 0"]).height:
            return False
        self._write(pl.DataFrame([(0, 0, None)], _ENTRY, orient="row"), number)
        return True

    def adopt(self, history: History, series: Sequence[str]) -> None:
        """Take over, once, the places of the rows that only history knows."""
        route = self.route
        if not route.needs_key_map or not self._is_first_time("adopted"):
            return
        # The source may have given the keys of the rows that it lost to new ones.
        recent = f"AND attempt = {history.token}" if route.operation.deletes_source else ""
        lacks_keys = [
            f"({' OR '.join(f'{self.db.quote(name)} IS NULL' for name in key)})"
            for key in route.reliable_keys
        ]
        for entries in history.placed(self.table.connection, route, series, recent):
            if route.generates_key:
                entries = self._still_there(entries, lacks_keys)
                at = at_slots(entries[TARGET], DENSE, "destination_key")
                taken = self._read(self._of_table, [*at])["destination_key"]
                entries = entries.filter(~self._numbers(entries).is_in(taken.implode()))
            new = self._identities(entries).select("slot", variant="position")
            new = new.with_columns(self._numbers(entries)).unique(_IDENTITY)
            stored = self._read(self._mine, [*at_slots(entries[ID], DENSE)])
            self._write(new.join(stored, _IDENTITY, "anti"), self.number)

    def check_not_renumbered(self, history: History) -> None:
        """Refuse to keep keys in a table that this route once filled under other keys."""
        route, source = self.route, self.route.extraction
        feed = route.mapping.feeds.get(route.key.names[0]) if route.key.is_number else None
        is_copied = feed and feed.column and (feed.column.field.name,) == source.key.names
        if not (route.is_extract and is_copied and self._is_first_time("keys kept")):
            return
        renumbered = "AND source_key <> destination_key"
        for moved in history.placed(self.table.connection, route, [""], renumbered):
            if self._still_there(moved).height:
                raise route.conf.error(
                    "tableName",
                    f"DB_EXTRACT keeps the source's keys, but '{route.name}' holds rows that an"
                    " earlier run gave other keys, so patients would be mixed up.",
                    "Empty the destination's tables and start a full run, or set"
                    " doNotTransformsPrimaryKeys to false.",
                )
