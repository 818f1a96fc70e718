"""Reads a table with one type for each column, whichever way its database spells the values."""

from collections.abc import Iterator, Sequence

import polars as pl

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.access import dtype_of
from airflow_redcap_etl.databases.schema import DataType, Field, TableSchema
from airflow_redcap_etl.databases.snapshots import HeldTable
from airflow_redcap_etl.table_files import parsed

MAX_DIGITS = 38
_TIMES: dict[str, pl.DataType] = {
    "date": pl.Date(),
    "time": pl.Time(),
    "datetime": pl.Datetime("us"),
    "instant": pl.Datetime("us", "UTC"),
}
# A kind that a load declares, and the kind that some database stores it as.
_STAND_INS = {("boolean", "integer"), ("datetime", "instant"), ("time", "text")}
_ISO_DAY = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}"
_BEYOND_MICROSECONDS = r"\.[0-9]{6,}[1-9]"


class TypedReader:
    """Reads a held table. Doubtful columns are read once beforehand, to find a type that fits."""

    def __init__(self, table: HeldTable, declared: TableSchema) -> None:
        self._table = table
        self._zoned: set[str] = set()  # wall-clock times that the database shows with an offset
        self.dtypes: dict[str, pl.DataType] = {}
        kinds = {field.name: field.type.kind for field in declared.fields}
        doubtful, unsure_kinds = [], {"any", "decimal", *_TIMES}
        if table.is_loosely_typed:
            unsure_kinds |= {"boolean", "integer", "float"}
        for field in table.schema.fields:
            kind = kinds.get(field.name)
            type_ = DataType(kind) if kind and (kind, field.type.kind) in _STAND_INS else field.type
            self.dtypes[field.name] = _dtype(type_)
            if (kind, field.type.kind) == ("datetime", "instant"):
                self._zoned.add(field.name)
            elif kind != type_.kind and type_.kind in unsure_kinds:
                doubtful.append(field)
        if doubtful:
            self._infer_types(doubtful)

    def read(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        for frame in self._table.read(names):
            yield pl.DataFrame([self._converted(frame[name]) for name in names])

    def _converted(self, values: pl.Series) -> pl.Series:
        if values.dtype == (dtype := self.dtypes[values.name]):
            return values
        if values.name in self._zoned:
            values = values.str.replace(r" ?[-+][0-9]{2}(:[0-9]{2}){0,2}$", "")
        if (converted := _exactly(values, dtype)) is None:
            raise EtlError(
                f"Column '{values.name}' of '{self._table.schema.name}' holds a value that is not"
                f" of its type, {dtype.base_type()}.",
                "Correct the value, or leave the table out.",
            )
        return converted

    def _infer_types(self, fields: Sequence[Field]) -> None:
        """Give each column the first type that holds all its values. Text always does."""
        numbers: list[pl.DataType] = [pl.Int64(), pl.Float64()]
        candidates = {
            field.name: numbers if field.type.kind == "any" else [self.dtypes[field.name]]
            for field in fields
        }
        places = {field.name: 0 for field in fields if field.type.kind == "decimal"}
        wholes = dict(places)
        for frame in self._table.read(list(candidates)):
            for values in (values for values in frame if values.count()):
                name = values.name
                if values.dtype == pl.Binary:
                    self.dtypes[name], candidates[name] = pl.Binary(), []
                elif name in places:
                    digits = values.cast(pl.String).str.extract_groups(r"^-?(\d+)\.?(\d*)$").struct
                    before, after = (digits.field(part).str.len_bytes() for part in "12")
                    if before.null_count() > values.null_count():  # NaN, or an exponent
                        candidates[name] = []
                    wholes[name] = max(wholes[name], before.fill_null(0).sort()[-1])
                    places[name] = max(places[name], after.fill_null(0).sort()[-1])
                else:
                    candidates[name] = [each for each in candidates[name] if _holds(each, values)]
        for field in fields:
            name, suitable = field.name, candidates[field.name]
            if suitable and name in places:
                scale = max(places[name], field.type.scale or 0)
                size = max(wholes[name] + scale, field.type.size or MAX_DIGITS)
                suitable = [pl.Decimal(size, scale)] if size <= MAX_DIGITS else []
            if self.dtypes[name] != pl.Binary:
                self.dtypes[name] = suitable[0] if suitable else pl.String()


def _dtype(type_: DataType) -> pl.DataType:
    dtype = _TIMES.get(type_.kind) or dtype_of(type_)
    return pl.Decimal(20, 0) if dtype == pl.UInt64 else dtype  # few formats have unsigned numbers


def _holds(dtype: pl.DataType, values: pl.Series) -> bool:
    """Say whether values are plainly of a type. The text 007 is no number, and 1-2-3 is no date."""
    if values.dtype == pl.String:
        is_dated = dtype.base_type() in (pl.Date, pl.Datetime)
        if dtype.is_numeric() or (is_dated and not values.str.contains(_ISO_DAY).all()):
            return False
    return _exactly(values, dtype) is not None


def _exactly(values: pl.Series, dtype: pl.DataType) -> pl.Series | None:
    """Return the values as this type, or None if that would lose any."""
    name, values = values.name, values.alias("values")  # Polars takes some names for patterns
    converted = _cast_exactly(values, dtype)
    return None if converted is None else converted.alias(name)


def _cast_exactly(values: pl.Series, dtype: pl.DataType) -> pl.Series | None:
    if values.dtype == pl.Null or values.dtype == dtype:
        return values.cast(dtype)
    if dtype == pl.Binary:
        return values.cast(pl.String).cast(dtype)
    if values.dtype == pl.Binary:
        return None
    if values.dtype != pl.String and dtype.is_numeric():
        converted = values.cast(dtype, strict=False)
        return converted if converted.cast(values.dtype, strict=False).equals(values) else None
    texts = values.cast(pl.String)
    converted = parsed(texts, dtype)
    may_be_finer = dtype.is_temporal() and dtype != pl.Date
    if may_be_finer and texts.str.contains(_BEYOND_MICROSECONDS).any():
        return None
    return converted if converted.null_count() == texts.null_count() else None
