"""Decodes a record export into one long column of cells, so that width costs no extra calls."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, takewhile

import polars as pl

from airflow_redcap_etl.formats.redcap.cells import GAP_SEPARATOR, USUAL_SEPARATOR, Gaps, Reader
from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT
from airflow_redcap_etl.formats.redcap.schema import TaskSchema
from airflow_redcap_etl.worker import Worker

_WITHOUT_GAPS = bytes.maketrans(GAP_SEPARATOR.encode(), USUAL_SEPARATOR.encode())


@dataclass(frozen=True, repr=False)
class Page:
    """Whole records, from one reply."""

    columns: tuple[str, ...]
    packed: bytes  # the cells, row after row; within a gap they are parted by GAP_SEPARATOR
    separator: str
    records: dict[str, list[int]]  # the numbers of each record's rows
    bad_bytes: dict[str, int] = field(default_factory=dict)  # not UTF-8, by column
    row_sizes: Sequence[int] = ()  # in bytes, if the page was decoded from a reply
    gaps: Gaps | None = None

    @property
    def text(self) -> bytes:
        """Return all the cells, with the separator between them."""
        return self.packed.translate(_WITHOUT_GAPS) if self.gaps else self.packed

    @property
    def cell_count(self) -> int:
        if self.gaps:
            return sum(map(self.gaps.widths.__getitem__, self.gaps.shapes))
        return self.rows * len(self.columns)

    def cells(self) -> pl.Series:
        """Return the cells, of which each gap is one. They take ten times the text's memory."""
        text = pl.Series("cell", [self.packed], pl.Binary).cast(pl.String)
        return text.str.split(self.separator).explode(empty_as_null=False)

    def texts(self) -> Iterator[tuple[str, bytes]]:
        """Yield each record's id and its part of the text."""
        separator, text = self.separator.encode(), memoryview(self.text)
        gap = len(separator)
        starts = [0, *accumulate(size + gap for size in self.row_sizes)]
        for record, rows in self.records.items():
            are_adjacent = rows[-1] - rows[0] < len(rows)
            spans = [(rows[0], rows[-1])] if are_adjacent else zip(rows, rows, strict=True)
            yield record, separator.join(text[starts[a] : starts[b + 1] - gap] for a, b in spans)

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
    """``exported`` names the columns that the token gets. Those it does not get load as blank.

    With ``workers``, the JSON is read in a second process, which ends when that stack does.
    Given ``kept``, pages have only those columns, of which the first is the record id.
    """

    def __init__(
        self,
        schema: TaskSchema,
        exported: Sequence[str],
        workers: ExitStack | None = None,
        kept: Sequence[str] = (),
    ) -> None:
        columns = tuple(dict.fromkeys([schema.record_id, *exported]))
        self._columns = tuple(kept) or columns
        needed = {EVENT, INSTRUMENT, INSTANCE, *schema.export_columns}
        keys = list(takewhile(lambda name: name.startswith("redcap_"), columns[1:]))
        leading = 1 + len(keys) if {EVENT, INSTRUMENT} & {*keys} else None
        make = partial(Reader, columns, needed, self._columns, INSTANCE, leading)
        self._read = workers.enter_context(Worker(make)) if workers else make()

    def decode(self, body: bytes) -> Page:
        """Decode a list of full rows, or raise a ValueError that quotes nothing of the body."""
        cells = self._read(body)
        return Page(
            self._columns,
            cells.text,
            cells.separator,
            cells.records,
            cells.bad_bytes,
            cells.row_sizes,
            cells.gaps,
        )
