"""ksql's types as Polars', and the operations on lists that the evaluator shares."""

from collections.abc import Sequence
from typing import cast

import polars as pl

from airflow_redcap_etl.formats.radar.ksql.syntax import MAX_DIGITS, Type

# A MAP is a list of entries, whose fields have names that no script would use.
KEY, VALUE = "map key", "map value"
TIMESTAMP = pl.Datetime("ms")
SCALARS: dict[str, pl.DataType] = {
    "BOOLEAN": pl.Boolean(),
    "INT": pl.Int32(),
    "BIGINT": pl.Int64(),
    "DOUBLE": pl.Float64(),
    "VARCHAR": pl.String(),
    "BYTES": pl.Binary(),
    "TIMESTAMP": TIMESTAMP,
    "DATE": pl.Date(),
    "TIME": pl.Time(),
    "NULL": pl.Null(),
}
_NAMES = {dtype: name for name, dtype in SCALARS.items()}
NUMBERS = ("INT", "BIGINT", "DECIMAL", "DOUBLE")  # a mixture takes the last one's type
_INTEGER_DIGITS = {"INT": 10, "BIGINT": 19}


class QueryError(Exception):
    """A query misuses a name, a type or a function. The evaluator adds its file and line."""


def dtype_of(type: Type) -> pl.DataType:
    if type.item:
        item = dtype_of(type.item)
        return pl.List(pl.Struct({KEY: pl.String, VALUE: item}) if type.name == "MAP" else item)
    if type.fields:
        return pl.Struct({name: dtype_of(each) for name, each in type.fields})
    return pl.Decimal(*type.digits) if type.digits else SCALARS[type.name]


def kind_of(dtype: pl.DataType) -> str:
    """Return ksql's name for the type, without what it is made of."""
    if isinstance(dtype, pl.List):
        is_map = isinstance(dtype.inner, pl.Struct) and dtype.inner.fields[0].name == KEY
        return "MAP" if is_map else "ARRAY"
    if isinstance(dtype, pl.Struct):
        return "STRUCT"
    return "DECIMAL" if dtype.is_decimal() else _NAMES[dtype]


def digits_of(dtype: pl.DataType) -> tuple[int, int]:
    """Return the precision and scale of a DECIMAL, or of the one that holds an integer type."""
    if isinstance(dtype, pl.Decimal):
        return dtype.precision or MAX_DIGITS, dtype.scale
    return _INTEGER_DIGITS[kind_of(dtype)], 0


def item_type(dtype: pl.DataType) -> pl.DataType:
    return cast(pl.DataType, cast(pl.List, dtype).inner)


def computed(value: pl.Series | pl.Expr) -> pl.Series:
    """Evaluate an expression over series, and return a series."""
    return value if isinstance(value, pl.Series) else pl.select(value).to_series()


def unified(columns: Sequence[pl.Series]) -> list[pl.Series]:
    """Return the columns in the one type that holds them all."""
    dtype = common_type([column.dtype for column in columns])
    return [widened(column, dtype) for column in columns]


def common_type(dtypes: Sequence[pl.DataType]) -> pl.DataType:
    dtypes = [dtype for dtype in dtypes if dtype != pl.Null] or [pl.Null()]
    kinds = list(dict.fromkeys(map(kind_of, dtypes)))
    if all(dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0]
    if set(kinds) <= set(NUMBERS):
        if (widest := max(kinds, key=NUMBERS.index)) != "DECIMAL":
            return SCALARS[widest]
        digits = list(map(digits_of, dtypes))
        scale = max(scale for _, scale in digits)
        return pl.Decimal(min(max(p - s for p, s in digits) + scale, MAX_DIGITS), scale)
    if kinds in (["ARRAY"], ["MAP"]):
        return pl.List(common_type(list(map(item_type, dtypes))))
    structs = [dtype.to_schema() for dtype in dtypes if isinstance(dtype, pl.Struct)]
    if kinds == ["STRUCT"] and all(list(each) == list(structs[0]) for each in structs):
        fields = {name: [cast(pl.DataType, each[name]) for each in structs] for name in structs[0]}
        return pl.Struct({name: common_type(each) for name, each in fields.items()})
    what = " and ".join(kinds) if kinds[1:] else f"{kinds[0]}s of different contents"
    raise QueryError(f"This mixes {what}. CAST them to one type.")


def widened(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast to a wider type. A DECIMAL goes to DOUBLE by its text, so it is rounded only once."""
    is_rounded = values.dtype.is_decimal() and dtype.is_float()
    return (values.cast(pl.String) if is_rounded else values).cast(dtype)


def sizes(lists: pl.Series) -> pl.Series:
    """Return each list's length, which is null where the list is."""
    return lists.list.len().cast(pl.Int64)


def flattened(lists: pl.Series) -> pl.Series:
    return lists.explode(empty_as_null=False, keep_nulls=False)


def parent_indices(lengths: pl.Series) -> pl.Series:
    """Return, for each item of lists of these lengths, the number of its list."""
    numbers = pl.int_range(len(lengths), dtype=pl.get_index_type(), eager=True)
    return flattened(numbers.repeat_by(lengths.fill_null(0)))


def regrouped(items: pl.Series, lengths: pl.Series) -> pl.Series:
    """Put items back into their lists, undoing ``flattened``."""
    if items.is_empty():
        lists = pl.Series([[]], dtype=pl.List(items.dtype)).new_from_index(0, len(lengths))
    else:
        counts = pl.lit(lengths.fill_null(0))
        whole = pl.lit(items.implode()).first()
        lists = computed(whole.list.slice(counts.cum_sum() - counts, counts))
    return only_where(lengths.is_not_null(), lists) if lengths.has_nulls() else lists


def only_where(condition: pl.Series, values: pl.Series | pl.Expr) -> pl.Series:
    return computed(pl.when(condition).then(values))


def entries(keys: pl.Series, values: pl.Series) -> pl.Series:
    return pl.DataFrame({KEY: keys, VALUE: values}).to_struct()
