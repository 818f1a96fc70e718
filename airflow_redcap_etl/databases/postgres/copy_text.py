"""Frames as the text that COPY takes, and back from the CSV that it gives."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import polars as pl

from airflow_redcap_etl.databases.access import FRAME_BYTES, dtype_of
from airflow_redcap_etl.databases.schema import Field

# Marks that values hardly ever hold, so that the whole text can be escaped at once.
_NULL, _ROW_END, _DELIMITER = _MARKS = "\x1d\x1e\x1f"
_ESCAPES = {"\\": r"\\", "\n": r"\n", "\r": r"\r"}
_MARK_ESCAPES = {mark: rf"\{ord(mark):03o}" for mark in _MARKS}
_NEEDS_ESCAPE = f"[{''.join(_ESCAPES.values())}{_MARKS}]"  # a regex spells these as COPY does
TALL_FRAME_ROWS = 10_000  # from here on it is faster to escape by column, outside the GIL
OPTIONS = f"(DELIMITER E'{_MARK_ESCAPES[_DELIMITER]}', NULL E'{_MARK_ESCAPES[_NULL]}')"


def encoded(frame: pl.DataFrame) -> bytes:
    """Encode rows for COPY with OPTIONS. The server parses this a third faster than its CSV."""
    if pl.Binary in frame.dtypes:
        blobs = (values for values in frame if values.dtype == pl.Binary)
        frame = frame.with_columns(
            (r"\x" + each.bin.encode("hex")).alias(each.name) for each in blobs
        )
    at_once = _escaped_at_once(frame) if frame.height < TALL_FRAME_ROWS else None
    return at_once or _escaped_by_column(frame)


def _escaped_at_once(frame: pl.DataFrame) -> bytes | None:
    """Escape the whole text, which costs nothing per column. Return None if a value has a mark."""
    text = _written(frame, _ROW_END)
    marks = len(text) - len(text.translate(None, _MARKS.encode()))
    if marks != frame.height * frame.width + sum(frame.null_count().row(0)):
        return None
    for character, escape in _ESCAPES.items():
        text = text.replace(character.encode(), escape.encode())
    return text.replace(_ROW_END.encode(), b"\n")


def _escaped_by_column(frame: pl.DataFrame) -> bytes:
    escaped = [
        values.str.replace_many(_ESCAPES | _MARK_ESCAPES)
        for values in frame
        if values.dtype == pl.String and values.str.contains(_NEEDS_ESCAPE).any()
    ]
    return _written(frame.with_columns(escaped), "\n")


def _written(frame: pl.DataFrame, row_end: str) -> bytes:
    text = io.BytesIO()
    frame.write_csv(
        text,
        include_header=False,
        separator=_DELIMITER,
        line_terminator=row_end,
        null_value=_NULL,
        quote_style="never",
    )
    return text.getvalue()


def decoded(
    lines: Iterable[Any], fields: Sequence[Field], natives: Sequence[str]
) -> Iterator[pl.DataFrame]:
    return (_frame(text, fields, natives) for text in _chunks(lines, len(fields)))


def _chunks(lines: Iterable[Any], width: int) -> Iterator[bytearray]:
    """Yield CSV texts. Without a header, Polars could take a first value for a BOM or gzip."""
    header = ",".join(map(str, range(width))).encode() + b"\n"
    text = bytearray(header)
    for line in lines:  # the server sends whole rows
        text += line
        if len(text) > FRAME_BYTES // 2:
            yield text
            text = bytearray(header)
    if len(text) > len(header):
        yield text


def _frame(text: bytearray, fields: Sequence[Field], natives: Sequence[str]) -> pl.DataFrame:
    schema = {
        str(place): dtype_of(field.type) if field.type.kind == "integer" else pl.String()
        for place, field in enumerate(fields)
    }
    frame = pl.read_csv(bytes(text), schema=schema)
    return pl.DataFrame(
        [
            _decoded(values, field, native)
            for values, field, native in zip(frame, fields, natives, strict=True)
        ]
    )


def _decoded(values: pl.Series, field: Field, native: str) -> pl.Series:
    match field.type.kind:
        case "boolean":
            return values == ("t" if native == "boolean" else "1")
        case "bits":
            return values.str.to_integer(base=2, dtype=pl.UInt64)
        case "float":
            return values.cast(pl.Float64)
        case "binary":
            return values.str.slice(2).str.decode("hex")
    is_padded = native.partition("(")[0] in ("character", "bpchar")
    return values.str.strip_chars_end(" ") if is_padded else values
