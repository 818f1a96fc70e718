"""ksql's types as Polars', and the operations on lists that the engine shares."""

from collections.abc import Sequence
from typing import cast

import polars as pl

from airflow_redcap_etl.formats.radar.ksql.syntax import Type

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
NUMBERS = ("INT", "BIGINT", "DOUBLE")  # each holds those before it


class MisuseError(Exception):
    """A query's own fault, found before any message is read. The evaluator adds its line."""


def dtype_of(type: Type) -> pl.DataType:
    if type.item:
        item = dtype_of(type.item)
        return pl.List(pl.Struct({KEY: pl.String, VALUE: item}) if type.name == "MAP" else item)
    if type.fields:
        return pl.Struct({name: dtype_of(each) for name, each in type.fields})
    return SCALARS[type.name]


def kind_of(dtype: pl.DataType) -> str:
    """ksql's name for the type, without what it is made of."""
    if isinstance(dtype, pl.List):
        is_map = isinstance(dtype.inner, pl.Struct) and dtype.inner.fields[0].name == KEY
        return "MAP" if is_map else "ARRAY"
    if isinstance(dtype, pl.Struct):
        return "STRUCT"
    return _NAMES[dtype]


def item_type(dtype: pl.DataType) -> pl.DataType:
    return cast(pl.DataType, cast(pl.List, dtype).inner)


def computed(value: pl.Series | pl.Expr) -> pl.Series:
    """An expression over series, as a series."""
    return value if isinstance(value, pl.Series) else pl.select(value).to_series()


def unified(columns: Sequence[pl.Series]) -> list[pl.Series]:
    """The columns in the one type that holds them all."""
    dtypes = [column.dtype for column in columns if column.dtype != pl.Null] or [pl.Null()]
    kinds = list(dict.fromkeys(map(kind_of, dtypes)))
    if set(kinds) <= set(NUMBERS):
        dtypes = [SCALARS[max(kinds, key=NUMBERS.index)]]
    elif any(dtype != dtypes[0] for dtype in dtypes):
        what = " and ".join(kinds) if kinds[1:] else f"{kinds[0]}s of different contents"
        raise MisuseError(f"This mixes {what}. CAST them to one type.")
    return [column.cast(dtypes[0]) for column in columns]


def sizes(lists: pl.Series) -> pl.Series:
    """Null where the list is."""
    return lists.list.len().cast(pl.Int64)


def flattened(lists: pl.Series) -> pl.Series:
    return lists.explode(empty_as_null=False, keep_nulls=False)


def owners(lengths: pl.Series) -> pl.Series:
    """For each item of lists of these lengths, the number of its list."""
    numbers = pl.int_range(len(lengths), dtype=pl.get_index_type(), eager=True)
    return flattened(numbers.repeat_by(lengths.fill_null(0)))


def regrouped(items: pl.Series, lengths: pl.Series) -> pl.Series:
    """The reverse of ``flattened``."""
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
