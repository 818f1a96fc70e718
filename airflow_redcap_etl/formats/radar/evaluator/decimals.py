"""Exact DECIMAL arithmetic, with ksqlDB's result types. Polars' own would round a product."""

import decimal
from collections.abc import Callable, Iterable
from decimal import Decimal

import polars as pl

from airflow_redcap_etl.formats.radar.evaluator.types import QueryError, digits_of
from airflow_redcap_etl.formats.radar.ksql.syntax import MAX_DIGITS

KEPT_PLACES = 18  # where a result's type would have more than MAX_DIGITS
_EXACT = decimal.Context(prec=4 * MAX_DIGITS, rounding=decimal.ROUND_HALF_UP, traps=[])
_OPERATIONS: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "+": _EXACT.add,
    "-": _EXACT.subtract,
    "*": _EXACT.multiply,
    "/": _EXACT.divide,
    "%": _EXACT.remainder,
}


def with_places(number: Decimal, places: int, rounding: str = decimal.ROUND_HALF_UP) -> Decimal:
    return number.quantize(Decimal(f"1e{-places}"), rounding, _EXACT)


def coerced(number: Decimal | None, precision: int, scale: int) -> Decimal | None:
    """Return the number rounded to the scale, or None if it has too many digits before that."""
    if number is None or not (number := with_places(number, scale)).is_finite():
        return None
    return number if not number or number.adjusted() < precision - scale else None


def from_text(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Return the numbers that the texts spell, with NULL for any that do not fit."""
    digits = digits_of(dtype)
    numbers = (each and _EXACT.create_decimal(each) for each in text.to_list())
    return pl.Series([None if n == "" else coerced(n, *digits) for n in numbers], dtype=dtype)


def calculate(sign: str, left: pl.Series, right: pl.Series) -> pl.Series:
    """Return the result for two DECIMALs or integers. Division by zero gives NULL."""
    (left_digits, left_scale), (right_digits, right_scale) = map(
        digits_of, (left.dtype, right.dtype)
    )
    wholes = left_digits - left_scale, right_digits - right_scale
    wider = max(left_scale, right_scale)
    whole, scale = {
        "*": (sum(wholes) + 1, left_scale + right_scale),
        "/": (wholes[0] + right_scale, max(6, left_scale + right_digits + 1)),
        "%": (min(wholes), wider),
    }.get(sign, (max(wholes) + 1, wider))
    return _column(_results(sign, left, right), whole, scale)


def quotient_as_double(left: pl.Series, right: pl.Series) -> pl.Series:
    results = _results("/", left, right)
    return pl.Series([None if n is None else float(n) for n in results], dtype=pl.Float64)


def _results(sign: str, left: pl.Series, right: pl.Series) -> Iterable[Decimal | None]:
    operation = _OPERATIONS[sign]
    for a, b in zip(left.to_list(), right.to_list(), strict=True):
        result = None if a is None or b is None else operation(a, b)
        yield result if result is not None and result.is_finite() else None


def _column(numbers: Iterable[Decimal | None], whole: int, scale: int) -> pl.Series:
    scale = min(scale, max(MAX_DIGITS - whole, KEPT_PLACES))
    precision, column = min(whole + scale, MAX_DIGITS), []
    for number in numbers:
        column.append(coerced(number, precision, scale))
        if column[-1] is None and number is not None:
            raise QueryError(f"A result has over {MAX_DIGITS} digits. CAST a side to DOUBLE.")
    return pl.Series(column, dtype=pl.Decimal(precision, scale))


def to_whole(values: pl.Series, rounding: str) -> pl.Series:
    """Return whole numbers that keep the type's places, as CEIL and FLOOR do."""
    precision, scale = digits_of(values.dtype)
    numbers = (n and with_places(n, 0, rounding) for n in values.to_list())
    return _column(numbers, precision - scale + 1, scale)


def rounded(values: pl.Series, places: int | None) -> pl.Series:
    """Return the numbers with halves rounded up, also below zero."""
    precision, scale = digits_of(values.dtype)
    kept, whole = min(places or 0, scale), precision - scale + 1
    numbers = (
        n and with_places(n, kept, decimal.ROUND_HALF_UP if n > 0 else decimal.ROUND_HALF_DOWN)
        for n in values.to_list()
    )
    if places is not None:
        return _column(numbers, whole, scale)
    column = _column(numbers, whole, 0)
    return column.cast(pl.Int64) if whole < digits_of(pl.Int64())[0] else column
