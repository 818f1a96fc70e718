"""Functions on arrays, maps and structs."""

import polars as pl

from airflow_redcap_etl.formats.radar.evaluator.casts import cast
from airflow_redcap_etl.formats.radar.evaluator.signatures import Function
from airflow_redcap_etl.formats.radar.evaluator.types import (
    KEY,
    VALUE,
    QueryError,
    computed,
    entries,
    flattened,
    kind_of,
    only_where,
    parent_indices,
    regrouped,
    sizes,
    unified,
)


def kept(lists: pl.Series, wanted: pl.Series) -> pl.Series:
    """Return the lists with only some items. ``wanted`` has a flag for each flattened item."""
    lengths, wanted = sizes(lists), wanted.fill_null(False)
    counts = regrouped(wanted, lengths).list.sum().cast(pl.Int64)
    return regrouped(flattened(lists).filter(wanted), counts)


def _array(*items: pl.Series) -> pl.Series:
    columns = (item.alias(str(number)) for number, item in enumerate(unified(items)))
    return pl.DataFrame(columns).select(pl.list(pl.all())).to_series()


def _map(*parts: pl.Series) -> pl.Series:
    if len(parts) < 2 or any(key.dtype != pl.String for key in parts[::2]):
        raise QueryError("A MAP needs entries, and their keys must be VARCHAR.")
    return _array(*map(entries, parts[::2], unified(parts[1::2])))


def _entry_field(maps: pl.Series, field: str) -> pl.Series:
    return regrouped(flattened(maps).struct.field(field), sizes(maps))


def _subscript(values: pl.Series, index: pl.Series) -> pl.Series:
    if kind_of(values.dtype) == "MAP":
        keys, wanted = unified([flattened(values).struct.field(KEY), index])
        matching = kept(values, keys == wanted.gather(parent_indices(sizes(values))))
        return matching.list.last().struct.field(VALUE)
    if not index.dtype.is_integer():
        raise QueryError("An ARRAY's index must be an integer.")
    # From 1, or from -1 at the end.
    offset = only_where(index != 0, index - (index > 0).cast(index.dtype))
    return computed(pl.lit(values).list.get(pl.lit(offset), null_on_oob=True))


def _contains(lists: pl.Series, item: pl.Series) -> pl.Series:
    items, wanted = unified([flattened(lists), item])
    found = items.eq_missing(wanted.gather(parent_indices(sizes(lists))))
    return regrouped(found, sizes(lists)).list.any().fill_null(False)


def _join(lists: pl.Series, delimiter: str = ",") -> pl.Series:
    texts = cast(flattened(lists), pl.String()).fill_null("null")
    return regrouped(texts, sizes(lists)).list.join(delimiter)


def _entries(maps: pl.Series, is_sorted: bool) -> pl.Series:
    pairs = regrouped(flattened(maps).struct.rename_fields(["K", "V"]), sizes(maps))
    by_key = pl.element().sort_by(pl.element().struct.field("K"))
    return pairs.list.eval(by_key) if is_sorted else pairs


CONTAINER_FUNCTIONS = {
    "[]": Function("collection any", _subscript),
    "ARRAY": Function("any any*", _array),
    "MAP": Function("any*", _map),
    "ARRAY_LENGTH": Function("array", lambda lists: sizes(lists).cast(pl.Int32)),
    "ARRAY_CONTAINS": Function("array any", _contains),
    "ARRAY_JOIN": Function("array text!?", _join),
    "ARRAY_MAX": Function("array", lambda lists: lists.list.max()),
    "ARRAY_MIN": Function("array", lambda lists: lists.list.min()),
    "ARRAY_SORT": Function("array", lambda lists: lists.list.sort(nulls_last=True)),
    "ARRAY_DISTINCT": Function("array", lambda lists: lists.list.unique(maintain_order=True)),
    "MAP_KEYS": Function("map", lambda maps: _entry_field(maps, KEY)),
    "MAP_VALUES": Function("map", lambda maps: _entry_field(maps, VALUE)),
    "ENTRIES": Function("map boolean!", _entries),
}
