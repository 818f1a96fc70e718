"""Pages joined into one grid of cells, and the questions that tables ask of it."""

import re
from collections.abc import Sequence
from functools import cached_property

import polars as pl

from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT
from airflow_redcap_etl.formats.redcap.schema.model import Evidence, Source, TaskSchema
from airflow_redcap_etl.formats.redcap.transform.decoder import Page

BLANKS = " \t\n\r\0\x0b"  # what PHP trims
BRACKETED = r"\[.*\]"  # as in "[not completed]"
INDEX = pl.get_index_type()


class Export:
    """Rows are numbered from 0, record after record, whatever their order in the replies."""

    def __init__(self, schema: TaskSchema, pages: Sequence[Page]) -> None:
        self._ignored_calc = re.compile(*schema.ignored_calc) if schema.ignored_calc else None
        self._positions = {name: n for page in pages[:1] for n, name in enumerate(page.columns)}
        starts: list[int] = []
        first_rows: list[int] = []
        offset = 0
        for page in pages:
            for record in page.records.values():
                first_rows += [len(starts)] * len(record)
                starts += [offset + start for start in record]
            offset += len(page.cells)
        nothing = pl.Series("cell", [], pl.String)
        self._cells = pl.concat([nothing, *(page.cells for page in pages)], rechunk=True)
        self._starts = pl.Series("start", starts, INDEX)
        # A record goes by the number of its first row.
        self.rows = pl.DataFrame({"record": pl.Series(first_rows, dtype=INDEX)}).with_row_index(
            "row"
        )

    def read(self, names: Sequence[str], rows: pl.Series) -> dict[str, pl.Series]:
        """Some columns of some rows. A column that was not exported is blank."""
        present = [name for name in dict.fromkeys(names) if name in self._positions]
        cells, height = self._cells.gather(self._cell_numbers(present, rows)), len(rows)
        found = {name: cells.slice(n * height, height) for n, name in enumerate(present)}
        blank = cells.clear().extend_constant("", height) if found.keys() != set(names) else cells
        return {name: found.get(name, blank) for name in names}

    @cached_property
    def eligible(self) -> dict[str, pl.DataFrame]:
        """The rows that each rows type reads."""
        keys = self.read([EVENT, INSTRUMENT, INSTANCE], self.rows["row"])
        event, instrument, instance = (column != "" for column in keys.values())
        return {
            "EVENTS": self.rows.filter(~instrument & ~instance),
            "REPEATING_EVENTS": self.rows.filter(event & instance & ~instrument),
            "REPEATING_INSTRUMENTS": self.rows.filter(instrument & instance),
        }

    def have_data(self, sources: Sequence[Source], rows: pl.Series) -> pl.Series:
        """For each of these rows, whether any of the sources shows that its form was filled in."""
        by_evidence: dict[Evidence, dict[str, None]] = {}
        for source in sources:
            if source.evidence != "none" and source.name in self._positions:
                by_evidence.setdefault(source.evidence, {})[source.name] = None
        found = rows != rows
        for evidence, names in by_evidence.items():
            passed = self._test(evidence, self._cell_numbers(list(names), rows))
            found |= _any_per_row(passed, len(rows), found)
        return found

    def have_values(self, sources: Sequence[Source], rows: pl.Series) -> pl.Series:
        """Like ``have_data``, but counting the values that make no row, such as a checkbox's 0."""
        counted = [Source(source.name, "any") for source in sources if source.evidence != "none"]
        return self.have_data(counted, rows)

    def _cell_numbers(self, names: list[str], rows: pl.Series) -> pl.Series:
        """Column after column."""
        starts = self._starts.gather(rows)
        return pl.concat(
            [starts.clear(), *(starts + self._positions[name] for name in names)], rechunk=True
        )

    def _test(self, evidence: Evidence, numbers: pl.Series) -> pl.Series:
        if evidence == "any":
            return self._is_filled.gather(numbers)
        values = self._cells.gather(numbers).str.strip_chars(BLANKS)
        if evidence == "nonzero":
            return (values != "") & (values != "0")
        if evidence == "unbracketed":
            return (values != "") & ~values.str.contains(BRACKETED)
        pattern = self._ignored_calc
        ignored = [value for value in values.unique() if pattern and pattern.search(value)]
        return ~values.is_in(["", *ignored])

    @cached_property
    def _is_filled(self) -> pl.Series:
        # Trimming every cell is slow, and only one that starts with a blank can be all blanks.
        filled = self._cells >= "!"
        doubtful = (~filled & (self._cells != "")).arg_true()
        if doubtful.is_empty():
            return filled
        return filled.scatter(doubtful, self._cells.gather(doubtful).str.strip_chars(BLANKS) != "")


def _any_per_row(passed: pl.Series, height: int, found: pl.Series) -> pl.Series:
    for start in range(0, len(passed), height or 1):
        found |= passed.slice(start, height)
    return found
