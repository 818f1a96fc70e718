"""CAST and JSON text, by Java's rules. What cannot be converted becomes NULL."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import polars as pl

from airflow_redcap_etl.formats.radar.evaluator import decimals
from airflow_redcap_etl.formats.radar.evaluator.types import (
    KEY,
    NUMBERS,
    SCALARS,
    VALUE,
    QueryError,
    computed,
    entries,
    flattened,
    item_type,
    kind_of,
    only_where,
    regrouped,
    sizes,
    widened,
)

JAVA_BLANKS = "".join(map(chr, range(33)))  # what String.trim removes
_DECIMAL = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?[dDfF]?$"
_HEXADECIMAL = r"(?i)^[-+]?0x([0-9a-f]+\.?[0-9a-f]*|\.[0-9a-f]+)p[-+]?[0-9]+[df]?$"
_EPOCH = "1970-01-01T00:00:00"  # fills in what a partial timestamp leaves out


def cast(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    source, target = kind_of(values.dtype), kind_of(dtype)
    if source == "NULL" or values.dtype == dtype:
        return values.cast(dtype)
    if target == "DECIMAL" and source in (*NUMBERS, "VARCHAR"):
        return decimals.from_text(values.cast(pl.String).str.strip_chars(JAVA_BLANKS), dtype)
    if source == target == "STRUCT":
        wanted = pl.Struct(dtype.fields).to_schema()  # type: ignore[attr-defined]
        given = values.struct.unnest()
        absent = pl.repeat(None, len(values), eager=True)
        fields = {n: cast(given.get_column(n, default=absent), t) for n, t in wanted.items()}  # type: ignore[arg-type]
        return only_where(values.is_not_null(), pl.DataFrame(fields).to_struct())
    if source == target:
        return regrouped(cast(flattened(values), item_type(dtype)), sizes(values))
    if source in NUMBERS and target in NUMBERS:
        return _narrowed(values, dtype)
    if target == "VARCHAR" and source != "BYTES":
        return _text(values, source)
    if source == "VARCHAR" and target in _FROM_TEXT:
        distinct = values.unique()  # answers repeat a great deal
        read = _FROM_TEXT[target](distinct.str.strip_chars(JAVA_BLANKS)).cast(dtype, strict=False)
        return values.replace_strict(distinct, read, return_dtype=dtype) if len(values) else read
    if (source, target) in (("TIMESTAMP", "DATE"), ("TIMESTAMP", "TIME"), ("DATE", "TIMESTAMP")):
        return values.cast(dtype)
    raise QueryError(f"{source} cannot be cast to {target}.")


def _narrowed(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype.is_float():
        return widened(values, dtype)
    if values.dtype.is_decimal():
        values = values.cast(pl.String).str.replace(r"\..*", "").cast(pl.Int128)
    if not values.dtype.is_float():
        return values.cast(dtype, wrap_numerical=True)
    # Java cuts towards zero, stops at the ends of the range, and takes NaN for 0.
    most = 2 ** (31 if dtype == pl.Int32 else 63) - 1
    beyond = pl.when(values > 0).then(most).when(values < 0).then(-most - 1).cast(dtype)
    return computed(pl.coalesce(values.fill_nan(0).cast(dtype, strict=False), beyond))


def _patched(usual: pl.Series, rare: pl.Series, convert: Callable[[Any], Any]) -> pl.Series:
    """Let Python convert the values in ``rare``, which is null for all that Polars could."""
    if rare.null_count() == len(rare):
        return usual
    distinct = rare.drop_nulls().unique()
    converted = pl.Series([convert(value) for value in distinct], dtype=usual.dtype)
    return computed(pl.coalesce(rare.replace_strict(distinct, converted, default=None), usual))


def _double(text: pl.Series) -> pl.Series:
    digits = text.str.strip_chars_end("dDfF")
    numbers = only_where(text.str.contains(_DECIMAL), digits.cast(pl.Float64, strict=False))
    numbers = _patched(numbers, only_where(text.str.contains(_HEXADECIMAL), digits), _from_hex)
    return only_where(numbers.is_finite(), numbers)


def _from_hex(text: str) -> float:
    try:
        return float.fromhex(text)
    except OverflowError:
        return math.inf


def _boolean(text: pl.Series) -> pl.Series:
    return text.str.contains("(?i)^(t|tr|tru|true|y|ye|yes)$")


def _timestamp(text: pl.Series) -> pl.Series:
    parts = text.str.extract_groups(r"^([0-9]{4}[-0-9]*(?:T[0-9:.]+)?)(Z|[-+][0-9:]+)?$")
    local, zone = parts.struct.unnest()
    rest = pl.lit(_EPOCH).str.slice(local.str.len_chars())
    whole = pl.concat_str(local, rest, zone.fill_null("Z").str.replace("Z", "+00"))
    moment = whole.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="ms", strict=False)
    return computed(moment.dt.replace_time_zone(None))


_FROM_TEXT: dict[str, Callable[[pl.Series], pl.Series]] = {
    "INT": lambda text: text,
    "BIGINT": lambda text: text,
    "DOUBLE": _double,
    "BOOLEAN": _boolean,
    "TIMESTAMP": _timestamp,
    "DATE": _timestamp,
    "TIME": lambda text: _timestamp(_EPOCH[:11] + text),
}


def _text(values: pl.Series, kind: str) -> pl.Series:
    if kind == "DOUBLE":
        is_plain = (values == 0) | values.abs().is_between(1e-3, 1e7, closed="left")
        return _patched(values.cast(pl.String), only_where(~is_plain, values), _scientific)
    if kind == "TIMESTAMP":
        return values.dt.to_string("%Y-%m-%dT%H:%M:%S%.3f")
    if kind in (*SCALARS, "DECIMAL"):
        return values.cast(pl.String)
    raise QueryError(f"A {kind} cannot be cast to VARCHAR here. Use TO_JSON_STRING.")


def _scientific(number: float) -> str:
    if not math.isfinite(number):
        return str(Decimal(number))
    digits, exponent = f"{Decimal(repr(number)).normalize():E}".split("E")
    return f"{digits if '.' in digits else digits + '.0'}E{int(exponent)}"


def to_json(values: pl.Series) -> pl.Series:
    """Return compact JSON, with a map's keys in order. A null is the text ``null``."""
    kind = kind_of(values.dtype)
    if kind == "VARCHAR":
        text = values.to_frame("").to_struct().struct.json_encode().str.slice(4).str.head(-1)
    elif kind == "STRUCT":
        fields = values.struct.unnest()
        members = [to_json(pl.Series([each.name])).item() + ":" + to_json(each) for each in fields]
        text = only_where(values.is_not_null(), "{" + pl.concat_str(members, separator=",") + "}")
    elif kind == "MAP":
        keys, items = flattened(values).struct.unnest()
        pairs = regrouped(entries(keys, to_json(keys) + ":" + to_json(items)), sizes(values))
        key, member = (pl.element().struct.field(name) for name in (KEY, VALUE))
        text = "{" + pairs.list.eval(member.sort_by(key)).list.join(",") + "}"
    elif kind == "ARRAY":
        text = "[" + regrouped(to_json(flattened(values)), sizes(values)).list.join(",") + "]"
    elif values.dtype.is_temporal():
        text = to_json(cast(values, pl.String()))
    else:
        text = cast(values, pl.String())
    return text.fill_null("null")
