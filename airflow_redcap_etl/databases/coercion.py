"""Values converted for the columns that will hold them, and those that would not arrive whole.

Digits beyond a column's scale are not invalid: the server rounds them, as the column asks.
"""

from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

import polars as pl

from airflow_redcap_etl.databases.scanning import REAL_DAY, holds_nul
from airflow_redcap_etl.databases.schema import DataType, Field

_INVALID_VALUES = pl.Schema({"row": pl.UInt32, "column": pl.String, "reason": pl.String})
_NUMBER = r"^[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)$"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:\.[0-9]{1,9})?)?"
_DAY = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_OFFSET = r"(?:Z|[+-](?:0[0-9]|1[0-5])(?::?[0-5][0-9]){0,2})"
_ASTRAL = r"[\x{10000}-\x{10FFFF}]"
_TRUTHS = {"t": True, "true": True, "f": False, "false": False}
_MAX_SINGLE = 3.4028235e38

# Each is true in the rows that have the fault.
Faults = list[tuple[str, pl.Series]]
Converted = tuple[pl.Series, Faults]


class Coerced(NamedTuple):
    frame: pl.DataFrame  # the rows that fit, under the fields' names
    invalid_values: pl.DataFrame  # by row, counted from 0; a row may have several


def coerce(frame: pl.DataFrame, fields: Sequence[Field]) -> Coerced:
    """Convert a frame's columns for these fields, which they match by position."""
    columns, found = [], [_INVALID_VALUES.to_frame()]
    for values, field in zip(frame, fields, strict=True):
        converted, faults = _convert(values, field.type)
        if not field.nullable and values.has_nulls():
            faults.append(("is NULL", values.is_null()))
        columns.append(converted.alias(field.name))
        found += [
            pl.select(row=wrong.arg_true(), column=pl.lit(field.name), reason=pl.lit(reason))
            for reason, wrong in faults
            if wrong.any()
        ]
    coerced, invalid_values = pl.DataFrame(columns), pl.concat(found)
    if invalid_values.height:
        invalid_values = invalid_values.unique(["row", "column"], keep="first", maintain_order=True)
        invalid_values = invalid_values.sort("row", maintain_order=True)
        coerced = coerced.filter(~pl.int_range(pl.len()).is_in(invalid_values["row"].implode()))
    return Coerced(coerced, invalid_values)


def _convert(values: pl.Series, type_: DataType) -> Converted:
    if values.null_count() == len(values):
        return pl.repeat(None, len(values), dtype=pl.String, eager=True), []
    if values.dtype.is_temporal():  # slow to spell, and often the same for many rows on end
        runs = values.rle_id()
        converted, found = _convert(_plain(values.filter(runs.is_first_distinct())), type_)
        return converted.gather(runs), [(reason, wrong.gather(runs)) for reason, wrong in found]
    faults: Faults = []
    values = _plain(values)
    if values.dtype == pl.Binary and type_.kind not in ("binary", "any"):
        values, faults = _decoded(values)
    converted, more = _CONVERTERS[type_.kind](values, type_)
    return converted, faults + more


def _plain(values: pl.Series) -> pl.Series:
    """Return the values as one of the types that reading gives."""
    dtype = values.dtype
    if isinstance(dtype, pl.Datetime):
        text = values.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + ("%:z" if dtype.time_zone else ""))
        return text.alias(values.name)
    if dtype == pl.Time:
        return values.dt.to_string("%H:%M:%S%.f")
    if dtype.is_integer() or dtype in (pl.Boolean, pl.Float64, pl.Binary):
        return values
    return values.cast(pl.Float64 if dtype.is_float() else pl.String)


def _decoded(values: pl.Series) -> Converted:
    try:
        return values.cast(pl.String), []
    except pl.exceptions.PolarsError:
        texts = values.map_elements(lambda value: value.decode(errors="replace"), pl.String)
        return texts, [("is not UTF-8 text", texts.cast(pl.Binary) != values)]


def _as_text(values: pl.Series) -> pl.Series:
    return (values.cast(pl.UInt8) if values.dtype == pl.Boolean else values).cast(pl.String)


def _lost(before: pl.Series, after: pl.Series) -> pl.Series:
    return after.is_null() & before.is_not_null()


