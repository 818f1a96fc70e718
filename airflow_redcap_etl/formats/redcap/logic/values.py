"""A column of values in REDCap's logic, where the same value is text, a number and a truth."""

import math
import operator
from collections.abc import Callable
from functools import cached_property, lru_cache

import polars as pl

from airflow_redcap_etl.formats.redcap.logic import syntax
from airflow_redcap_etl.formats.redcap.masks import is_present, is_true

_Operation = Callable[[pl.Series, pl.Series], pl.Series]
_ORDERS: dict[str, _Operation] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC: dict[str, _Operation] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": lambda a, b: a.abs() % b.abs() * a.sign(),  # the remainder has the dividend's sign
    "^": operator.pow,
}


class UnsupportedLogicError(Exception):
    """The logic cannot be evaluated. The message completes a sentence that starts with "It"."""


class Values:
    """Wraps text with no nulls, numbers in which null is blank, or booleans with no nulls."""

    def __init__(
        self, series: pl.Series, missing_codes: tuple[str, ...] = (), decimal_comma: bool = False
    ) -> None:
        self._series = _finite(series) if series.dtype == pl.Float64 else series
        self._missing_codes = missing_codes
        self._decimal_comma = decimal_comma

    @cached_property
    def text(self) -> pl.Series:
        if self._series.dtype == pl.String:
            return self._series
        return self.number.cast(pl.String).str.strip_suffix(".0").fill_null("")

    @cached_property
    def number(self) -> pl.Series:
        """Return the values as numbers, with null for what is not one."""
        if self._series.dtype != pl.String:
            return self._series.cast(pl.Float64)
        text = self._series
        if self._decimal_comma:
            text = text.str.replace(",", ".", literal=True)
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.null_count() > (text == "").sum():  # so the plain case does not pay for it
            numbers = text.str.strip_chars().cast(pl.Float64, strict=False)
        return _finite(numbers)

    def equals(self, constant: str) -> pl.Series:
        """Return what ``compare`` would for "=", in a fraction of the time."""
        as_text = self.text == constant
        if (number := _number_of(constant)) is None:
            return as_text
        by_value = self.number == number
        return as_text if by_value.sum() == as_text.sum() else is_true(by_value)

    @cached_property
    def is_missing_code(self) -> pl.Series:
        return self.text.is_in(self._missing_codes)

    @cached_property
    def quantity(self) -> pl.Series:
        """Return the numbers to calculate with, among which a code such as -999 does not count."""
        return self.number.set(self.is_missing_code, None) if self._missing_codes else self.number

    @cached_property
    def truth(self) -> pl.Series:
        if self._series.dtype == pl.Boolean:
            return self._series
        return (self.text != "") & self.number.ne_missing(0)

    @cached_property
    def is_word(self) -> pl.Series:
        """Return where a value is text that sorts by its letters, as a date does."""
        found = (self.text != "") & ~is_present(self.number)
        return found & ~self.is_missing_code if self._missing_codes else found


def _finite(numbers: pl.Series) -> pl.Series:
    if math.isfinite(numbers.sum()):
        return numbers
    return numbers.set(~numbers.is_finite().fill_null(True), None)


@lru_cache(maxsize=1000)
def _number_of(text: str) -> float | None:
    number: float | None = Values(pl.Series([text])).number.item()
    return number


def compare(symbol: syntax.ComparisonOperator, left: Values, right: Values) -> Values:
    """Compare two numbers by value, and other values as text.

    A blank equals only a blank. It is neither less nor more than anything, and nor is a number
    less or more than a word.
    """
    if symbol in _ORDERS:
        order = _ORDERS[symbol]
        by_letters = left.is_word & right.is_word & order(left.text, right.text)
        return Values(is_true(order(left.quantity, right.quantity)) | by_letters)
    equal = is_true(left.number == right.number) | (left.text == right.text)
    return Values(equal if symbol == "=" else ~equal)


def calculate(symbol: syntax.ArithmeticOperator, left: Values, right: Values) -> Values:
    """Return the result, which is blank if an operand is no number or there is no finite result."""
    return Values(_ARITHMETIC[symbol](left.quantity, right.quantity))
