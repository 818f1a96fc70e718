"""Turns any key into one text, and names the columns that rows carry beside their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import polars as pl

from airflow_redcap_etl.databases.access import dtype_of
from airflow_redcap_etl.databases.schema import Field, TableSchema

ID = "_etl_id"  # the source row's key
OCCURRENCE = "_etl_occurrence"  # from 1, as a join can repeat a row; 0 if fetched as a parent
TARGET = "_etl_target"  # the key of its row in the destination
OUTCOME = "_etl_outcome"
JOINED = "_etl_joined"  # the keys of the joined rows that repeat it, if a join can
IS_PARTIAL = "_etl_is_partial"  # true if some of its repeats are not among the rows
DIGEST = "_etl_digest"  # of its values in the source, if it is to be deleted there
# Set in a row that is rejected.
REASON, FIELD, VALUE = "_etl_reason", "_etl_field", "_etl_value"
NO_TEXT = pl.lit(None, pl.String)
NO_REJECT = [NO_TEXT.alias(name) for name in (REASON, FIELD, VALUE)]
SKIPPED = "skipped"  # stands as the reason of a row that a destination's condition leaves out
NO_PARENT = "parent "  # begins the reason of a row that lacks one
HIDDEN = "_etl_"  # begins the name of a mapped value that is no column of the destination
IDENTIFIED = "_etl_identified"  # the destination key that a mapping has given the row


def digest(*parts: object) -> int:
    """Return a number that stands for these parts, and fits a signed 64-bit column."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def as_text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Binary:
        return values.bin.encode("hex")
    if values.dtype.is_float():
        return values.cast(pl.String).str.strip_suffix(".0")
    return (values.cast(pl.UInt8) if values.dtype == pl.Boolean else values).cast(pl.String)


def row_texts(rows: pl.DataFrame) -> pl.Series:
    """Return one text for each row, which is the same only for rows with the same values."""
    texts = pl.DataFrame([as_text(values).alias(str(n)) for n, values in enumerate(rows)])
    return texts.select(pl.struct(pl.all()).struct.json_encode()).to_series()


def row_digests(rows: pl.DataFrame) -> pl.Series:
    return pl.Series(DIGEST, map(digest, row_texts(rows)), pl.Int64)


def equals_text(values: pl.Series, text: str | None) -> pl.Series:
    """Compare as epts-etl does, whose driver gives true and false for MySQL's 1 and 0."""
    if text is None:
        return values.is_null()
    if values.dtype == pl.Boolean or values.dtype.is_integer():
        text = {"true": "1", "false": "0"}.get(text, text)
    return as_text(values).eq_missing(text)


def rejected(rows: pl.DataFrame, where: pl.Series, **why: pl.Expr) -> pl.DataFrame:
    """Reject rows with a ``reason``, ``field`` and ``value``. A row keeps its first reason."""
    is_first = pl.lit(where) & pl.col(REASON).is_null()
    columns = {"reason": REASON, "field": FIELD, "value": VALUE}
    return rows.with_columns(
        pl.when(is_first).then(text).otherwise(columns[name]).alias(columns[name])
        for name, text in why.items()
    )


def skipped(rows: pl.DataFrame, where: pl.Series) -> pl.DataFrame:
    """Mark rows as not meant for a destination, whatever else is wrong with them."""
    return rows.with_columns(pl.when(where).then(pl.lit(SKIPPED)).otherwise(REASON).alias(REASON))


@dataclass(frozen=True)
class Key:
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, table: TableSchema, names: Sequence[str]) -> "Key":
        return cls(tuple(field for name in names if (field := table.field(name))))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields)

    @property
    def is_number(self) -> bool:
        return len(self.fields) == 1 and self.fields[0].type.kind == "integer"

    def text(self, columns: pl.DataFrame) -> pl.Series:
        """Return the keys as text, or NULL where a part is. Several columns become JSON."""
        parts = [as_text(c).alias(name) for c, name in zip(columns, self.names, strict=True)]
        if len(parts) < 2:
            return parts[0]
        is_whole = pl.all_horizontal(pl.all().is_not_null())
        joined = pl.when(is_whole).then(pl.struct(pl.all()).struct.json_encode())
        return pl.DataFrame(parts).select(joined).to_series()

    def values(self, texts: pl.Series) -> pl.DataFrame:
        """Turn the result of ``text`` back into columns."""
        parts = texts.to_frame(self.names[0])
        if len(self.fields) > 1:
            dtype = pl.Struct(dict.fromkeys(self.names, pl.String))
            parts = texts.str.json_decode(dtype).struct.unnest()
        return pl.DataFrame([_typed(parts[field.name], field) for field in self.fields])


def _typed(texts: pl.Series, field: Field) -> pl.Series:
    dtype = dtype_of(field.type)
    if dtype == pl.Binary:
        return texts.str.decode("hex", strict=False)
    return texts.cast(dtype, strict=False) if dtype.is_integer() else texts