def _boolean(values: pl.Series, type_: DataType) -> Converted:
    """Convert to booleans. Any number but zero is true, as in MySQL and SQL Server."""
    if values.dtype != pl.String:
        return values.cast(pl.Boolean), []
    text = values.str.strip_chars().str.to_lowercase()
    words = text.replace_strict(_TRUTHS, default=None, return_dtype=pl.Boolean)
    truths = words.fill_null(text.cast(pl.Float64, strict=False).fill_nan(None) != 0)
    return truths, [("is neither true nor false", _lost(values, truths))]


def _integer(values: pl.Series, type_: DataType) -> Converted:
    low, high = int(type_.low or 0), int(type_.high or 2 ** (type_.size or 64) - 1)
    faults: Faults = []
    if not values.dtype.is_integer():
        if values.dtype == pl.Float64:
            whole = values.set(values != values.floor(), None)
        else:
            whole = _as_text(values).str.strip_chars().str.replace(r"\.0*$", "")
        numbers = whole.cast(pl.Int128, strict=False)
        values, faults = numbers, [("is not a whole number", _lost(values, numbers))]
    least, most = values.min(), values.max()
    if isinstance(least, int) and isinstance(most, int) and (least < low or most > high):
        outside = ~values.cast(pl.Int128).is_between(low, high)
        faults.append((f"is outside {low} to {high}", outside))
    return values.cast(pl.UInt64 if high >= 2**63 else pl.Int64, strict=False), faults


def _float(values: pl.Series, type_: DataType) -> Converted:
    text = values.str.strip_chars() if values.dtype == pl.String else values
    numbers = text.cast(pl.Float64, strict=False)
    faults = [("is not a number", _lost(values, numbers))]
    if not type_.holds_nan:
        faults.append(("is not a number", numbers.is_nan()))
    if not type_.holds_infinity:
        faults.append(("is infinite", numbers.is_infinite()))
    elif values.dtype == pl.String:
        faults.append(("is too large", numbers.is_infinite() & text.str.contains("[0-9]")))
    if type_.size == 32:
        faults.append(("is too large", numbers.is_finite() & (numbers.abs() > _MAX_SINGLE)))
    return numbers, faults


def _decimal(values: pl.Series, type_: DataType) -> Converted:
    text = _as_text(values)
    faults: Faults = []
    if not text.str.contains(_NUMBER).all():
        text = text.str.strip_chars()
        exponents = text.filter(text.str.contains(r"^[+-]?[0-9]+\.?[0-9]*[eE][+-]?[0-9]{1,3}$"))
        text = text.replace({number: f"{Decimal(number):f}" for number in exponents.unique()})
        special = ["NaN"] * type_.holds_nan + ["Infinity", "-Infinity"] * type_.holds_infinity
        faults.append(("is not a number", ~text.str.contains(_NUMBER) & ~text.is_in(special)))
    if type_.size is not None:
        scale = max(type_.scale or 0, 0)
        digits = max(type_.size - (type_.scale or 0), 0)
        # The second form is that which rounding would carry over the limit.
        too_large = rf"^[+-]?0*(?:[1-9][0-9]{{{digits}}}|9{{{digits}}}\.9{{{scale}}}[5-9])"
        faults.append((f"has over {digits} digits before the point", text.str.contains(too_large)))
    if type_.exact_digits and (text.str.len_bytes() > type_.exact_digits).any():
        significant = text.str.replace_all("[^0-9]", "").str.strip_chars("0").str.len_bytes()
        is_fraction = text.cast(pl.Int64, strict=False).is_null()
        reason = f"has over {type_.exact_digits} digits, which only a text column would keep"
        faults.append((reason, is_fraction & (significant > type_.exact_digits)))
    if type_.low == 0:
        faults.append(("is negative", text.str.contains("^-.*[1-9]")))
    return text, faults


def _text(values: pl.Series, type_: DataType) -> Converted:
    text = _as_text(values)
    return text, list(_text_faults(text, type_))


def _text_faults(text: pl.Series, type_: DataType) -> Iterator[tuple[str, pl.Series]]:
    if not type_.holds_nul and holds_nul(text):
        yield "holds a NUL character", text.str.contains("\0", literal=True)
    if type_.is_bmp_only:
        yield "has a character that the column cannot hold", text.str.contains(_ASTRAL)
    if type_.encoding:
        known = [bytes([n]).decode(type_.encoding, "ignore") or chr(n) for n in range(256)]
        foreign = "[^" + "".join(f"\\x{{{ord(letter):x}}}" for letter in known) + "]"
        yield "has a character that the column cannot hold", text.str.contains(foreign)
    if type_.size is not None and (text.str.len_bytes() > type_.size).any():
        in_utf8 = type_.unit == "bytes" and not type_.encoding
        length = text.str.len_bytes() if in_utf8 else text.str.len_chars()
        if type_.unit == "UTF-16 units":
            length += text.str.count_matches(_ASTRAL)
        yield f"is longer than {type_.size} {type_.unit}", length > type_.size


