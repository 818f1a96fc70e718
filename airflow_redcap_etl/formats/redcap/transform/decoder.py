"""Decodes a record export into one long column of cells, so that width costs no extra calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import polars as pl
from msgspec.structs import astuple

from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT
from airflow_redcap_etl.formats.redcap.schema import TaskSchema


@dataclass(frozen=True)
class Page:
    """Whole records, from one reply."""

    columns: tuple[str, ...]
    cells: pl.Series = field(repr=False)  # row after row
    records: dict[str, list[int]] = field(repr=False)  # where each of a record's rows starts

    @property
    def record_ids(self) -> list[str]:
        return list(self.records)

    @property
    def rows(self) -> int:
        return sum(map(len, self.records.values()))

    def without(self, ids: Iterable[str]) -> "Page":
        dropped = set(ids)
        return replace(self, records={k: v for k, v in self.records.items() if k not in dropped})


class Decoder:
    """``exported`` names the columns that the token gets. Those it does not get load as blank."""

    def __init__(self, schema: TaskSchema, exported: Sequence[str]) -> None:
        # Unread columns are decoded too, and all in the order in which they arrive: msgspec
        # tries the next attribute first, but compares any other key with every one of them.
        self._columns = tuple(dict.fromkeys([schema.record_id, *exported]))
        attributes = {f"c{number}": name for number, name in enumerate(self._columns)}
        self._instance = next((a for a, name in attributes.items() if name == INSTANCE), None)
        needed = {EVENT, INSTRUMENT, INSTANCE, *schema.export_columns}
        cells = [
            (a, str | int | None, msgspec.NODEFAULT if name in needed else "")
            for a, name in attributes.items()
        ]
        row = msgspec.defstruct("Row", cells, rename=attributes, kw_only=True, gc=False)
        self._decoder = msgspec.json.Decoder(list[row])  # type: ignore[valid-type]

    def decode(self, body: bytes) -> Page:
        """Raises ValueError, which quotes nothing of the body, unless it is a list of full rows."""
        try:
            rows: list[Any] = self._decoder.decode(body)
        except msgspec.ValidationError as error:  # names types and our own columns, never values
            raise ValueError(f"The reply is not a list of whole rows ({error}).") from None
        except (ValueError, RecursionError):
            raise ValueError("The reply is not valid JSON.") from None
        cells: list[str | int | None] = []
        records: dict[str, list[int]] = {}
        for row in rows:
            if self._instance:  # the one number in a usual reply; Polars is faster on text alone
                setattr(row, self._instance, str(getattr(row, self._instance) or ""))
            if row.c0 in ("", None):
                raise ValueError("A row of the reply has no record id.")
            records.setdefault(str(row.c0), []).append(len(cells))
            cells += astuple(row)
        text = pl.Series("cell", cells, pl.String, strict=False)
        return Page(self._columns, text.fill_null("") if text.has_nulls() else text, records)
