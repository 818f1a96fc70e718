"""The numbers that REDCap-ETL's layout gives its rows, which cannot be derived from values.

A load stores the keys of the rows that it writes. A full load may shift every key, so they are
stored as differences, many records together, which takes a few bits a row.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

import msgspec
import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore, PastLoad
from airflow_redcap_etl.formats.redcap.load.history.tables import KEYS, LOADS
from airflow_redcap_etl.formats.redcap.load.history.values import compressor, decompressed
from airflow_redcap_etl.formats.redcap.load.keys import NTH

Numbering = dict[str, pl.DataFrame]  # by table, the ``record`` and the ``key`` of each row


class _Packed(msgspec.Struct, array_like=True):
    heights: dict[str, int]  # of the tables, whose rows follow one another
    records: list[str]
    # From each row to the next: through the list of records, and through the keys.
    record_steps: list[int]
    key_steps: list[int]


def of_tables(tables: Mapping[str, pl.DataFrame], records: Mapping[str, pl.Series]) -> Numbering:
    return {n: pl.DataFrame({"record": records[n], "key": tables[n].to_series()}) for n in records}


def pack(numbering: Numbering) -> bytes:
    rows = pl.concat(numbering.values(), rechunk=True)
    records = rows["record"].unique(maintain_order=True)
    numbers = pl.col("record").cast(pl.Enum(records)).to_physical().cast(pl.Int64), pl.col("key")
    steps = rows.select(each - each.shift(fill_value=0) for each in numbers)
    heights = {name: table.height for name, table in numbering.items()}
    packed = _Packed(heights, records.to_list(), *(each.to_list() for each in steps))
    return compressor()(msgspec.json.encode(packed))


def unpack(content: bytes) -> Numbering:
    packed = msgspec.json.decode(decompressed(content), type=_Packed)
    places = pl.Series(packed.record_steps, dtype=pl.Int64).cum_sum()
    records = pl.Series("record", packed.records, pl.String).gather(places)
    rows = pl.DataFrame([records, pl.Series("key", packed.key_steps, pl.Int64).cum_sum()])
    starts = accumulate(packed.heights.values(), initial=0)
    return {name: rows.slice(next(starts), height) for name, height in packed.heights.items()}


def merged(contents: Iterable[bytes]) -> Numbering:
    """Merge numberings, given newest first. Rows gain ``nth``, their place in their record."""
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


def is_within(new: Numbering, old: Numbering) -> bool:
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
        if msgspec.json.encode(record) in decompressed(content):  # so most are not unpacked
            left = {name: rows.remove(record=record) for name, rows in unpack(content).items()}
            store.connection.execute(KEYS.update().where(*is_it).values(content=pack(left)))
