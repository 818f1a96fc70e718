"""Values and rows that were not loaded, kept in ``_etl_rejects`` with their key and the reason."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import sqlalchemy as sa

from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.core.status import MISSING_DATA_CODE, RejectCount
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.staging import Staging
from airflow_redcap_etl.state.tables import REJECTS

if TYPE_CHECKING:
    import polars as pl

LONGEST_NAME = 255  # of a record's id, a table, a field or a reason
_LONGEST_VALUE = 1 << 20
_IDS_AT_ONCE = 500
_NAMES = ("table_name", "record_id", "field_name", "reason")
_FILLED = [column.name for column in REJECTS.c if not column.primary_key]
# A value is the same reject as before, even if its table or form now has another name.
_IDENTITY = [n for n in _FILLED if n not in ("process", "table_name", "redcap_repeat_instrument")]


def _staged(name: str) -> sa.Table:
    return REJECTS.to_metadata(sa.MetaData(), name=name)


def _digests_of(rows: "pl.DataFrame") -> Iterator[int]:
    import polars as pl

    blanks = (pl.lit(None).alias(name) for name in _IDENTITY if name not in rows)
    return map(hash, rows.with_columns(blanks).select(_IDENTITY).iter_rows())


class Rejects:
    """One process's rejects. ``source`` and ``table`` narrow a call to a part of them.

    Each reload rejects the same values again, which is no news. So ``on_new`` is told only of bad
    data that does not take the place of the same reject, removed earlier in this transaction.
    """

    def __init__(
        self,
        db: Adapter,
        connection: sa.Connection,
        process: str,
        exists: bool,
        on_new: Callable[[int], None],
    ) -> None:
        self._db, self._connection, self._process, self._exists = db, connection, process, exists
        self._on_new, self._removed = on_new, set[int]()

    def _where(self, source: int | None = None, table: str | None = None) -> sa.ColumnElement[bool]:
        where = REJECTS.c.process == self._process
        where &= sa.true() if source is None else REJECTS.c.source == source
        return where if table is None else where & (REJECTS.c.table_name == table)

    def record_ids(self, *, source: int | None = None, table: str | None = None) -> list[str]:
        query = sa.select(REJECTS.c.record_id).where(self._where(source, table)).distinct()
        return list(self._connection.scalars(query)) if self._exists else []

    def reasons(self, source: int) -> dict[str, str]:
        """Return a reason for each record that has a reject."""
        query = sa.select(REJECTS.c.record_id, REJECTS.c.reason).where(self._where(source))
        return {row.record_id: row.reason for row in self._connection.execute(query)}

    def count_of(self, record_id: str, source: int) -> int:
        is_its = REJECTS.c.record_id == record_id[:LONGEST_NAME]
        query = sa.select(sa.func.count()).where(self._where(source), is_its)
        return self._connection.scalar(query) or 0

    def counts(self) -> list[RejectCount]:
        """Count the rejects that are bad data, by table, field and reason."""
        group = (REJECTS.c.table_name, REJECTS.c.field_name, REJECTS.c.reason)
        is_bad = REJECTS.c.reason != MISSING_DATA_CODE
        query = sa.select(*group, sa.func.count()).where(self._where(), is_bad)
        rows = self._connection.execute(query.group_by(*group).order_by(*group))
        return [RejectCount(table, field, reason, count) for table, field, reason, count in rows]

    def add(self, rows: "pl.DataFrame") -> None:
        """Store a frame that has some of the table's columns. Overlong texts are shortened."""
        import polars as pl

        if rows.is_empty():
            return
        rows = self._storable(rows)
        self._db.write(self._connection, REJECTS.name, rows)
        if "reason" in rows:
            rows = rows.filter(pl.col("reason").ne_missing(MISSING_DATA_CODE))
        self._on_new(len(set(_digests_of(rows)) - self._removed))

    def add_missing(self, rows: "pl.DataFrame") -> None:
        """Store those of a frame's rejects that are not stored already."""
        if rows.is_empty():
            return
        rows, stored = self._storable(rows), set[int]()
        for some in in_groups(rows["record_id"].unique(), _IDS_AT_ONCE):
            stored |= self._digests(REJECTS, self._where(), REJECTS.c.record_id.in_(some))
        self.add(rows.filter([digest not in stored for digest in _digests_of(rows)]))

    def _storable(self, rows: "pl.DataFrame") -> "pl.DataFrame":
        import polars as pl

        value = pl.col("value").cast(pl.String).str.head(_LONGEST_VALUE)
        texts = [pl.col(name).str.head(LONGEST_NAME) for name in _NAMES if name in rows]
        rows = rows.with_columns(value, *texts, process=pl.lit(self._process))
        if not self._db.capabilities.storage.holds_nul:
            rows = rows.with_columns(pl.col(pl.String).str.replace_all("\0", r"\0", literal=True))
        return rows

    def remove(
        self,
        record_ids: Sequence[str] | None = None,
        *,
        source: int | None = None,
        table: str | None = None,
    ) -> None:
        """Forget the rejects of records that were read again or, without ids, all of them."""
        where = self._where(source, table)
        if record_ids is None:
            self._delete(where)
            return
        for some in in_groups((id[:LONGEST_NAME] for id in record_ids), _IDS_AT_ONCE):
            self._delete(where & REJECTS.c.record_id.in_(some))

    def _delete(self, where: sa.ColumnElement[bool]) -> None:
        self._removed |= self._digests(REJECTS, where)
        self._connection.execute(REJECTS.delete().where(where))

    def _digests(self, table: sa.Table, *where: sa.ColumnElement[bool]) -> set[int]:
        """Return a hash of each reject. A join would follow the collation, and lack an index."""
        is_bad = table.c.reason.is_distinct_from(MISSING_DATA_CODE)
        query = sa.select(*(table.c[name] for name in _IDENTITY)).where(is_bad, *where)
        rows = self._connection.execute(query.execution_options(stream_results=True))
        return {hash(tuple(row)) for row in rows}

    def create_staging(self, name: str) -> None:
        """Create a table in which a load keeps its rejects until it is published."""
        _staged(name).create(self._connection)

    def stage(self, rows: "pl.DataFrame", name: str) -> None:
        if not rows.is_empty():
            self._db.write(self._connection, name, self._storable(rows))

    def publish(self, name: str, records: sa.Table | None = None) -> None:
        """Replace all rejects by those staged under this name or, given ``records``, theirs."""
        staged, where = _staged(name), self._where()
        if records is not None:
            same = (records.c[key] == REJECTS.c[key] for key in ("source", "record_id"))
            where &= sa.exists().where(*same)
        self._delete(where)
        rows = sa.select(*(staged.c[column] for column in _FILLED)).order_by(staged.c.id)
        self._connection.execute(REJECTS.insert().from_select(_FILLED, rows))
        self._on_new(len(self._digests(staged) - self._removed))

    def expose(self, staging: Staging) -> None:
        """Write every process's rejects to a file, if the destination is a folder of files."""
        rows = sa.select(*(REJECTS.c[name] for name in _FILLED)).order_by(REJECTS.c.id)
        staging.expose(self._connection, REJECTS.name, rows)
