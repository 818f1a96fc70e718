"""A Stata or SPSS file for each table, with variable and value labels.

Their library takes a table whole, so memory grows with the largest table.
"""

import re
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from datetime import date, datetime
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
import pyreadstat

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.engine.dataset import Column, Table
from airflow_redcap_etl.exports.manifest import TableEntry
from airflow_redcap_etl.exports.names import Naming
from airflow_redcap_etl.exports.selection import as_codes, choices_of
from airflow_redcap_etl.exports.writers.base import Writer, fits_double, without_bytes

LARGEST_LONG = 2_147_483_620  # Stata's larger ones mean missing values
LARGEST_DOUBLE = 8.98e307  # likewise
_NOT_IN_NAMES = r"[^A-Za-z0-9_]"
_MICROSECONDS = {"second": 1e6, "millisecond": 1e3, "day": 864e8}


class _StatisticsWriter(Writer):
    title_of_format: ClassVar[str]
    label_bytes: ClassVar[int]
    value_label_bytes: ClassVar[int]
    text_bytes: ClassVar[int]
    epoch: ClassVar[datetime]
    first_day: ClassVar[date]
    # For each type of time, what its number counts and the format that shows it.
    times: ClassVar[dict[Any, tuple[str, str]]]

    @abstractmethod
    def _save(self, rows: pl.DataFrame, path: Path, **metadata: Any) -> None: ...

    def write(self, table: Table, frames: Iterable[pl.DataFrame], entry: TableEntry) -> None:
        rows = without_bytes(pl.concat([table.schema.to_frame(), *frames]), entry)
        columns, labels, value_labels, formats = [], {}, {}, {}
        for column, values in zip(table.columns, rows, strict=True):
            name = column.name
            if column.meaning.choices:
                values, value_labels[name] = self._coded(values, column, entry)
            elif values.dtype.is_temporal() and self._has_day_for(values):
                unit, formats[name] = self.times[values.dtype.base_type()]
                values = self._counted(values, entry) / _MICROSECONDS[unit]
            else:
                values = self._plain(values, entry)
            if column.meaning.label:
                labels[name] = _within(column.meaning.label, self.label_bytes, name, entry)
            columns.append(values.alias(name))
        try:
            self._save(
                pl.DataFrame(columns),
                self.folder / self.file_of(table),
                column_labels=labels,
                variable_value_labels=value_labels,
                variable_format=formats,
            )
        except pyreadstat.ReadstatError as error:  # whose texts are fixed
            cause = f"'{table.name}' cannot be written for {self.title_of_format}: {error}."
            raise EtlError(cause, "Check that the disk has room, or use another format.") from None

    def _coded(
        self, values: pl.Series, column: Column, entry: TableEntry
    ) -> tuple[pl.Series, dict[int, str]]:
        """Return a choice as numbers, since only they take labels. A whole number keeps itself."""
        codes, choices = as_codes(values), choices_of(column)
        strays = sorted(set(codes.drop_nulls().unique()) - {*choices, ""})
        wholes = (code for code in (*choices, *strays) if re.fullmatch("0|-?[1-9][0-9]{0,8}", code))
        numbers = {code: int(code) for code in wholes}
        unused = count(max([0, *numbers.values()]) + 1)
        if given := {code: next(unused) for code in (*choices, *strays) if code not in numbers}:
            entry.codes[column.name] = given
        numbers |= given
        labels = {
            numbers[code]: _within(text, self.value_label_bytes, column.name, entry)
            for code, text in ({code: code for code in given} | choices).items()
        }
        return codes.replace_strict(numbers, default=None, return_dtype=pl.Int32), labels

    def _has_day_for(self, times: pl.Series) -> bool:
        return times.dtype == pl.Time or not (times.dt.date() < self.first_day).any()

    def _counted(self, times: pl.Series, entry: TableEntry) -> pl.Series:
        """Return the microseconds since the epoch, or for a time of day since midnight."""
        if times.dtype == pl.Time:
            return times.cast(pl.Int64) // 1000
        if getattr(times.dtype, "time_zone", None):
            entry.note(times.name, "Times are in UTC.")
            times = times.dt.replace_time_zone(None)
        return (times.cast(pl.Datetime("us")) - self.epoch).dt.total_microseconds()

    def _plain(self, values: pl.Series, entry: TableEntry) -> pl.Series:
        dtype = values.dtype
        if dtype == pl.Boolean:
            return values.cast(pl.Int32)
        if dtype.is_integer() and values.is_between(-LARGEST_LONG, LARGEST_LONG).all():
            return values.cast(pl.Int32)
        if dtype.is_float() and (values.abs() <= LARGEST_DOUBLE).all():
            return values
        if dtype.is_numeric() and not dtype.is_float() and fits_double(values).all():
            return values.cast(pl.String).cast(pl.Float64)
        if dtype != pl.String:
            entry.note(
                values.name, f"It is text, as {self.title_of_format} cannot hold all its values."
            )
        texts = values.cast(pl.String).fill_null("")  # neither format has a missing text
        if (texts.str.len_bytes() > self.text_bytes).any() or texts.str.contains("\0").any():
            raise EtlError(
                f"Column '{values.name}' of '{entry.name}' has text that {self.title_of_format}"
                f" cannot hold: over {self.text_bytes:,} bytes, or with a NUL character.",
                "Use another format, or leave the table out.",
            )
        return texts


