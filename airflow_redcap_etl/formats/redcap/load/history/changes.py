"""The changes between two versions of a record, as users read them."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.formats.redcap.load.history.designs import TrackedSource
from airflow_redcap_etl.formats.redcap.load.history.tables import CHANGES
from airflow_redcap_etl.formats.redcap.load.history.values import RowKey, Rows
from airflow_redcap_etl.formats.redcap.project import GROUP

# A value's event, instance and column, and the number of earlier values that have all three too.
# Its form is left out, so that renaming one changes nothing.
Place = tuple[str, str, str, int]
_Cells = dict[Place, tuple[RowKey, str]]
_WHOLE_RECORD: RowKey = ("", "", "", 0)


class Change(NamedTuple):
    event: str | None
    instrument: str | None
    instance: int | None
    field: str
    old: str | None
    new: str | None
    kind: str


# The first columns of redcap_changes: the record's id, and then a change's fields.
CHANGE_COLUMNS = pl.Schema(
    (str(column.name), pl.Int64 if isinstance(column.type, sa.Integer) else pl.String)
    for column in list(CHANGES.c)[: 1 + len(Change._fields)]
)


class Comparison:
    """Compares records as two loads read them. A blank and a box's 0 are the same."""

    def __init__(self, before: TrackedSource | None, after: TrackedSource | None) -> None:
        sides = [side for side in (before, after) if side and side.columns]
        self._id_field = sides[-1].columns[0] if sides else ""
        self._zeros = frozenset[str]().union(*(side.zeros for side in sides))
        # A field that a config begins or ceases to load has not changed, and may be an identifier.
        self._ignored = frozenset[str]().union(*(side.left_out for side in sides))
        old, new = (set(side.columns if side else ()) for side in (before, after))
        self._added, self._removed = new - old, old - new

    def changes(self, record: str, old: Rows, new: Rows) -> dict[Place, Change]:
        found = {}
        if bool(old) != bool(new):
            ids = (record, None, "record deleted") if old else (None, record, "record added")
            found["", "", "", 0] = Change(None, None, None, self._id_field, *ids)
        before, after = self._cells(old, new), self._cells(new, old)
        for place in after | before:
            was_in, was = before.get(place, (None, ""))
            is_in, now = after.get(place, (None, ""))
            name, row = place[2], is_in or was_in
            if was == now or (name in self._zeros and {was, now} == {"", "0"}):
                continue
            assert row
            event, instrument, instance, _ = row
            number = int(instance) if instance.isdecimal() and len(instance) < 10 else None
            kind = self._kind(name, row, was, now, old, new)
            found[place] = Change(
                event or None, instrument or None, number, name, was or None, now or None, kind
            )
        return found

    def _cells(self, rows: Rows, other: Rows) -> _Cells:
        cells: _Cells = {}
        for row, name, value in _values(rows, other):
            if name not in self._ignored:
                duplicates = 0
                while (row[0], row[2], name, duplicates) in cells:
                    duplicates += 1
                cells[row[0], row[2], name, duplicates] = row, value
        return cells

    def _kind(self, name: str, row: RowKey, was: str, now: str, old: Rows, new: Rows) -> str:
        if not (old and new):
            return "record deleted" if old else "record added"
        if was and now:
            return "value changed"
        if name in self._added or name in self._removed:
            return "field added" if now else "field removed"
        is_whole_instance = row[2] and row not in (old if now else new)
        return f"{'instance' if is_whole_instance else 'value'} {'added' if now else 'deleted'}"


def _values(rows: Rows, other: Rows) -> Iterator[tuple[RowKey, str, str]]:
    """Yield the values that the same row of the other version lacks. The group is in every row."""
    if group := next((values[GROUP] for values in rows.values() if GROUP in values), None):
        yield _WHOLE_RECORD, GROUP, group
    for row, values in rows.items():
        if values != (others := other.get(row, {})):
            for name, value in values.items():
                if others.get(name) != value and name != GROUP:
                    yield row, name, value
