"""How far each query has read each file or partition. It commits with the rows."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import polars as pl
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.databases.column_types import ExactText, LongText
from airflow_redcap_etl.databases.observations import table_id
from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
from airflow_redcap_etl.formats.radar.sources.base import Part, Piece, Source

KEYS_AT_ONCE = 500
POSITIONS = sa.Table(
    "_etl_positions",
    sa.MetaData(),
    sa.Column("process", ExactText(250), primary_key=True),
    sa.Column("id", ExactText(32), primary_key=True),  # a digest of the next two
    sa.Column("query", LongText, nullable=False),
    sa.Column("part", LongText, nullable=False),
    sa.Column("position", ExactText(), nullable=False),
)


class _Details(Struct, frozen=True):
    table_id: str = ""  # of the observation table that has the rows up to the stored positions


def _stored_table_id(snapshot: Snapshot) -> str:
    return (snapshot.state().details_as(_Details) or _Details()).table_id


def _id(route: str, part: Part) -> str:
    return hashlib.blake2b(f"{route}\0{part.name}".encode(), digest_size=16).hexdigest()


def follow_table(transaction: Transaction, process: str) -> None:
    """Forget the positions if the observation table is gone or was made anew, by whomever."""
    connection = transaction.connection
    POSITIONS.create(connection, checkfirst=True)
    if (found := table_id(transaction.db, connection)) != _stored_table_id(transaction):
        connection.execute(POSITIONS.delete().where(POSITIONS.c.process == process))
        transaction.save_details(_Details(found or ""))


def unread(
    snapshot: Snapshot, process: str, source: Source, parts: Iterable[Part]
) -> Iterator[Part]:
    """Yield what is left of the parts. A query that was added later starts from the beginning."""
    connection = snapshot.connection
    is_same_table = table_id(snapshot.db, connection) == _stored_table_id(snapshot)
    stored: dict[str, str] = {}
    if is_same_table and snapshot.db.has_table(connection, POSITIONS.name):
        column = snapshot.as_migrated(POSITIONS).c
        query = sa.select(column.id, column.position).where(column.process == process)
        stored = {row.id: row.position for row in connection.execute(query)}
    for part in parts:
        routes = defaultdict(list)
        for route in part.routes:
            routes[stored.get(_id(route, part))].append(route)
        for position, names in routes.items():
            if left := source.unread(part, position):
                yield replace(left, routes=tuple(names))


def store(transaction: Transaction, process: str, pieces: Iterable[Piece]) -> None:
    connection = transaction.connection
    rows = {
        _id(route, piece.part): {
            "query": route,
            "part": piece.part.name,
            "position": piece.position,
        }
        for piece in pieces
        if piece.position is not None
        for route in piece.part.routes
    }
    for ids in in_groups(rows, KEYS_AT_ONCE):
        chosen = POSITIONS.c.id.in_(ids)
        connection.execute(POSITIONS.delete().where(POSITIONS.c.process == process, chosen))
    if rows:
        values = [{"process": process, "id": id, **row} for id, row in rows.items()]
        transaction.db.write(connection, POSITIONS.name, pl.DataFrame(values))
