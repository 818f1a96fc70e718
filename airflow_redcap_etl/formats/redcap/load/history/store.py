"""One process's history in one database."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.core.status import Cut
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.snapshots import hold_tables
from airflow_redcap_etl.formats.redcap.load.history.designs import PastDesign, Sources, digest_of
from airflow_redcap_etl.formats.redcap.load.history.tables import CUTS, DESIGNS, LATEST, LOADS, UNDO
from airflow_redcap_etl.formats.redcap.load.history.values import (
    DamagedError,
    Packer,
    Rows,
    Undo,
    decompressed,
)
from airflow_redcap_etl.formats.redcap.load.records import IDS_AT_ONCE

RECORDS_AT_ONCE = 100  # with their values, which may be long


class PastLoad(NamedTuple):
    number: int
    run_id: str
    time: datetime
    design: str
    records_changed: int
    is_full: bool
    ended_at: datetime | None


class Versions(NamedTuple):
    """A record's latest text, and by load what undoes its later changes, newest first."""

    record: str
    text: bytes  # blank if the record has gone
    undos: list[tuple[int, Undo]]

    def rows(self, packer: Packer, load: int) -> Rows:
        """Return its rows as a load left them. The packer is that of the latest load."""
        rows = packer.rows(self.text) if self.text else {}
        for number, undo in self.undos:
            if number > load:
                rows = undo.applied_to(rows)
        return rows


