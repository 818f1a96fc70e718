"""The numbers that REDCap-ETL's layout gives its rows, which no record's values can tell.

A load stores the keys of the rows that it writes. A full load may shift every key, so they are
stored as differences, many records together, which takes a few bits a row.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec
import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore, PastLoad
from airflow_redcap_etl.formats.redcap.load.history.tables import KEYS, LOADS
from airflow_redcap_etl.formats.redcap.load.history.values import compressor, decompressed
from airflow_redcap_etl.formats.redcap.load.keys import NTH

Numbering = dict[str, pl.DataFrame]  # by table, the ``record`` and the ``key`` of each row


class _Packed(msgspec.Struct, array_like=True):
    records: list[str]
    # For each row, the step from the row before it: through the records, and through the keys.
    tables: dict[str, tuple[list[int], list[int]]]


def pack(numbering: Numbering) -> bytes:
    def steps(numbers: pl.Series) -> list[int]:
        return (numbers - numbers.shift(fill_value=0)).to_list()

    records = pl.concat(rows["record"] for rows in numbering.values()).unique(maintain_order=True)
    listed, tables = pl.Enum(records), {}
    for name, rows in numbering.items():
        places = rows["record"].cast(listed).to_physical().cast(pl.Int64)
        tables[name] = steps(places), steps(rows["key"])
    return compressor()(msgspec.json.encode(_Packed(records.to_list(), tables)))


def unpack(content: bytes) -> Numbering:
    packed = msgspec.json.decode(decompressed(content), type=_Packed)
    records, numbering = pl.Series(packed.records, dtype=pl.String), {}
    for name, columns in packed.tables.items():
        places, keys = (pl.Series(steps, dtype=pl.Int64).cum_sum() for steps in columns)
        numbering[name] = pl.DataFrame({"record": records.gather(places), "key": keys})
    return numbering


def merged(contents: Iterable[bytes]) -> Numbering:
    """Unite numberings, newest first. Rows gain ``nth``, their place among their record's rows."""
    parts = defaultdict(list)
    for content in contents:
        for name, rows in unpack(content).items():
            parts[name].append(rows.with_columns(NTH))
    return {n: pl.concat(rows).unique(["record", "nth"], keep="first") for n, rows in parts.items()}


def numbering_of(store: HistoryStore, source: int, load: PastLoad) -> Numbering:
    """Return the keys of a load's rows, along with those of some rows that had gone by then."""
    full = store.loads(LOADS.c.load_number <= load.number, LOADS.c.is_full, limit=1)
    is_since = KEYS.c.load_number.between(full[0].number if full else 1, load.number)
    query = sa.select(KEYS.c.content).where(store.own(KEYS, source), is_since)
    return merged(store.connection.scalars(query.order_by(KEYS.c.load_number.desc())))


def is_within(new: Numbering, old: Mapping[str, pl.DataFrame]) -> bool:
    """Say whether each row of one merged numbering has the same key in the other."""
    return all(
        name in old and rows.join(old[name], rows.columns, "anti").is_empty()
        for name, rows in new.items()
    )


def remove_record(store: HistoryStore, source: int, record: str) -> None:
    """Take a record's rows out of every load's numbering. The other rows keep their keys."""
    query = sa.select(*KEYS.primary_key).where(store.own(KEYS, source))
    for place in store.connection.execute(query).mappings().all():
        is_it = [KEYS.c[name] == value for name, value in place.items()]
        content = store.connection.execute(sa.select(KEYS.c.content).where(*is_it)).scalar_one()
        if msgspec.json.encode(record) in decompressed(content):  # which saves unpacking most
            left = {name: rows.remove(record=record) for name, rows in unpack(content).items()}
            store.connection.execute(KEYS.update().where(*is_it).values(content=pack(left)))
