"""A value that is computed for a whole page, and what becomes of the rows that cannot have it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from airflow_redcap_etl.databases.schema import DataType, integer
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.keys import REASON, SKIPPED, as_text
from airflow_redcap_etl.formats.epts.plan.scope import Scope, at
from airflow_redcap_etl.formats.epts.plan.sources import Column

Compute = Callable[[pl.DataFrame], pl.Series]
TYPES = {
    "int": integer(32),
    "long": integer(64),
    "double": DataType("float"),
    "string": DataType("text"),
    "date": DataType("datetime"),
    "boolean": DataType("boolean"),
}
ABORT, MARK = "ABORT_PROCESS", "MARK_RECORD_AS_FAILED"
NOT_A_NUMBER, NOT_A_DATE = "a value here is not a number", "a value here is not a date"
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class Value(NamedTuple):
    compute: Compute
    type: DataType
    # Whether it already is a key in the destination, and so is not remapped. It may vary by row.
    is_resolved: bool | Compute = False

    @classmethod
    def of(cls, column: Column) -> "Value":
        label = column.use()
        return cls(lambda rows: rows[label], column.field.type, column.is_resolved)

    def resolved_rows(self, rows: pl.DataFrame) -> pl.Series:
        return (
            self.is_resolved(rows) if callable(self.is_resolved) else every(rows, self.is_resolved)
        )


@dataclass(eq=False)
class RowFaults(Exception):
    """Some rows cannot have a value. Without a behaviour, defaultExceptionBehavior decides."""

    rows: pl.Series
    reason: str
    behavior: str | None
    values: pl.Series | None = field(repr=False)  # for the rejects, and never for a message
    place: tuple[model.Node, str] | None = None


def require(
    is_wrong: pl.Series, reason: str, behavior: str | None = None, values: pl.Series | None = None
) -> None:
    """Raise RowFaults if any row is wrong."""
    if is_wrong.any():  # an exception in a variable would hold this frame, and its page, in a cycle
        texts = None if values is None else as_text(values)
        raise RowFaults(
            rows=is_wrong.fill_null(False), reason=reason, behavior=behavior, values=texts
        )


def every(rows: pl.DataFrame, truth: bool) -> pl.Series:
    return pl.repeat(truth, rows.height, eager=True)


def series_of(values: Iterable[Any]) -> pl.Series:
    return pl.Series(list(values), strict=False)


def evaluated(expression: pl.Expr) -> Compute:
    """Return what computes an expression. Even a constant fills the whole column."""
    return lambda frame: frame.with_columns(_etl_value=expression)["_etl_value"]


def constant(value: Any, type_: DataType = TYPES["string"]) -> Value:
    return Value(evaluated(pl.lit(value, pl.Int64 if type(value) is int else None)), type_)


NULL = constant(None)


def places_among(where: pl.Series) -> pl.Series:
    """Return each row's position among the rows that are chosen, or NULL if it is not chosen."""
    return pl.select(pl.when(where).then(where.cum_sum() - 1)).to_series()


def on_rows(compute: Compute, rows: pl.DataFrame, where: pl.Series) -> pl.Series:
    """Compute a value for some of the rows, and leave it NULL in the others."""
    if where.all():
        return compute(rows)
    if not where.any():
        return NULL.compute(rows)
    places = places_among(where)
    try:
        return compute(rows.filter(where)).gather(places)
    except RowFaults as faults:
        faults.rows = faults.rows.gather(places).fill_null(False)
        faults.values = None if faults.values is None else faults.values.gather(places)
        raise


def overlaid(values: pl.Series, others: pl.Series, where: pl.Series) -> pl.Series:
    """Return the values, with the others in their place where that is asked for."""
    if others.filter(where).null_count() == where.sum():
        return pl.select(pl.when(~where).then(values)).to_series()
    if values.null_count() == len(values):
        values = others.clear(len(values)).alias(values.name)
    elif values.dtype != others.dtype:
        values, others = as_text(values), as_text(others)
    return others.zip_with(where, values).alias(values.name)


def common_type(values: Sequence[Value]) -> DataType:
    types = {value.type for value in values if value is not NULL}
    if len(types) == 1:
        return types.pop()
    return TYPES["long" if {each.kind for each in types} == {"integer"} else "string"]


def _resolved_state(values: Sequence[Value], of_each_row: Compute) -> bool | Compute:
    known = {value.is_resolved for value in values if value is not NULL}
    return True in known if known in ({True}, {False}, set()) else of_each_row