class HistoryStore:
    """Reads one process's history, within the caller's transaction."""

    def __init__(self, db: Adapter, connection: sa.Connection, process: str) -> None:
        self.db, self.connection, self.process = db, connection, process
        self._sources: dict[str, Sources] = {}

    def own(self, table: sa.Table, source: int | None = None) -> sa.ColumnElement[bool]:
        """Return a condition for this process's rows of a table, or for those of one source."""
        is_own = table.c.process == self.process
        return is_own if source is None else is_own & (table.c.source == source)

    @cached_property
    def exists(self) -> bool:
        return self.db.has_table(self.connection, LOADS.name)

    def loads(self, *where: sa.ColumnElement[bool], limit: int | None = None) -> list[PastLoad]:
        """Return the loads that changed anything, newest first."""
        query = sa.select(*list(LOADS.c)[1:]).where(self.own(LOADS), *where)
        query = query.order_by(LOADS.c.load_number.desc()).limit(limit)
        return [PastLoad(*row) for row in self.connection.execute(query)] if self.exists else []

    @cached_property
    def latest(self) -> PastLoad | None:
        return next(iter(self.loads(limit=1)), None)

    def sources(self, load: PastLoad | None) -> Sources:
        if load is None:
            return {}
        if load.design not in self._sources:
            (found,) = self._design_row(load, DESIGNS.c.sources)
            self._sources[load.design] = msgspec.json.decode(found, type=Sources)
        return self._sources[load.design]

    def design(self, load: PastLoad) -> PastDesign:
        sources, content = self._design_row(load, DESIGNS.c.sources, DESIGNS.c.content)
        if digest_of(sources, content) != load.design:
            raise DamagedError("a design does not match its checksum")
        return msgspec.json.decode(content, type=PastDesign)

    def _design_row(self, load: PastLoad, *columns: sa.Column[Any]) -> Sequence[bytes]:
        query = sa.select(*columns).where(self.own(DESIGNS), DESIGNS.c.digest == load.design)
        if (row := self.connection.execute(query).first()) is None:
            raise DamagedError("a design is missing")
        return row

    def packer(self, source: int, load: PastLoad | None) -> Packer:
        found = self.sources(load).get(source)
        return Packer(found.columns if found else ())

    def cuts(self) -> list[Cut]:
        """Return the process's cuts, newest first."""
        is_its_load = self.own(LOADS) & (LOADS.c.load_number == CUTS.c.load_number)
        query = sa.select(*list(CUTS.c)[1:], LOADS.c.loaded_at).join_from(CUTS, LOADS, is_its_load)
        query = query.where(self.own(CUTS)).order_by(CUTS.c.taken_at.desc())
        rows = self.connection.execute(query).mappings() if self.exists else ()
        return [Cut(**{str(name): value for name, value in row.items()}) for row in rows]

    def record_ids(self, source: int) -> set[str]:
        """Return the records that the latest load has."""
        query = sa.select(LATEST.c.record_id).where(self.own(LATEST, source))
        return set(self.connection.scalars(query))

    def changed_ids(self, source: int, after: int, until: int | None = None) -> set[str]:
        """Return the records that the loads in this span of numbers have changed."""
        number = UNDO.c.load_number
        is_within = number > after if until is None else number.between(after + 1, until)
        query = sa.select(UNDO.c.record_id).where(self.own(UNDO, source), is_within).distinct()
        return set(self.connection.scalars(query))

    def digests(self, source: int, ids: Sequence[str]) -> dict[str, str]:
        groups = in_groups(ids, IDS_AT_ONCE)
        queries = (self._of_records(source, some, LATEST.c.digest) for some in groups)
        return {id: digest for query in queries for id, digest in self.connection.execute(query)}

    def texts(self, source: int, ids: Sequence[str]) -> dict[str, bytes]:
        """Return the latest text of those among a few records that have one."""
        found = self.connection.execute(self._of_records(source, ids, LATEST.c.content))
        return {record: decompressed(content) for record, content in found}

    def versions(self, source: int, ids: Sequence[str], after: int) -> Iterator[Versions]:
        """Yield these records in this order, each with the changes that followed a load."""
        load = UNDO.c.load_number
        for some in in_groups(ids, RECORDS_AT_ONCE):
            texts, undos = self.texts(source, some), defaultdict(list)
            query = self._of_records(source, some, load, UNDO.c.content).where(load > after)
            found = self.connection.execute(query)
            for record, number, content in sorted(found, key=lambda row: -row[1]):
                undos[record].append((number, content))
            for record in some:
                own = [(number, Undo.unpack(content)) for number, content in undos[record]]
                yield Versions(record, texts.get(record, b""), own)

    def past_texts(
        self, source: int, load: PastLoad, only: str | None = None
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the id and the text of each record that a load had, or ``only`` of one."""
        then, now = self.packer(source, load), self.packer(source, self.latest)
        ids = {only} if only else self.record_ids(source) | self.changed_ids(source, load.number)
        for each in self.versions(source, in_natural_order(ids), load.number):
            if each.undos or then.columns != now.columns:
                if rows := each.rows(now, load.number):
                    yield each.record, then.text(each.record, rows)
            elif each.text:
                yield each.record, each.text

    def _of_records(
        self, source: int, ids: Sequence[str], *columns: sa.Column[Any]
    ) -> sa.Select[*tuple[Any, ...]]:
        record = columns[0].table.c.record_id
        return sa.select(record, *columns).where(
            self.own(columns[0].table, source), record.in_(ids)
        )

    def discard_unpublished(self) -> None:
        """Delete the values that a first load with history wrote, if it was never published."""
        own, execute = self.own(LATEST), self.connection.execute
        # We look first, since even a DELETE that finds nothing can wait for another process's rows.
        some = sa.select(LATEST.c.source).where(own).limit(1)
        if self.exists and not self.latest and execute(some).first():
            execute(LATEST.delete().where(own))


@contextmanager
def held_history(db: Adapter, process: str) -> Iterator[HistoryStore]:
    """Open the history as it is at this moment, whatever a load commits meanwhile."""
    if not db.capabilities.has_sql:
        raise EtlError(f"A folder of files, as {db} is, has no history.", "Load into a database.")
    tables = [TableSchema(TableName(table.name)) for table in (LOADS, LATEST, UNDO)]
    with hold_tables(db, tables) as held:
        assert held.connection
        yield HistoryStore(db, held.connection, process)


def in_natural_order(ids: set[str]) -> list[str]:
    """Sort ids as REDCap lists them, where 9 comes before 10."""

    def key(record: str) -> tuple[list[tuple[str, int, str]], str]:
        parts = re.findall(r"([^0-9]*)0*([0-9]*)", record.lower())
        return [(text, len(digits), digits) for text, digits in parts], record

    return sorted(ids, key=key)
