"""Lets through only what is known to be safe, with record ids hashed and dates shifted."""

import hmac
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import Literal, NamedTuple

import polars as pl

from airflow_redcap_etl.core.connections import Connections
from airflow_redcap_etl.core.errors import EtlError, suggestion
from airflow_redcap_etl.core.export_settings import Deidentification
from airflow_redcap_etl.core.urls import connection_id
from airflow_redcap_etl.engine.dataset import Column, Dataset, Role, Table, is_matched
from airflow_redcap_etl.exports.selection import as_codes, choices_of, record_ids
from airflow_redcap_etl.exports.sorting import sorted_frames
from airflow_redcap_etl.table_files import parsed

SHORTEST_KEY = 32  # record ids are easy to guess, so all secrecy rests on the key
LONGEST_SHIFT = 365  # days
# Anyone can guess a placeholder such as 9999-12-31, and so could tell the record's shift from it.
_PLAUSIBLE = date(1801, 1, 1), date(2200, 1, 1)
_DAY_ZERO = date(1899, 12, 30), date(1900, 1, 1)  # of spreadsheets and databases
_KEY_FIX = "Make one with 'openssl rand -hex 32', and keep it secret."
_PSEUDONYM, _SHIFT = "\0pseudonym", "\0shift"  # no database allows such a column's name
_SAFE: tuple[Role, ...] = ("choice", "number", "date", "time")
_WHY_NOT: dict[Role, str] = {
    "free text": "it is free text",
    "contact": "it is a mail address, phone number or postcode",
    "file": "it is a file's name",
    "survey identifier": "it is a survey identifier",
    "group": "it names a site",
    "label": "it holds labels, which are in the codebook",
}
# Validation is no guarantee: REDCap keeps what was entered before a field was given its type.
_FORMS: dict[Role, str] = {
    "number": r"^\s*[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?\s*$",
    "time": r"^[0-9]{1,2}:[0-9]{2}(:[0-9]{2})?$",
}


class Fate(NamedTuple):
    action: Literal["kept", "hashed", "shifted", "renumbered", "dropped"]
    reason: str


def read_key(options: Deidentification, connections: Connections) -> bytes:
    if options.key:
        place = f"the password of {options.key}"
        key = connections.service(connection_id(options.key), ("generic", "http")).password
    else:
        place, key = f"the variable {options.key_env}", os.environ.get(options.key_env, "")
    if not key.strip():
        raise EtlError(f"De-identification needs a key, and there is none in {place}.", _KEY_FIX)
    if len(key.strip()) < SHORTEST_KEY:
        raise EtlError(f"The key in {place} has fewer than {SHORTEST_KEY} characters.", _KEY_FIX)
    return key.strip().encode()


def fates(dataset: Dataset, options: Deidentification) -> dict[str, dict[str, Fate]]:
    """Decide about every column, by table. A table whose columns are all dropped is left out."""
    if not any(table.with_role("record id") for table in dataset.tables):
        raise EtlError(
            f"Nothing says which columns of '{dataset.process}' identify a person.",
            "Only the tables of a REDCap process can be de-identified.",
        )
    known = {name for t in dataset.tables for c in t.columns for name in _spellings(t, c)}
    for option, globs in (("keep", options.keep), ("drop", options.drop)):
        for glob in globs:
            if not any(is_matched(name, [glob]) for name in known):
                cause = f"'{glob}', in {option}, matches no field or column."
                raise EtlError(cause, suggestion(glob, known) or "Correct or remove it.")
    return {t.name: {c.name: _fate(t, c, options) for c in t.columns} for t in dataset.tables}


def _spellings(table: Table, column: Column) -> list[str]:
    own = [column.name, *column.meaning.fields]
    return [*own, *(f"{table.name}.{name}" for name in own)]


def _fate(table: Table, column: Column, options: Deidentification) -> Fate:
    role, spellings = column.meaning.role, _spellings(table, column)
    if not table.with_role("record id") or table.content != "records":
        return Fate("dropped", "its table does not hold the records' own values")
    if role == "record id":
        return Fate("hashed", "it is the record id")
    if role == "key":
        return Fate("renumbered", "it would show the records' order")
    if any(is_matched(name, options.drop) for name in spellings):
        return Fate("dropped", "'drop' names it")
    if role == "date" and column.dtype.base_type() not in (pl.Date, pl.Datetime, pl.String):
        return Fate("dropped", "it is a date, but not stored as one")
    is_date = role == "date" or column.dtype.base_type() in (pl.Date, pl.Datetime)
    if any(is_matched(name, options.keep) for name in spellings):
        return Fate("shifted" if is_date else "kept", "'keep' names it")
    if column.meaning.is_identifier:
        return Fate("dropped", "it is flagged as an identifier, or calculated from an unsafe field")
    if role in ("source", "structure"):
        return Fate("kept", "it says where the row belongs")
    if role in _SAFE:
        return Fate("shifted" if is_date else "kept", f"it is a {role}")
    return Fate("dropped", _WHY_NOT.get(role, "it cannot be traced to a field"))


def deidentified(dataset: Dataset, options: Deidentification, key: bytes) -> Dataset:
    decided, masker = fates(dataset, options), _Masker(dataset, key)
    tables = (masker.masked(table, decided[table.name]) for table in dataset.tables)
    return replace(dataset, tables=tuple(table for table in tables if table.columns))


