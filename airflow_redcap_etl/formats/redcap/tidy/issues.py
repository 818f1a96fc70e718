"""Finds the values that break a project's own rules. They are loaded all the same."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import polars as pl

from airflow_redcap_etl.databases.capabilities import Storage
from airflow_redcap_etl.formats.redcap.masks import is_present, is_true
from airflow_redcap_etl.formats.redcap.project import Field, Project
from airflow_redcap_etl.formats.redcap.schema.model import ColumnPlan
from airflow_redcap_etl.formats.redcap.tidy.forms import TRUTHS, boxes
from airflow_redcap_etl.formats.redcap.transform.export import INDEX
from airflow_redcap_etl.formats.redcap.transform.frames import Block
from airflow_redcap_etl.formats.redcap.transform.values import Conversion, conversion_of, convert

OUT_OF_RANGE = "out_of_range"
UNKNOWN_CODE = "unknown_code"
REQUIRED_BLANK = "required_blank"
HIDDEN_VALUE = "hidden_value"

_NUMBERS = ("int", "bigint", "float")
_MOMENTS = ("date", "timestamp", "time")  # these are still text, which sorts as they do
_FEW_CODES = 8
_CELL = ["row", "field_name"]


class IssueFinder:
    """Checks one chunk's converted columns, most of them with a single pass that finds nothing.

    ``hidden`` says by field which of its table's rows hide it. ``rejected`` and ``coded`` have the
    export ``row`` and ``field_name`` of each value that did not fit, and of each missing data code.
    """

    def __init__(
        self,
        project: Project,
        hidden: Mapping[str, pl.Series],
        rejected: pl.DataFrame,
        coded: pl.DataFrame,
    ) -> None:
        self._project, self._hidden = project, hidden
        self._rejected, self._coded = _rows_by_field(rejected), _rows_by_field(coded)

    def find(self, blocks: Sequence[Block], exported: set[str]) -> pl.DataFrame:
        """Return the export ``row``, ``field_name`` and ``kind`` of each issue."""
        columns = {
            part.sources[0].name: (block, part)
            for block in blocks
            for part in block.plan.columns[block.plan.natural_key :]
            if block.plan.form and block.rows.height and part.sources[0].name in exported
        }
        names, kinds, rows = [], [], []
        for field in self._project.fields.values():
            own = boxes(field, self._project)[0].values() if field.boxes else [field.name]
            if not (found := [columns[name] for name in own if name in columns]):
                continue
            values = [block.values[part.column.name] for block, part in found]
            numbers, part = found[0][0].rows["row"], found[0][1]
            for kind, is_issue in self._check(field, part, values, numbers):
                if is_issue.any():
                    names.append(field.name)
                    kinds.append(kind)
                    rows.append(numbers.filter(is_issue))
        owners = pl.concat(
            [pl.Series([], dtype=INDEX)]
            + [pl.Series([n], dtype=INDEX).new_from_index(0, len(r)) for n, r in enumerate(rows)]
        )
        issues = {
            "row": pl.concat([owners.clear(), *rows]),
            "field_name": pl.Series(names, dtype=pl.String).gather(owners),
            "kind": pl.Series(kinds, dtype=pl.String).gather(owners),
        }
        return pl.DataFrame(issues).sort("row", maintain_order=True)

    def _check(
        self, field: Field, part: ColumnPlan, columns: list[pl.Series], rows: pl.Series
    ) -> Iterator[tuple[str, pl.Series]]:
        """Yield kinds of issue, each with whether the rows have it."""
        values, rejected = columns[0], self._rejected.get(field.name)
        is_rejected = [] if rejected is None else [rows.is_in(rejected)]
        if field.type in ("text", "slider"):
            yield from ((OUT_OF_RANGE, each) for each in _beyond_limits(field, part, values))
        is_coded = not field.boxes and (field.own_choices or field.type in TRUTHS)
        if is_coded and (tests := [*is_rejected, *_among_no_choices(field, part, values)]):
            yield UNKNOWN_CODE, reduce(or_, tests)

        hidden = self._hidden.get(field.name)
        # REDCap works out a calculation whether or not it is shown.
        if field.type == "calc" or (hidden is None and not field.is_required):
            return
        if field.boxes:
            has_value = is_true(reduce(or_, columns))
        else:
            has_value = reduce(or_, is_rejected, is_present(values))
        if hidden is not None:
            yield HIDDEN_VALUE, has_value & hidden
        if field.is_required and not has_value.all():
            excuses = [] if hidden is None else [hidden]
            if (coded := self._coded.get(field.name)) is not None:
                excuses.append(rows.is_in(coded))
            yield REQUIRED_BLANK, ~reduce(or_, excuses, has_value)


def _rows_by_field(cells: pl.DataFrame) -> dict[str, pl.Series]:
    """Return each field's rows as one list, which is what ``is_in`` takes."""
    lists = cells.select(_CELL).group_by("field_name").agg("row")
    return {name: lists["row"].slice(n, 1) for n, name in enumerate(lists["field_name"])}


def _among_no_choices(field: Field, part: ColumnPlan, values: pl.Series) -> Iterator[pl.Series]:
    codes: list[Any] = list(field.own_choices)
    if not codes:
        return
    if part.column.type != "text":
        codes, values = list(map(int, codes)), values.cast(pl.Int32)
        lowest, highest = _extremes(values)
        if lowest is None or set(codes).issuperset(range(lowest, highest + 1)):
            return
    # A few comparisons cost less than one lookup.
    known = sum((values == code).sum() for code in codes) if len(codes) <= _FEW_CODES else 0
    if known + values.null_count() < len(values):
        yield ~values.is_in(codes).fill_null(True)


def _beyond_limits(field: Field, part: ColumnPlan, values: pl.Series) -> Iterator[pl.Series]:
    if not (field.minimum or field.maximum) or part.column.type not in (*_NUMBERS, *_MOMENTS):
        return
    how = conversion_of(part, part.sources[0])._replace(missing_codes=())
    if how.type in _NUMBERS:
        how, values = how._replace(type="float"), values.cast(pl.Float64)
    (lowest, highest), tests = _extremes(values), []
    if lowest is None:
        return
    if (least := _limit(field.minimum, how)) is not None and lowest < least:
        tests.append(values < least)
    if (most := _limit(field.maximum, how)) is not None and highest > most:
        tests.append(values > most)
    if tests:
        yield is_true(reduce(or_, tests))


def _extremes(values: pl.Series) -> tuple[Any, Any]:
    return values.min(), values.max()


@cache
def _limit(text: str, how: Conversion) -> Any:
    """Read a limit as a value is read. One that moves, such as "today" or a field, gives None."""
    return convert(pl.Series([text]), how, Storage()).values.item() if text else None
