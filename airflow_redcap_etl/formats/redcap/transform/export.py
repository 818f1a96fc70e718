"""Pages joined into one grid of cells, and the questions that tables ask of it."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import polars as pl

from airflow_redcap_etl.formats.redcap.cells import Places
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
        self.columns = tuple(self._positions)
        self.has_nul = any(b"\0" in page.packed for page in pages)
        starts: list[int] = []
        first_rows: list[int] = []
        shapes: list[int] = []
        whole = tuple(self._positions.values())
        numbers: dict[Places, int] = {whole: 0}
        cells, offset = [pl.Series("cell", [""], pl.String)], 1  # the first stands for every gap
        for page in pages:
            order = [row for record in page.records.values() for row in record]
            for record in page.records.values():
                first_rows += [len(first_rows)] * len(record)
            if gaps := page.gaps:
                own = [numbers.setdefault(places, len(numbers)) for places in gaps.places]
                found = list(accumulate(map(gaps.widths.__getitem__, gaps.shapes), initial=offset))
                starts += map(found.__getitem__, order)
                shapes += [own[gaps.shapes[row]] for row in order]
            else:
                starts += [offset + row * len(whole) for row in order]
                shapes += [0] * len(order)
            cells.append(page.cells())
            offset += len(cells[-1])
        self._cells = pl.concat(cells, rechunk=True)
        self._starts = pl.Series("start", starts, INDEX)
        self._shapes = pl.Series(shapes, dtype=INDEX) * len(whole) if len(numbers) > 1 else None
        self._places = pl.Series([place for places in numbers for place in places], dtype=INDEX)
        # A record goes by the number of its first row.
        self.rows = pl.DataFrame({"record": pl.Series(first_rows, dtype=INDEX)}).with_row_index(
            "row"
        )

    def read(self, names: Sequence[str], rows: pl.Series) -> dict[str, pl.Series]:
        """Return some columns of some rows. A column that was not exported is blank."""
        present = [name for name in dict.fromkeys(names) if name in self._positions]
        cells = self._cells[self._cell_numbers(present, rows)]
        found = dict(zip(present, _columns(cells, len(present)), strict=True))
        if absent := set(names) - found.keys():
            found |= dict.fromkeys(absent, cells.clear().extend_constant("", len(rows)))
        return {name: found[name] for name in names}

    @cached_property
    def eligible(self) -> dict[str, pl.DataFrame]:
        """Return the rows that each rows type reads."""
        keys = self.read([EVENT, INSTRUMENT, INSTANCE], self.rows["row"])
        event, instrument, instance = (column != "" for column in keys.values())
        return {
            "EVENTS": self.rows.filter(~instrument & ~instance),
            "REPEATING_EVENTS": self.rows.filter(event & instance & ~instrument),
            "REPEATING_INSTRUMENTS": self.rows.filter(instrument & instance),
        }

    def have_data(self, sources: Sequence[Source], rows: pl.Series) -> pl.Series:
        """Say for each of these rows whether any source shows that its form was filled in."""
        passed = [
            self._test(evidence, self._cell_numbers(names, rows))
            for evidence, names in self._by_evidence(sources).items()
        ]
        return _any_in_row(passed, len(rows))

    def have_values(self, sources: Sequence[Source], rows: pl.Series) -> pl.Series:
        """Work like ``have_data``, but count values that make no row, such as a checkbox's 0."""
        names = [name for names in self._by_evidence(sources).values() for name in names]
        return _any_in_row([self._cells[self._cell_numbers(names, rows)] != ""], len(rows))

    def _by_evidence(self, sources: Sequence[Source]) -> dict[Evidence, list[str]]:
        found: dict[Evidence, list[str]] = {}
        for name, evidence in dict.fromkeys((each.name, each.evidence) for each in sources):
            if evidence != "none" and name in self._positions:
                found.setdefault(evidence, []).append(name)
        return found

    def _cell_numbers(self, names: list[str], rows: pl.Series) -> pl.Series:
        """Return the numbers of the cells, column after column."""
        if not names:
            return self._starts.clear()
        # Of the ways to add each position to each start, this is several times the fastest.
        positions = pl.Series([self._positions[name] for name in names], dtype=INDEX)
        repeated = [positions.new_from_index(n, len(rows)) for n in range(len(names))]
        places, starts = _stacked(repeated), _stacked([self._starts[rows]] * len(names))
        if self._shapes is None:
            return starts + places
        shapes = _stacked([self._shapes[rows]] * len(names))
        return (starts + self._places[shapes + places]).fill_null(0)

    def _test(self, evidence: Evidence, numbers: pl.Series) -> pl.Series:
        if evidence == "any":
            return self._is_filled[numbers]
        if evidence == "nonzero":
            return self._is_nonzero[numbers]
        values = self._cells[numbers].str.strip_chars(BLANKS)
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
        return filled.scatter(doubtful, self._cells[doubtful].str.strip_chars(BLANKS) != "")

    @cached_property
    def _is_nonzero(self) -> pl.Series:
        return self._is_filled & (self._cells != "0")


def _stacked(columns: list[pl.Series]) -> pl.Series:
    return pl.concat(columns, rechunk=True)


def _columns(stacked: pl.Series, count: int) -> Iterator[pl.Series]:
    height = len(stacked) // max(count, 1)
    return (stacked.slice(number * height, height) for number in range(count))


def _any_in_row(stacks: list[pl.Series], height: int) -> pl.Series:
    """Say for each row whether any stacked column is true, by folding them in half."""
    nothing = pl.Series([False]).new_from_index(0, height)
    stacked = pl.concat([nothing, *stacks], rechunk=True)
    while len(stacked) > height:
        half = -(-len(stacked) // height // 2) * height  # an odd one in the middle is in both
        stacked = stacked.slice(0, half) | stacked.slice(len(stacked) - half, half)
    return stacked
