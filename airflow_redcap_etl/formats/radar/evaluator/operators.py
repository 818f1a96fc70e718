"""Operators, conditions and arithmetic."""

import operator
from collections.abc import Callable
from decimal import ROUND_CEILING, ROUND_FLOOR
from functools import partial
from typing import Any

import polars as pl

from airflow_redcap_etl.formats.radar.evaluator import decimals
from airflow_redcap_etl.formats.radar.evaluator.casts import cast
from airflow_redcap_etl.formats.radar.evaluator.signatures import Function
from airflow_redcap_etl.formats.radar.evaluator.types import (
    NUMBERS,
    QueryError,
    computed,
    kind_of,
    unified,
)

_COMPARISONS = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _comparable(*columns: pl.Series) -> list[pl.Series]:
    """Return the operands, reading text as a time if it is compared with one."""
    if times := [column.dtype for column in columns if column.dtype.is_temporal()]:
        return [cast(column, times[0]) for column in columns]
    return unified(columns)


def _compare(test: Callable[[Any, Any], pl.Series], left: pl.Series, right: pl.Series) -> pl.Series:
    """Compare as ksqlDB does: a comparison with NULL is false, and so its negation is true."""
    return test(*_comparable(left, right)).cast(pl.Boolean).fill_null(False)


def _is_in(value: pl.Series, *candidates: pl.Series) -> pl.Expr:
    return pl.any_horizontal(pl.lit(_compare(operator.eq, value, each)) for each in candidates)


def _between(value: pl.Series, low: pl.Series, high: pl.Series) -> pl.Series:
    return _compare(operator.ge, value, low) & _compare(operator.le, value, high)


def _case(*parts: pl.Series) -> pl.Series:
    *results, chosen = unified([*parts[1::2], parts[-1]])
    for condition, result in reversed(list(zip(parts[::2], results, strict=False))):
        if kind_of(condition.dtype) != "BOOLEAN":
            raise QueryError("WHEN must be followed by a condition.")
        chosen = computed(pl.when(condition).then(result).otherwise(chosen))
    return chosen


def is_exact(*sides: pl.Series) -> bool:
    """Return whether arithmetic on these gives a DECIMAL."""
    kinds = {kind_of(side.dtype) for side in sides}
    return "DECIMAL" in kinds and kinds <= {"INT", "BIGINT", "DECIMAL"}


def _add(left: pl.Series, right: pl.Series) -> pl.Series:
    if is_exact(left, right):
        return decimals.calculate("+", left, right)
    left, right = unified([left, right])
    if (kind := kind_of(left.dtype)) not in (*NUMBERS, "VARCHAR"):
        raise QueryError(f"+ takes numbers or text, not {kind}.")
    return left + right


def _arithmetic(sign: str, compute: Callable[[Any, Any], pl.Series]) -> Function:
    def apply(*sides: pl.Series) -> pl.Series:
        return decimals.calculate(sign, *sides) if is_exact(*sides) else compute(*unified(sides))

    return Function("number number", apply)


def _to_whole(compute: Callable[[pl.Series], pl.Series], rounding: str) -> Function:
    return Function(
        "number",
        lambda value: decimals.to_whole(value, rounding) if is_exact(value) else compute(value),
    )


def _divide(left: pl.Series, right: pl.Series) -> pl.Series:
    if left.dtype.is_float():
        return left / right
    return left.abs() // right.abs() * left.sign() * right.sign()  # Java cuts towards zero


def _remainder(left: pl.Series, right: pl.Series) -> pl.Series:
    return left.abs() % right.abs() * left.sign()


def rounded(value: pl.Series, places: int | None = None) -> pl.Series:
    """Round halves up, also below zero. Without places, a DOUBLE gives a BIGINT."""
    if abs(places or 0) > 100:
        raise QueryError("ROUND takes at most 100 places.")
    if is_exact(value):
        return decimals.rounded(value, places)
    if places is None:
        return cast((value + 0.5).floor(), pl.Int64()) if value.dtype.is_float() else value
    # The inner rounding undoes binary error, which would make 1.005 a little under a half.
    whole = ((value * 10.0**places).round(8) + 0.5).floor()
    return (whole / 10.0**places).round(max(places, 0))


def _double(value: pl.Series) -> pl.Series:
    return cast(value, pl.Float64())


def _of_double(compute: Callable[[pl.Series], pl.Series]) -> Function:
    return Function("number", lambda value: compute(_double(value)))


def _across(pick: Callable[..., pl.Expr], takes: str = "any any*") -> Function:
    return Function(takes, lambda *columns: pick(map(pl.lit, unified(columns))))


OPERATORS = {
    **{sign: Function("any any", partial(_compare, test)) for sign, test in _COMPARISONS.items()},
    "AND": Function("boolean boolean", operator.and_),
    "OR": Function("boolean boolean", operator.or_),
    "NOT": Function("boolean", operator.invert),
    "IS NULL": Function("any", pl.Series.is_null),
    "IS DISTINCT FROM": Function("any any", lambda a, b: pl.Series.ne_missing(*_comparable(a, b))),
    "IN": Function("any any any*", _is_in),
    "BETWEEN": Function("any any any", _between),
    "CASE": Function("any*", _case),
    "COALESCE": _across(pl.coalesce),
    "IFNULL": _across(pl.coalesce, "any any?"),
    "NULLIF": Function("any any", lambda a, b: pl.when(~_compare(operator.eq, a, b)).then(a)),
    "GREATEST": _across(pl.max_horizontal),
    "LEAST": _across(pl.min_horizontal),
    "+": Function("any any", _add),
    "-": _arithmetic("-", operator.sub),
    "*": _arithmetic("*", operator.mul),
    "/": _arithmetic("/", _divide),
    "%": _arithmetic("%", _remainder),
    "ABS": Function("number", pl.Series.abs),
    "CEIL": _to_whole(pl.Series.ceil, ROUND_CEILING),
    "FLOOR": _to_whole(pl.Series.floor, ROUND_FLOOR),
    "ROUND": Function("number integer!?", rounded),
    "SIGN": Function("number", lambda value: cast(_double(value).sign(), pl.Int32())),
    "POWER": Function("number number", lambda a, b: _double(a).pow(_double(b))),
    "SQRT": _of_double(pl.Series.sqrt),
    "EXP": _of_double(pl.Series.exp),
    "LN": _of_double(pl.Series.log),
}
