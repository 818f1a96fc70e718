"""Operators, conditions and arithmetic."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from airflow_redcap_etl.formats.radar.engine.casts import cast
from airflow_redcap_etl.formats.radar.engine.signatures import Function
from airflow_redcap_etl.formats.radar.engine.types import (
    NUMBERS,
    MisuseError,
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
    """Text that is compared with a time is read as one."""
    if times := [column.dtype for column in columns if column.dtype.is_temporal()]:
        return [cast(column, times[0]) for column in columns]
    return unified(columns)


def _compare(test: Callable[[Any, Any], pl.Series], left: pl.Series, right: pl.Series) -> pl.Series:
    """Unlike SQL's, a comparison with NULL is false, and so its negation is true."""
    return test(*_comparable(left, right)).cast(pl.Boolean).fill_null(False)


def _is_in(value: pl.Series, *candidates: pl.Series) -> pl.Expr:
    return pl.any_horizontal(pl.lit(_compare(operator.eq, value, each)) for each in candidates)


def _between(value: pl.Series, low: pl.Series, high: pl.Series) -> pl.Series:
    return _compare(operator.ge, value, low) & _compare(operator.le, value, high)


def _case(*parts: pl.Series) -> pl.Series:
    *results, chosen = unified([*parts[1::2], parts[-1]])
    for condition, result in reversed(list(zip(parts[::2], results, strict=False))):
        if kind_of(condition.dtype) != "BOOLEAN":
            raise MisuseError("WHEN must be followed by a condition.")
        chosen = computed(pl.when(condition).then(result).otherwise(chosen))
    return chosen


def _add(left: pl.Series, right: pl.Series) -> pl.Series:
    left, right = unified([left, right])
    if (kind := kind_of(left.dtype)) not in (*NUMBERS, "VARCHAR"):
        raise MisuseError(f"+ takes numbers or text, not {kind}.")
    return left + right


def _arithmetic(compute: Callable[[Any, Any], pl.Series]) -> Function:
    return Function("number number", lambda *sides: compute(*unified(sides)))


def _divide(left: pl.Series, right: pl.Series) -> pl.Series:
    if left.dtype.is_float():
        return left / right
    return left.abs() // right.abs() * left.sign() * right.sign()  # Java cuts towards zero


def _remainder(left: pl.Series, right: pl.Series) -> pl.Series:
    return left.abs() % right.abs() * left.sign()


def rounded(value: pl.Series, places: int | None = None) -> pl.Series:
    """Halves go up, also below zero. Without places, a DOUBLE gives a BIGINT."""
    if places is None:
        return cast((value + 0.5).floor(), pl.Int64()) if value.dtype.is_float() else value
    if abs(places) > 100:
        raise MisuseError("ROUND takes at most 100 places.")
    # The inner rounding undoes binary error, which would make 1.005 a little under a half.
    whole = ((value * 10.0**places).round(8) + 0.5).floor()
    return (whole / 10.0**places).round(max(places, 0))


def _of_double(compute: Callable[[pl.Series], pl.Series]) -> Function:
    return Function("number", lambda value: compute(value.cast(pl.Float64)))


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
    "-": _arithmetic(operator.sub),
    "*": _arithmetic(operator.mul),
    "/": _arithmetic(_divide),
    "%": _arithmetic(_remainder),
    "ABS": Function("number", pl.Series.abs),
    "CEIL": Function("number", pl.Series.ceil),
    "FLOOR": Function("number", pl.Series.floor),
    "ROUND": Function("number integer!?", rounded),
    "SIGN": Function("number", lambda value: cast(value.sign(), pl.Int32())),
    "POWER": Function("number number", lambda a, b: a.cast(pl.Float64).pow(b.cast(pl.Float64))),
    "SQRT": _of_double(pl.Series.sqrt),
    "EXP": _of_double(pl.Series.exp),
    "LN": _of_double(pl.Series.log),
}