def _binary(values: pl.Series, type_: DataType) -> Converted:
    values = values if values.dtype == pl.Binary else _as_text(values).cast(pl.Binary)
    if type_.size is None:
        return values, []
    return values, [(f"is longer than {type_.size} bytes", values.bin.size() > type_.size)]


def _moment(values: pl.Series, type_: DataType) -> Converted:
    """Convert dates and datetimes. A date drops the time; a column without a zone gets UTC."""
    given = text = _as_text(values)
    faults: Faults = []
    if not text.str.contains(rf"^{REAL_DAY}(?: {_CLOCK})?$").all():
        text = text.str.strip_chars().str.replace(r"^(.{10})T", "$1 ")
        text = text.str.replace(rf"^(.{{16,}}[0-9]) ({_OFFSET})$", "$1$2")
        is_real = text.str.contains(rf"^{REAL_DAY}(?: {_CLOCK}{_OFFSET}?)?$")
        faults.append(("is not a date", ~is_real))
        text = _with_offsets(text.set(~is_real, None), keep=type_.kind == "instant")
    if faults or type_.low or type_.high:  # an offset can move a time out of the calendar
        first, last, days = type_.low or "0001-01-01", type_.high or "9999-12-31", text.str.head(10)
        faults.append((f"is outside {first} to {last}", (days < first) | (days > last)))
    text = text.str.head(10) if type_.kind == "date" else text
    if faults and type_.holds_infinity:
        is_endless = given.is_in(["infinity", "-infinity"]).fill_null(False)
        faults = [(reason, wrong & ~is_endless) for reason, wrong in faults]
        text = given.zip_with(is_endless, text)
    return text, faults


def _with_offsets(text: pl.Series, keep: bool) -> pl.Series:
    """Move times that have an offset to UTC, as not every database knows offsets with seconds."""
    parts = text.str.extract_groups(r"^(.{16})(:..)?(\.[0-9]+)?(?:Z|([+-])(..):?(..)?:?(..)?)$")
    minute, second, fraction, sign, *offset = (pl.lit(part) for part in parts.struct.unnest())
    hours, minutes, seconds = (part.cast(pl.Int64).fill_null(0) for part in offset)
    ahead = (hours * 3600 + minutes * 60 + seconds) * pl.when(sign == "-").then(-1).otherwise(1)
    local = (minute + second.fill_null(":00")).str.to_datetime("%Y-%m-%d %H:%M:%S", strict=False)
    utc = (local - pl.duration(seconds=ahead)).dt.to_string("%Y-%m-%d %H:%M:%S")
    moved = utc + fraction.fill_null("") + ("+00:00" if keep else "")
    return pl.select(moved.fill_null(pl.lit(text))).to_series()


def _time(values: pl.Series, type_: DataType) -> Converted:
    """Convert times. MySQL's are durations, which the others cannot hold beyond a day."""
    text = _as_text(values).str.strip_chars().str.replace(rf"^{_DAY}[ T]", "")
    sign, most = "-?" if type_.low else "", int(type_.high or 23)
    pattern = rf"^{sign}([0-9]{{1,3}}):[0-5][0-9](?::[0-5][0-9](?:\.[0-9]{{1,9}})?)?$"
    fits = (text.str.extract(pattern).cast(pl.Int32) <= most).fill_null(False)
    if most == 24:
        fits &= ~text.str.contains("^0?24.*[1-9]")
    return text, [("is not a time that the column can hold", ~fits & text.is_not_null())]


def _any(values: pl.Series, type_: DataType) -> Converted:
    if values.dtype == pl.Float64:
        return values, [("is not a number", values.is_nan())]
    if values.dtype.is_integer() and _lost(values, values.cast(pl.Int64, strict=False)).any():
        return _as_text(values), []
    return values, []


_CONVERTERS: dict[str, Callable[[pl.Series, DataType], Converted]] = {
    "boolean": _boolean,
    "integer": _integer,
    "bits": _integer,
    "decimal": _decimal,
    "float": _float,
    "text": _text,
    "binary": _binary,
    "date": _moment,
    "time": _time,
    "datetime": _moment,
    "instant": _moment,
    "other": _text,
    "any": _any,
}
