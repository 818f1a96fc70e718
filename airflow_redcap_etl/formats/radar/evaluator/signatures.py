"""How a function says what it takes, and the check of a call against that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import polars as pl

from airflow_redcap_etl.core.errors import counted
from airflow_redcap_etl.formats.radar.evaluator.types import (
    NUMBERS,
    SCALARS,
    QueryError,
    computed,
    kind_of,
)
from airflow_redcap_etl.formats.radar.ksql.syntax import Call, Literal

_ACCEPTED = {
    "number": NUMBERS,
    "integer": NUMBERS[:2],
    "text": ("VARCHAR",),
    "collection": ("ARRAY", "MAP"),
    **{kind.lower(): (kind,) for kind in ("BOOLEAN", "TIMESTAMP", "DATE", "ARRAY", "MAP")},
}


class Function(NamedTuple):
    """``takes`` has a word per parameter, such as ``text``, ``number`` or ``any``.

    After a word, ``!`` asks for a constant, which arrives as a Python value and not as a series;
    ``?`` makes the parameter optional, and ``*`` lets it repeat.
    """

    takes: str
    compute: Callable[..., pl.Series | pl.Expr]

    def apply(self, call: Call, arguments: list[pl.Series]) -> pl.Series:
        words = self.takes.split()
        least = sum(word[-1] not in "?*" for word in words)
        if words[-1].endswith("*"):
            words += words[-1:] * (len(arguments) - len(words))
        if not least <= len(arguments) <= len(words):
            raise QueryError(f"{call.name} cannot take {counted(len(arguments), 'argument')}.")
        checked = [_checked(call, n, words[n], value) for n, value in enumerate(arguments)]
        return computed(self.compute(*checked))


def _checked(call: Call, number: int, word: str, value: pl.Series) -> Any:
    accepted, kind = _ACCEPTED.get(word.rstrip("!?*")), kind_of(value.dtype)
    which = f"Argument {number + 1} of {call.name}"
    if accepted and kind == "NULL" and accepted[0] in SCALARS and "!" not in word:
        return value.cast(SCALARS[accepted[0]])
    if accepted and kind not in accepted:
        raise QueryError(f"{which} must be {' or '.join(accepted)}, not {kind}.")
    if "!" not in word:
        return value
    if not isinstance(written := call.parts[number], Literal):
        raise QueryError(f"{which} must be a constant.")
    return written.value