def first_of(values: Sequence[Value]) -> Value:
    """Return the first value that is not NULL. Each is computed only for the rows that need it."""

    def compute(rows: pl.DataFrame) -> pl.Series:
        found = values[0].compute(rows)
        for value in values[1:]:
            lacks = found.is_null()
            found = overlaid(found, on_rows(value.compute, rows, lacks), lacks)
        return found

    def resolved_rows(value: Value) -> Value:
        def where_given(rows: pl.DataFrame) -> pl.Series:
            return on_rows(value.resolved_rows, rows, value.compute(rows).is_not_null())

        return Value(where_given, TYPES["boolean"])

    def is_resolved(rows: pl.DataFrame) -> pl.Series:
        return first_of(list(map(resolved_rows, values))).compute(rows)

    return Value(compute, common_type(values), _resolved_state(values, is_resolved))


def chosen(branches: Sequence[tuple[Compute, Value]], otherwise: Value) -> Value:
    """Return for each row the value whose condition it meets. It may meet only one."""

    def choose(rows: pl.DataFrame, part: Callable[[Value], Compute]) -> pl.Series:
        found, taken = NULL.compute(rows), every(rows, False)
        for condition, value in branches:
            holds = condition(rows)
            require(holds & taken, "more than one mapping's applyCondition holds")
            found, taken = overlaid(found, on_rows(part(value), rows, holds), holds), taken | holds
        return overlaid(found, on_rows(part(otherwise), rows, ~taken), ~taken)

    values = [*(value for _, value in branches), otherwise]
    return Value(
        lambda rows: choose(rows, lambda value: value.compute),
        common_type(values),
        _resolved_state(values, lambda rows: choose(rows, lambda value: value.resolved_rows)),
    )


def with_location(compute: Compute, node: model.Node, key: str) -> Compute:
    """Return the computation, with the file, line and key added to its failures."""

    def at_place(rows: pl.DataFrame) -> pl.Series:
        try:
            with at(node, key):
                return compute(rows)
        except RowFaults as faults:
            faults.place = faults.place or (node, key)
            raise

    return at_place


def with_value(scope: Scope, rows: pl.DataFrame, name: str, compute: Compute) -> pl.DataFrame:
    """Add a column. The rows that cannot have the value are rejected, or else fail the run."""
    usual = scope.job.config.default_exception_behavior or (MARK if scope.destination else ABORT)
    is_good = rows[REASON].ne_missing(SKIPPED)
    while True:
        try:
            return rows.with_columns(on_rows(compute, rows, is_good).alias(name))
        except RowFaults as faults:
            ids = rows[keys.ID].filter(faults.rows & rows[REASON].is_null())
            if len(ids) and (faults.behavior or usual) == ABORT:
                node, key = faults.place or (scope.job.config, "")
                cause = f"For the row with the key {ids[0]}, {faults.reason}."
                fix = "Correct it, or leave it out with a condition."
                raise node.error(key, cause, fix) from None
            rows = keys.rejected(
                rows,
                faults.rows,
                reason=pl.lit(faults.reason),
                field=pl.lit(name.partition(".")[2]),
                value=pl.lit(faults.values, pl.String),
            )
            is_good &= ~faults.rows


def converted(value: Value, kind: model.ValueType | None) -> Value:
    if kind is None:
        return value
    return Value(lambda rows: _as_kind(value.compute(rows), kind), TYPES[kind], value.is_resolved)


def _checked(parsed: pl.Series, texts: pl.Series, reason: str) -> pl.Series:
    """Return what was parsed from the texts. A text that gave NULL is a fault."""
    require(parsed.is_null() & texts.is_not_null(), reason, values=texts)
    return parsed


def as_numbers(texts: pl.Series) -> pl.Series:
    return _checked(texts.cast(pl.Float64, strict=False), texts, NOT_A_NUMBER)


def year_first(texts: pl.Series) -> pl.Series:
    """Respell the dates that epts-etl recognises, such as 31-12-2024, as ISO dates."""
    texts = texts.str.replace(r"^(\d\d)[-/](\d\d)[-/](\d{4})", "$3-$2-$1")
    return texts.str.replace(r"^(\d{4})/(\d\d)/(\d\d)", "$1-$2-$3")


def _as_kind(values: pl.Series, kind: model.ValueType) -> pl.Series:
    if kind in ("int", "long") and values.dtype.is_integer():
        return values
    texts = as_text(values)
    if kind == "string":
        return texts
    if kind == "double":
        return as_numbers(texts)
    if kind == "date":
        respelled = year_first(texts)
        _checked(respelled.str.head(10).str.to_date("%Y-%m-%d", strict=False), texts, NOT_A_DATE)
        return respelled
    if kind == "boolean":
        lower = texts.str.to_lowercase()
        truths = lower.replace_strict(_TRUTHS, default=None, return_dtype=pl.Boolean)
        return _checked(truths, texts, "a value here is neither true nor false")
    # Long numbers do not survive a double.
    rounded = as_numbers(texts).ceil().cast(pl.Int64, strict=False)
    return _checked(texts.cast(pl.Int64, strict=False).fill_null(rounded), texts, NOT_A_NUMBER)