def _within(label: str, most: int, column: str, entry: TableEntry) -> str:
    if len(label.encode()) <= most:
        return label
    entry.note(column, "A label is too long for the format. The codebook has it whole.")
    return label.encode()[: most - 3].decode(errors="ignore") + "..."


class StataWriter(_StatisticsWriter):
    suffix = ".dta"
    title_of_format = "Stata"
    column_naming = Naming(
        _NOT_IN_NAMES,
        r"[^A-Za-z]|str[0-9]+$|$",
        ("byte", "double", "float", "if", "in", "int", "long", "strl", "using", "with"),
        longest=32,
    )
    label_bytes, value_label_bytes, text_bytes = 80, 32_000, 2_000_000_000
    epoch, first_day = datetime(1960, 1, 1), date(100, 1, 1)
    times = {  # noqa: RUF012
        pl.Date: ("day", "%td"),
        pl.Datetime: ("millisecond", "%tc"),
        pl.Time: ("millisecond", "%tcHH:MM:SS"),
    }

    @classmethod
    def column_names(cls, table: Table) -> dict[str, str]:
        """Leave room for the number that the library adds to name a column's value labels."""
        naming, coded = cls.column_naming, [c.name for c in table.columns if c.meaning.choices]
        names = replace(naming, longest=naming.longest - len(str(len(coded)))).fit(coded)
        taken = {*naming.reserved, *map(str.lower, names.values())}
        names |= replace(naming, reserved=taken).fit(n for n in table.names if n not in names)
        return {name: names[name] for name in table.names}

    def _save(self, rows: pl.DataFrame, path: Path, **metadata: Any) -> None:
        pyreadstat.write_dta(rows, path, version=14, **metadata)  # the first with Unicode


class SpssWriter(_StatisticsWriter):
    suffix = ".sav"
    title_of_format = "SPSS"
    column_naming = Naming(
        _NOT_IN_NAMES,
        r"[^A-Za-z]|$",
        ("all", "and", "by", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "to", "with"),
        longest=64,
    )
    label_bytes, value_label_bytes, text_bytes = 255, 120, 32_767
    epoch, first_day = datetime(1582, 10, 14), date(1582, 10, 15)
    times = {  # noqa: RUF012
        pl.Date: ("second", "SDATE10"),
        pl.Datetime: ("second", "DATETIME20"),
        pl.Time: ("second", "TIME8"),
    }

    def _save(self, rows: pl.DataFrame, path: Path, **metadata: Any) -> None:
        measures = dict.fromkeys(metadata["variable_value_labels"], "nominal")
        pyreadstat.write_sav(rows, path, row_compress=True, variable_measure=measures, **metadata)
