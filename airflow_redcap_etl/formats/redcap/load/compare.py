"""Compares two sets of tables record by record, whatever their keys are.

The live tables are compared with staged ones (for drift, and by the verify command), or with those
that REDCap-ETL made from the same config (by the compare command).
"""

import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import chain
from typing import Any

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import listed
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.databases.access import FRAME_CELLS
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.rows import stream
from airflow_redcap_etl.databases.staging import Staging
from airflow_redcap_etl.formats.redcap.declared import Table
from airflow_redcap_etl.formats.redcap.load.design import Design
from airflow_redcap_etl.formats.redcap.load.plan import Plan
from airflow_redcap_etl.formats.redcap.load.staged_load import StagedLoad
from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT
from airflow_redcap_etl.formats.redcap.schema.model import DATA_SOURCE, SUFFIX

Record = tuple[str, str]  # data source and id
Frames = Iterable[pl.DataFrame]
_RECORD = ["source", "id"]
_SPARE_BITS = 2**24  # so that hashes can be added up without overflow


class Digests:
    """Reduces one database's tables, parents first, to one number per record."""

    def __init__(self, id_columns: Mapping[str, str]) -> None:
        self._id_columns = id_columns  # by data source
        self._identities: dict[str, pl.DataFrame] = {}  # by parent table, a hash for each key

    def record(self, table: Table) -> list[pl.Expr]:
        """Return what gives each row's data source and record id."""
        if table.natural_key:  # of a project, which is its process's only data source
            return [pl.lit("1").alias("source"), _text(table.names[0]).alias("id")]
        source = _text(DATA_SOURCE)
        ids = [
            pl.when(source == number).then(_text(name).str.strip_chars_end())
            for number, name in self._id_columns.items()
            if name in table.names
        ]
        return [source.alias("source"), pl.coalesce(*ids, pl.lit("")).alias("id")]

    def of(self, table: Table, frames: Frames, is_parent: bool) -> pl.DataFrame:
        """Return the ``source``, ``id`` and ``digest`` of each record that has rows."""
        names, record = table.names, self.record(table)
        content = names[0 if table.natural_key else names.index(DATA_SOURCE) :]
        naming = [_column(name) for name in (EVENT, INSTRUMENT, INSTANCE, SUFFIX) if name in names]
        parents = self._identities.get(table.parent or "")
        link = pl.lit(b"") if parents is None else _column(names[1])
        sums, identities = [], []
        for frame in chain([pl.DataFrame(schema=names)], frames):
            cells = _as_bytes(frame)
            digests = cells[list(content)].hash_rows() // _SPARE_BITS
            rows = cells.select(*record, link=link, digest=digests)
            sums.append(rows.group_by(*_RECORD, "link").sum())
            if is_parent:
                which = pl.struct(*naming, *record).hash()
                identities.append(cells.select(link=_column(names[0]), parent=which))
        if is_parent:
            self._identities[table.name] = pl.concat(identities).unique("link")
        found = pl.concat(sums).group_by(*_RECORD, "link").sum()
        if parents is not None:
            found = found.join(parents, on="link", how="left")
            found = found.group_by(*_RECORD, "parent").agg(pl.sum("digest"))
            found = found.with_columns(digest=pl.struct("parent", "digest").hash() // _SPARE_BITS)
        return found.group_by(_RECORD).agg(pl.sum("digest"))


def _column(name: str) -> pl.Expr:
    return pl.selectors.by_name(name).as_expr()


def _text(name: str) -> pl.Expr:
    return _column(name).cast(pl.String).fill_null("")


def _as_bytes(frame: pl.DataFrame) -> pl.DataFrame:
    """Cast all values to bytes, so that they hash alike whatever type SQLite gave a frame."""
    spelled = (each if each.dtype == pl.Binary else each.cast(pl.String) for each in frame)
    return pl.DataFrame([values.cast(pl.Binary) for values in spelled])


def compare_digests(first: pl.DataFrame, second: pl.DataFrame) -> list[set[Record]]:
    """Return the records only in the first, those only in the second, and those that differ."""
    both = first.join(second, on=_RECORD, how="full", coalesce=True)
    one, other = both["digest"], both["digest_right"]
    tests = (other.is_null(), one.is_null(), one != other)
    return [set(both.filter(test).select(_RECORD).rows()) for test in tests]


def differing_records(
    connection: sa.Connection, staging: Staging, plan: Plan, tables: Iterable[Table]
) -> Iterator[tuple[str, dict[str, set[Record]]]]:
    """Yield for each table the records that are missing, extra or different in the live one."""
    id_columns = {str(s.schema.number): s.schema.id_column for s in plan.sources.values()}
    parents, db = {table.parent for table in plan.layout.tables}, staging.db
    live, staged = Digests(id_columns), Digests(id_columns)

    def read(table: Table, is_staged: bool) -> Frames:
        if not db.capabilities.has_sql:
            yield from _frames((staging if is_staged else db).read(connection, table.schema), table)
            return
        name = staging.table(table.name) if is_staged else table.schema.name
        sql = f"SELECT {db.quote_all(table.names)} FROM {db.quote(name)}"
        with stream(db, connection, sql) as rows:
            yield from rows

    for table in tables:
        old = live.of(table, read(table, is_staged=False), table.name in parents)
        new = staged.of(table, read(table, is_staged=True), table.name in parents)
        missing, extra, different = compare_digests(new, old)
        yield table.name, {"missing": missing, "no longer in REDCap": extra, "different": different}


def _frames(rows: Iterable[Iterable[Any]], table: Table) -> Frames:
    schema = dict.fromkeys(table.names, pl.String)
    texts = ([None if value is None else str(value) for value in row] for row in rows)
    for some in in_groups(texts, max(1, FRAME_CELLS // len(schema))):
        yield pl.DataFrame(some, schema, orient="row")


def describe(table: str, groups: Mapping[str, set[Record]]) -> str | None:
    counts = [f"{len(records)} {what}" for what, records in groups.items() if records]
    return f"records in '{table}': {', '.join(counts)}" if counts else None


def describe_drift(connection: sa.Connection, load: StagedLoad) -> list[str]:
    """Describe the differences that an incremental load would have left in place."""
    plan, expected = load.plan, set(load.records.expected_to_differ(connection))
    renewed = {name for source in plan.sources.values() for name in source.schema.project_rows}
    tables = (table for table in plan.layout.tables if table.name not in renewed)
    found = differing_records(connection, load.staging, plan, tables)
    lines = (describe(name, {k: v - expected for k, v in groups.items()}) for name, groups in found)
    return list(filter(None, lines))


def _single_precision(value: Any) -> float:
    """Return as much of a number as REDCap-ETL's FLOAT keeps on MySQL."""
    return float(struct.unpack("f", struct.pack("f", float(value)))[0] + 0)


def _wall_clock(value: Any) -> datetime:
    return datetime.fromisoformat(str(value)).replace(tzinfo=None)


_CANONICAL: dict[str, Callable[[Any], Any]] = {
    "int": lambda value: str(int(value)),  # as it may pass 64 bits
    "float": _single_precision,
    "date": _wall_clock,
    "datetime": _wall_clock,
    "char": lambda value: str(value).rstrip(" "),
}


def _rows(db: Adapter, table: Table) -> Iterator[tuple[Any, ...]]:
    """Yield the rows spelled alike, whichever kind of database they come from."""
    rules = [_CANONICAL.get(column.type, str) for column in table.columns]

    def canonical(rule: Callable[[Any], Any], value: Any) -> Any:
        if value is None or (value == "" and rule is not str):
            return None
        with suppress(ValueError, OverflowError):  # SQLite and CSV hold anything anywhere
            return rule(value)
        return value

    with db.reading() as connection:
        for row in db.read(connection, table.schema):
            yield tuple(map(canonical, rules, row))


def _columns(db: Adapter, name: str) -> list[str] | None:
    with db.reading() as connection:
        is_there = db.normalise(name) in db.published(connection)
        return db.column_names(connection, name) if is_there else None


def compare(design: Design, ours: Adapter, theirs: Adapter) -> Iterator[str]:
    id_columns = {str(each.schema.number): each.schema.id_column for each in design.snapshots}
    digests = {ours: Digests(id_columns), theirs: Digests(id_columns)}
    parents = {table.parent for table in design.layout.tables}
    for table in design.layout.tables:
        here, there = _columns(ours, table.name), _columns(theirs, table.name)
        if here is None or there is None:
            yield f"table '{table.name}' is not in {ours if here is None else theirs}"
            continue
        for db, own, other in ((ours, here, there), (theirs, there, here)):
            if extra := [name for name in own if name not in other]:
                yield f"columns of '{table.name}' only in {db}: {listed(extra)}"
        shared = tuple(c for c in table.columns if c.name in here and c.name in there)
        common = Table(table.name, shared, table.parent)
        if DATA_SOURCE not in common.names:
            continue
        new, old = (
            each.of(common, _frames(_rows(db, common), common), table.name in parents)
            for db, each in digests.items()
        )
        only_ours, only_theirs, different = compare_digests(new, old)
        groups = {"only here": only_ours, "only there": only_theirs, "different": different}
        if line := describe(table.name, groups):
            columns = _differing_columns(digests, common, different)
            yield f"{line} (in {listed(columns)})" if columns else line


def _differing_columns(
    digests: dict[Adapter, Digests], table: Table, records: set[Record]
) -> list[str]:
    sums: Counter[str] = Counter()
    names = table.names[table.names.index(DATA_SOURCE) :]
    for sign, (db, each) in zip((1, -1), digests.items(), strict=True):
        for frame in _frames(_rows(db, table), table) if records else ():
            owners = frame.select(each.record(table)).rows()
            for record, row in zip(owners, frame[list(names)].rows(), strict=True):
                for name, value in zip(names, row, strict=True) if record in records else ():
                    sums[name] += sign * hash((record, value))
    return [name for name, total in sums.items() if total]
