"""Writes frames as CSV and Parquet files, for the folder destinations and for exports alike."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import polars as pl

from airflow_redcap_etl.files import writing

ROW_GROUP_CELLS = 2_000_000  # a writer holds several row groups in memory at once
# What a spreadsheet would run. After a sign it takes a name, call, link or sum to count,
# which spares negative numbers, phone numbers and "- a note".
_FORMULA = (
    r"(?s)^\s*(?:[=@].|[+-](?:[A-Za-z_$=@]"
    r"|.*(?:[A-Za-z][\w.]*\(|\|.*!|\d\s*[+*^&]\s*[\d(])|\s*\$?[A-Z]{1,3}\$?\d+\s*$))"
)
_DAY, _MINUTE, _SECOND = "%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S"
_FORM_OF_LENGTH = {10: _DAY, 16: _MINUTE, 19: _SECOND}
_TRUTHS = {"1": True, "0": False, "true": True, "false": False}


@contextmanager
def writing_frames(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for Polars to append to. It gives an error's number only within its text."""
    try:
        with writing(path, "ab") as file:
            yield file
    except (OSError, pl.exceptions.ComputeError) as error:
        if not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from None


def parsed(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Convert text as files and databases spell it. What is not of the type becomes null."""
    if dtype == pl.Boolean:
        return texts.replace_strict(_TRUTHS, default=None, return_dtype=pl.Boolean)
    if not dtype.is_temporal():
        return texts.cast(dtype, strict=False)
    first, *others = _forms(texts, dtype)
    parse = partial(texts.str.strptime, dtype, strict=False, cache=False)  # type: ignore[arg-type]
    values = parse(first)
    for form in others:
        if values.null_count() > texts.null_count():
            values = values.fill_null(parse(form))
    return values


def _forms(texts: pl.Series, dtype: pl.DataType) -> list[str]:
    """Return the ways to spell a time, the likeliest first, as failing is slower than parsing."""
    if not isinstance(dtype, pl.Datetime):
        return [_DAY] if dtype == pl.Date else ["%H:%M:%S%.f", "%H:%M"]
    forms = [f"{_SECOND}%.f%#z"]
    if not dtype.time_zone:
        likeliest = _FORM_OF_LENGTH.get(len(texts.drop_nulls().first() or ""), _MINUTE)  # type: ignore[arg-type]
        forms = [likeliest, f"{_SECOND}%.f", _MINUTE, _DAY]
    return list(dict.fromkeys([*forms, *(form.replace(" ", "T") for form in forms)]))


def guard_formulas(texts: pl.Series) -> tuple[pl.Series, int]:
    """Put an apostrophe before each text that a spreadsheet would run, and count them."""
    if not (risky := texts.str.contains(_FORMULA)).any():
        return texts, 0
    safe = ("'" + texts).zip_with(risky.fill_null(False), texts)
    return safe.alias(texts.name), int(risky.sum())


def quoted(text: pl.Expr) -> pl.Expr:
    return '"' + text.str.replace_all('"', '""', literal=True) + '"'


def csv_header(names: Sequence[str]) -> bytes:
    return (",".join('"' + name.replace('"', '""') + '"' for name in names) + "\n").encode()


def csv_cells(frame: pl.DataFrame, texts: Sequence[str], exact: bool) -> tuple[pl.DataFrame, int]:
    """Put the text columns in quotes, as REDCap-ETL does, and count the guarded formulas."""
    if not texts or frame.is_empty():
        return frame, 0
    # All text columns as one, since each call has a price and tables can be very wide.
    columns = frame[:, texts].get_columns()
    stacked = pl.concat(
        [each if each.dtype == pl.String else each.cast(pl.String) for each in columns],
        rechunk=True,
    )
    stacked, guarded = (stacked, 0) if exact else guard_formulas(stacked)
    stacked = pl.select(quoted(pl.lit(stacked))).to_series()
    cells, height = frame.clone(), frame.height
    for number, name in enumerate(texts):
        column = stacked.slice(number * height, height).alias(name)
        cells.replace_column(frame.get_column_index(name), column)
    return cells, guarded


def append_csv(file: IO[bytes], cells: pl.DataFrame) -> None:
    """Append what ``csv_cells`` gave. An empty file first gets the header."""
    if not file.tell():
        file.write(csv_header(cells.columns))
        file.flush()
    cells.write_csv(
        file,
        include_header=False,
        quote_style="never",
        time_format="%H:%M:%S%.f",
    )


def write_parquet(path: Path, rows: pl.LazyFrame, metadata: Mapping[str, str] = {}) -> None:
    """Write a new file, with only a few row groups in memory however many rows there are."""
    height = max(1000, min(122_880, ROW_GROUP_CELLS // max(1, len(rows.collect_schema()))))
    with writing_frames(path) as file:
        rows.sink_parquet(file, row_group_size=height, metadata=dict(metadata) or None)
