"""Decoded messages as typed columns, in the shape that a stream declares."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import accumulate, chain
from operator import attrgetter
from types import NoneType
from typing import Any

import msgspec
import polars as pl
from msgspec.structs import asdict

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.values import parse_boolean
from airflow_redcap_etl.formats.radar.evaluator.decimals import coerced
from airflow_redcap_etl.formats.radar.evaluator.types import (
    dtype_of,
    entries,
    only_where,
    regrouped,
)
from airflow_redcap_etl.formats.radar.ksql.script import Stream
from airflow_redcap_etl.formats.radar.ksql.syntax import Type
from airflow_redcap_etl.formats.radar.sources.base import Message

Faults = dict[int, str]  # a value's position -> the declared name that it does not fit
_ENCODER = msgspec.json.Encoder(decimal_format="number")
_EPOCH = datetime(1970, 1, 1)
# ksqlDB shows an Avro union as a struct with a field per branch. Decoders give the bare value.
_BRANCHES = {
    int: ("INT", "LONG", "DOUBLE", "FLOAT"),
    float: ("DOUBLE", "FLOAT"),
    Decimal: ("DOUBLE", "FLOAT"),
    str: ("STRING",),
    bool: ("BOOLEAN",),
    bytes: ("BYTES",),
}
_BRANCH_NAMES = set(chain(*_BRANCHES.values()))
_PLAIN: dict[str, set[type]] = {
    "VARCHAR": {str},
    "DOUBLE": {float, int},
    "INT": {int},
    "BIGINT": {int},
    "BOOLEAN": {bool},
    "BYTES": {bytes},
}


def float_hook(streams: Sequence[Stream]) -> Callable[[str], Decimal] | None:
    """Return the decoder for JSON's fractions: Decimal if a stream declares any DECIMAL."""
    is_exact = any(column.type.has_decimal for stream in streams for column in stream.columns)
    return Decimal if is_exact else None


def is_union(type_: Type) -> bool:
    return bool(type_.fields) and all(name.upper() in _BRANCH_NAMES for name, _ in type_.fields)


def to_columns(stream: Stream, messages: Sequence[Message]) -> tuple[pl.DataFrame, Faults]:
    """Return a row for each message. Those with faults are the caller's to take out."""
    keys = [message.key for message in messages]
    key_fields = [(column.name, column.type) for column in stream.columns if column.is_key]
    if len(key_fields) == 1:  # a lone key column may be the whole key
        name, type_ = key_fields[0]
        keys = [{name: k} if type_.fields or type(k) is not dict else k for k in keys]
    value_fields = [(column.name, column.type) for column in stream.columns if not column.is_key]
    faults: Faults = {}
    columns = _fields(keys, key_fields, "key", faults)
    columns |= _fields([message.value for message in messages], value_fields, "value", faults)
    return pl.DataFrame(columns), faults


def _column(values: list[Any], type_: Type, name: str, faults: Faults) -> pl.Series:
    if is_union(type_):
        fields = _branches(values, type_, name, faults)
    elif type_.fields:
        fields = _fields(values, type_.fields, name, faults)
    elif type_.item:
        return _collection(values, type_, name, faults)
    else:
        return _scalars(values, type_, name, faults)
    structs = pl.DataFrame(fields).to_struct()
    if NoneType in set(map(type, values)):
        return only_where(pl.Series([value is not None for value in values]), structs)
    return structs


def _only(kind: type, values: list[Any], name: str, faults: Faults) -> list[Any]:
    """Return the values, with an empty one for each that is null or of another kind."""
    if set(map(type, values)) <= {kind}:
        return values
    faults.update((n, name) for n, each in enumerate(values) if type(each) not in (kind, NoneType))
    return [each if type(each) is kind else kind() for each in values]


def _fields(
    values: list[Any], fields: Sequence[tuple[str, Type]], name: str, faults: Faults
) -> dict[str, pl.Series]:
    kind, *others = set(map(type, values)) or [dict]
    if issubclass(kind, msgspec.Struct) and not others:  # it has the declared fields, in order
        return {
            field: _column(list(map(attrgetter(spelled), values)), type_, field, faults)
            for (field, type_), spelled in zip(fields, kind.__struct_fields__, strict=True)
        }
    if any(issubclass(each, msgspec.Struct) for each in (kind, *others)):
        values = [asdict(each) if isinstance(each, msgspec.Struct) else each for each in values]
    return _looked_up(_only(dict, values, name, faults) if fields else [], fields, faults)


