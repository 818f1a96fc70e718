"""Converts exported text to what a column holds, and says why where it cannot."""

from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from airflow_redcap_etl.core.status import MISSING_DATA_CODE
from airflow_redcap_etl.databases.capabilities import Storage
from airflow_redcap_etl.databases.scanning import REAL_DAY
from airflow_redcap_etl.databases.schema import StandardType
from airflow_redcap_etl.formats.redcap.schema.model import TEXT_TYPES, ColumnPlan, Source
from airflow_redcap_etl.formats.redcap.transform.export import BLANKS, BRACKETED

_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9])?"
_TIME = f"[ T]{_CLOCK}"
_MIDNIGHT = r"^.{11}00:00(:00)?$"
_CELL = pl.col("cell")


class Conversion(NamedTuple):
    """All that decides a value. Columns that agree in it are converted together."""

    type: StandardType
    size: int | None = None
    is_checkbox: bool = False
    is_timestamp: bool = False
    decimal_comma: bool = False
    labels: tuple[tuple[str, str], ...] | None = None
    missing_codes: tuple[str, ...] = ()
    lacks_hours: bool = False
    blank_is_null: bool = False  # of text


def conversion_of(plan: ColumnPlan, source: Source, is_tidy: bool = False) -> Conversion:
    if plan.is_label:
        return Conversion("text", labels=tuple((source.labels or {}).items()))
    column, is_timestamp = plan.column, source.evidence == "unbracketed"
    return Conversion(
        column.type,
        column.size,
        plan.is_checkbox,
        is_timestamp,
        source.decimal_comma,
        missing_codes=source.missing_codes,
        lacks_hours=source.lacks_hours,
        blank_is_null=is_tidy,
    )


@dataclass(frozen=True)
class Converted:
    values: pl.Series
    invalid_values: dict[str, pl.Series]  # by reason, the positions of what was not stored whole


def convert(cells: pl.Series, how: Conversion, storage: Storage) -> Converted:
    if (
        how.missing_codes
        and (coded := cells.str.strip_chars(BLANKS).is_in(how.missing_codes)).any()
    ):
        rest = convert(cells.set(coded, ""), how._replace(missing_codes=()), storage)
        invalid_values = rest.invalid_values | {MISSING_DATA_CODE: coded.arg_true()}
        return Converted(rest.values.set(coded, None), invalid_values)
    if how.labels is not None:
        return Converted(_label(cells, how.labels), {})
    if how.type in TEXT_TYPES:
        return _text(cells, how, storage)
    if how.type in ("date", "datetime", "timestamp"):
        return _date(cells, how)
    if how.type == "time":
        return _time(cells, how)
    if how.type == "boolean":
        return _boolean(cells)
    return _number(cells, how, storage)


def _label(cells: pl.Series, labels: tuple[tuple[str, str], ...]) -> pl.Series:
    if not labels:
        return cells.clear().extend_constant("", len(cells))
    if len(labels) == 1:  # a checkbox, for which a comparison beats a lookup
        ((code, label),) = labels
        return pl.Series(["", label]).gather((cells == code).cast(pl.UInt32))
    return cells.replace_strict(dict(labels), default="", return_dtype=pl.String)


def _text(cells: pl.Series, how: Conversion, storage: Storage) -> Converted:
    tests = {}
    if how.size and storage.enforces_sizes:
        pairs = _CELL.str.count_matches(r"[\x{10000}-\x{10FFFF}]") if storage.counts_utf16 else 0
        tests["longer than the column"] = _CELL.str.len_chars() + pairs > how.size
    if storage.max_text_bytes:
        tests["longer than the database allows"] = _CELL.str.len_bytes() > storage.max_text_bytes
    if not storage.holds_nul:
        tests["holds a NUL character"] = _CELL.str.contains("\0", literal=True)
    invalid_values = {}
    for reason, test in tests.items():
        failed = cells.to_frame("cell").select(test).to_series()
        if failed.any():
            invalid_values[reason] = failed.arg_true()
            cells = cells.set(failed, None)
    if how.blank_is_null:
        cells = cells.set((cells == "").fill_null(False), None)
    return Converted(cells, invalid_values)


def _boolean(cells: pl.Series) -> Converted:
    is_true, is_false = cells == "1", cells == "0"
    if not (is_true | is_false | (cells == "")).all():  # rare, as for numbers
        cells = cells.str.strip_chars(BLANKS)
        is_true, is_false = cells == "1", cells == "0"
    is_neither = ~(is_true | is_false)
    failed = is_neither & (cells != "")
    return Converted(is_true.set(is_neither, None), {"neither 0 nor 1": failed.arg_true()})


def _time(cells: pl.Series, how: Conversion) -> Converted:
    """Spell each time with its hours and seconds, as SQLite and files keep what they are given."""
    whole = trimmed = cells.str.strip_chars(BLANKS)
    if whole.str.contains("^[0-9]:").any():  # a search costs much less than a replacement
        whole = whole.str.replace("^([0-9]:)", "0$1")
    longer = "00:" + whole if how.lacks_hours else whole + ":00"
    whole = longer.zip_with(whole.str.len_bytes() == len("00:00"), whole)
    invalid = ~whole.str.contains(f"^{_CLOCK}$")
    failed = invalid & (trimmed != "")
    return Converted(whole.set(invalid, None), {"not a time": failed.arg_true()})


def _number(cells: pl.Series, how: Conversion, storage: Storage) -> Converted:
    text = cells.str.replace(",", ".", literal=True) if how.decimal_comma else cells
    bits = {"int": 32, "bigint": 64}.get(how.type)
    is_int = bits is not None
    values = text.cast({32: pl.Int32, 64: pl.Int64, None: pl.Float64}[bits], strict=False)
    if values.null_count() > (text == "").sum():  # rare, so the plain case does not pay for it
        text = text.str.strip_chars(BLANKS)
        if is_int:
            text = text.str.replace(r"^([-+]?[0-9]+)\.0*$", "$1")
        values = text.cast(values.dtype, strict=False)
    if not is_int and not values.is_finite().all():
        values = values.set(~values.is_finite().fill_null(True), None)
    failed = values.is_null() & (text != "")
    if storage.is_text:
        values = text.set(values.is_null(), None)
    elif not is_int:
        values = values.set((values == 0).fill_null(False), 0.0)  # "-0" is shown as such otherwise
    elif how.is_checkbox and values.has_nulls():
        values = values.fill_null(0).set(failed, None)
    reason = f"not a {bits}-bit integer" if is_int else "not a number"
    return Converted(values, {reason: failed.arg_true()})


def _date(cells: pl.Series, how: Conversion) -> Converted:
    trimmed = cells.str.strip_chars(BLANKS)
    valid = trimmed.str.contains(f"^{REAL_DAY}({_TIME})?$")
    failed = ~valid & (trimmed != "")
    if how.is_timestamp:
        failed &= ~trimmed.str.contains(BRACKETED)
    values = trimmed.set(~valid, None)
    invalid_values = {
        "not a date" if how.type == "date" else "not a date and time": failed.arg_true()
    }
    if how.type == "date" and (has_time := values.str.len_bytes() > 10).any():
        cut = has_time & ~values.str.contains(_MIDNIGHT)
        invalid_values["stored without its time of day"] = cut.arg_true()
        values = values.str.head(10)
    if how.type == "timestamp":  # in one spelling, for SQLite and files
        padding = pl.lit("0000-00-00 00:00:00").str.slice(_CELL.str.len_bytes())
        whole = _CELL.str.replace("T", " ", literal=True) + padding
        values = values.to_frame("cell").select(whole).to_series()
    return Converted(values, invalid_values)