class _Masker:
    def __init__(self, dataset: Dataset, key: bytes) -> None:
        self._tables, self._key = {table.name: table for table in dataset.tables}, key
        self._new_keys: dict[str, pl.DataFrame] = {}

    def masked(self, table: Table, decided: dict[str, Fate]) -> Table:
        kept = {c.name: c for c in table.columns if decided[c.name].action != "dropped"}
        order = table.with_role("source") + [n for n in table.primary_key if n in kept]
        order = [_PSEUDONYM, *dict.fromkeys(order + table.with_role("structure"))]
        order = [name for name in order if name == _PSEUDONYM or name in kept]

        def frames() -> Iterator[pl.DataFrame]:
            # First, since a database reads one table at a time.
            keys = {name: self._keys_for(table, name) for name in table.with_role("key")}
            for frame in table.read(list(kept)):
                records = self._records(table, frame)
                masked = [
                    keys[name]["new"].gather(_positions(keys[name]["old"], frame[name])).alias(name)
                    if name in keys
                    else _masked(frame[name], column, decided[name], records)
                    for name, column in kept.items()
                ]
                yield pl.DataFrame([*masked, records[_PSEUDONYM]])

        def read(names: Sequence[str]) -> Iterator[pl.DataFrame]:
            return (frame[list(names)] for frame in sorted_frames(frames(), order))

        return replace(
            table,
            columns=tuple(_described(column, decided[name]) for name, column in kept.items()),
            read=read,
            primary_key=table.primary_key if kept.keys() >= set(table.primary_key) else (),
            foreign_keys=tuple(k for k in table.foreign_keys if kept.keys() >= set(k.columns)),
        )

    def _records(self, table: Table, frame: pl.DataFrame) -> pl.DataFrame:
        """Return each row's pseudonym and shift. They come from separate parts of one HMAC."""
        ids = record_ids(table, frame).fill_null("")
        distinct = ids.unique().sort()
        digests = [hmac.digest(self._key, id.encode(), "sha256") for id in distinct]
        records = {
            _PSEUDONYM: [digest[:16].hex() for digest in digests],
            _SHIFT: [-1 - int.from_bytes(digest[16:]) % LONGEST_SHIFT for digest in digests],
        }
        schema = {_PSEUDONYM: pl.String, _SHIFT: pl.Int64}
        return pl.DataFrame(records, schema)[distinct.search_sorted(ids)]

    def _keys_for(self, table: Table, column: str) -> pl.DataFrame:
        """Return the old and new keys of the table whose rows this column numbers."""
        parents = (key.parent.name for key in table.foreign_keys if column in key.columns)
        name = table.name if column in table.primary_key else next(parents, "")
        if name not in self._new_keys:
            self._new_keys[name] = self._renumbered(self._tables.get(name))
        return self._new_keys[name]

    def _renumbered(self, table: Table | None) -> pl.DataFrame:
        rows = [pl.DataFrame(schema={"record": pl.String, "source": pl.Int64, "old": pl.Int64})]
        if table and table.primary_key and table.with_role("record id"):
            key, sources = table.primary_key[0], table.with_role("source")
            for frame in table.read([key, *table.with_role("source", "record id")]):
                old = frame[key].cast(pl.Int64)
                source = frame[sources[0]].cast(pl.Int64) if sources else old * 0
                record = self._records(table, frame)[_PSEUDONYM]
                rows.append(pl.DataFrame({"record": record, "source": source, "old": old}))
        ranked = pl.concat(rows).sort("record", "source", "old").with_row_index("new", 1)
        return ranked.select(pl.col("old", "new").cast(pl.Int64)).drop_nulls().sort("old")


def _positions(ordered: pl.Series, values: pl.Series) -> pl.Series:
    """Return where each value is in an ordered series, or null where it is not."""
    places = ordered.search_sorted(values := values.cast(pl.Int64))
    found = ordered.clone().extend_constant(None, 1).gather(places)
    return _where(places, found == values)


def _where(values: pl.Series, is_allowed: pl.Series) -> pl.Series:
    return pl.select(pl.when(is_allowed).then(values).alias(values.name)).to_series()


def _described(column: Column, fate: Fate) -> Column:
    dtypes = {"hashed": pl.String(), "renumbered": pl.Int64()}
    choices = column.meaning.choices if column.meaning.role == "choice" else {}
    meaning = replace(column.meaning, choices=choices)
    return Column(column.name, dtypes.get(fate.action, column.dtype), meaning)


def _masked(values: pl.Series, column: Column, fate: Fate, records: pl.DataFrame) -> pl.Series:
    """Return a column as it may leave. A value that is not what its field promises becomes null."""
    role = column.meaning.role
    if fate.action == "hashed":
        return _where(records[_PSEUDONYM].alias(values.name), as_codes(values) != "")
    if fate.action == "shifted":
        return _shifted(values, records[_SHIFT])
    if role == "choice" and values.dtype != pl.Boolean:
        return _where(values, as_codes(values).is_in(list(choices_of(column))))
    if role in _FORMS and values.dtype == pl.String:
        return _where(values, values.str.contains(_FORMS[role]))
    return values


def _shifted(values: pl.Series, days: pl.Series) -> pl.Series:
    if values.dtype != pl.String:
        dates = pl.lit(values).dt.date()
        is_real = dates.is_between(*_PLAUSIBLE) & ~dates.is_between(*_DAY_ZERO)
        moved = pl.lit(values) + pl.duration(days=pl.lit(days))
        moved = pl.when(is_real).then(moved.cast(values.dtype))
        return pl.select(moved.alias(values.name)).to_series()
    texts = _where(values, values.str.contains(r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d)?)?$"))
    day = _shifted(parsed(texts.str.head(10), pl.Date()), days)
    return day.cast(pl.String) + texts.str.slice(10)