def _looked_up(
    records: list[dict[str, Any]], fields: Sequence[tuple[str, Type]], faults: Faults
) -> dict[str, pl.Series]:
    """Return a column for each field, whose name is matched in upper or lower case."""
    spellings = set().union(*records)
    columns = {}
    for field, type_ in fields:
        alike = sorted(key for key in spellings if key.upper() == field.upper())
        first, *others = [field] if field in spellings and not field.isupper() else alike or [field]
        found = [record.get(first) for record in records]
        for other in others:
            found = [record.get(other, each) for record, each in zip(records, found, strict=True)]
        columns[field] = _column(found, type_, field, faults)
    return columns


def _branches(values: list[Any], union: Type, name: str, faults: Faults) -> dict[str, pl.Series]:
    kinds = set(map(type, values)) - {NoneType}
    if dict in kinds:  # spelled out, as in Avro's own JSON
        values = [each if type(each) is dict else _spelled(each, union) for each in values]
        return _fields(values, union.fields, name, faults)
    taken = {kind: _branch_of(kind, union) for kind in kinds}
    if None in taken.values():
        faults.update((n, name) for n, each in enumerate(values) if not taken.get(type(each), name))
    columns = {}
    for field, type_ in union.fields:
        own = {kind for kind, branch in taken.items() if branch == field}
        found = [each if type(each) in own else None for each in values]
        columns[field] = _column(found, type_, name, faults)
    return columns


def _branch_of(kind: type, union: Type) -> str | None:
    declared = {field.upper(): field for field, _ in union.fields}
    return next((declared[each] for each in _BRANCHES.get(kind, ()) if each in declared), None)


def _spelled(value: Any, union: Type) -> Any:
    return {branch: value} if (branch := _branch_of(type(value), union)) else value


def _collection(values: list[Any], type_: Type, name: str, faults: Faults) -> pl.Series:
    assert type_.item
    is_map = type_.name == "MAP"
    groups = _only(dict if is_map else list, values, name, faults)
    lengths = list(map(len, groups))
    inner: Faults = {}
    flat = list(chain.from_iterable(map(dict.values, groups) if is_map else groups))
    items = _column(flat, type_.item, name, inner)
    if inner:
        ends = list(accumulate(lengths))
        faults.update((bisect_right(ends, item), field) for item, field in inner.items())
    if is_map:
        items = entries(pl.Series(list(chain.from_iterable(groups)), dtype=pl.String), items)
    known = [None if each is None else length for each, length in zip(values, lengths, strict=True)]
    return regrouped(items, pl.Series(known, dtype=pl.Int64))


def _scalars(values: list[Any], type_: Type, name: str, faults: Faults) -> pl.Series:
    dtype = dtype_of(type_)
    if set(map(type, values)) <= {NoneType, *_PLAIN.get(type_.name, ())}:
        try:
            return pl.Series(values, dtype=dtype)
        except (TypeError, OverflowError):  # a number beyond the type's range
            pass
    convert = partial(_decimal, type_.digits) if type_.digits else _CONVERTERS[type_.name]
    converted = []
    for position, value in enumerate(values):
        try:
            converted.append(None if value is None else convert(value))
        except (TypeError, ValueError, ArithmeticError, EtlError):
            faults[position] = name
            converted.append(None)
    return pl.Series(converted, dtype=dtype)


def _text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return _ENCODER.encode(value).decode()
    return value.decode() if isinstance(value, bytes) else str(value)


def _decimal(digits: tuple[int, int], value: Any) -> Decimal:
    """Return the number as it is. Like ksqlDB, refuse one that the type would have to round."""
    number = Decimal(str(value))
    if (stored := coerced(number, *digits)) is None or stored != number:
        raise ValueError
    return stored


def _integer(bits: int) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        if isinstance(value, datetime):  # Avro's logical type
            value = (_timestamp(value) - _EPOCH) // timedelta(milliseconds=1)
        number = Decimal(value)
        if not -(2 ** (bits - 1)) <= number < 2 ** (bits - 1) or number != int(number):
            raise ValueError
        return int(number)

    return convert


def _timestamp(value: Any) -> datetime:
    if isinstance(value, datetime):
        return value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
    return _EPOCH + timedelta(milliseconds=int(value))


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "VARCHAR": _text,
    "DOUBLE": float,
    "INT": _integer(32),
    "BIGINT": _integer(64),
    "BOOLEAN": lambda value: parse_boolean(str(value)),
    "BYTES": lambda value: msgspec.convert(value, bytes),
    "TIMESTAMP": _timestamp,
    "DATE": lambda v: v if type(v) is date else (_EPOCH + timedelta(days=int(v))).date(),
    "TIME": lambda value: value if isinstance(value, time) else _timestamp(value).time(),
}
