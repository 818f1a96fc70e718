"""Evaluates branching logic on whole columns, to find where it hides a field."""

import operator
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial, reduce
from itertools import chain
from typing import Self

import polars as pl

from airflow_redcap_etl.formats.redcap.logic import functions, syntax
from airflow_redcap_etl.formats.redcap.logic.parser import LogicSyntaxError, parse_logic
from airflow_redcap_etl.formats.redcap.logic.values import (
    UnsupportedLogicError,
    Values,
    calculate,
    compare,
)
from airflow_redcap_etl.formats.redcap.logic.variables import Cells, Variables
from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT, Project

# Logic that reads the clock would change a record's rows while the record stays the same.
_CLOCK = ("today", "now")
_Outcome = pl.Series | str | None  # where it hides, why that is not known, or None if it is blank


class Branching:
    """A project's branching logic. Logic that cannot be evaluated hides nothing.

    ``logic`` has each field's logic as the dictionary gives it. ``exported`` names the columns that
    the token gets, since one that it does not get would be mistaken for a blank.
    """

    def __init__(
        self, project: Project, logic: Mapping[str, str], exported: Collection[str]
    ) -> None:
        self._project = project
        self._exported = {*exported, project.record_id, EVENT, INSTRUMENT, INSTANCE}
        self._logic: dict[str, dict[str, str]] = defaultdict(dict)  # by form and field
        for name, text in logic.items():
            if text and project.fields[name].columns:
                self._logic[project.fields[name].form][name] = text

    @classmethod
    def of(cls, project: Project, exported: Collection[str]) -> Self:
        """Return the logic that the project's own dictionary has."""
        return cls(project, {name: f.branching for name, f in project.fields.items()}, exported)

    def hidden(self, cells: Cells, form: str, rows: pl.Series) -> dict[str, pl.Series]:
        """Return, by field, whether it is hidden in each of these rows, which hold its form.

        A field that nothing can hide is left out.
        """
        found = self._outcomes(cells, form, rows)
        return {name: each for name, each in found if isinstance(each, pl.Series)}

    def unevaluated(self) -> dict[str, str]:
        """Return, by field, a sentence that says why. Obstacles do not depend on the rows."""
        cells = _NoCells()
        found = (self._outcomes(cells, form, cells.rows["row"]) for form in list(self._logic))
        return {name: each for name, each in chain(*found) if isinstance(each, str)}

    def _outcomes(self, cells: Cells, form: str, rows: pl.Series) -> list[tuple[str, _Outcome]]:
        if not (logic := self._logic.get(form)):
            return []
        variables = Variables(self._project, cells, self._exported, form, rows)
        outcomes = {text: _outcome(text, variables) for text in set(logic.values())}
        return [(name, outcomes[text]) for name, text in logic.items()]


class _NoCells:
    def __init__(self) -> None:
        self.rows = pl.DataFrame(schema=dict.fromkeys(("row", "record"), pl.get_index_type()))

    def read(self, names: Sequence[str], rows: pl.Series) -> dict[str, pl.Series]:
        return dict.fromkeys(names, pl.Series([], dtype=pl.String))


@lru_cache(maxsize=10_000)  # each chunk of records needs the same trees
def _tree(text: str) -> syntax.Expression | None:
    tree = parse_logic(text)
    nodes = syntax.walk(tree) if tree else ()
    if any(isinstance(node, syntax.Text) and node.text in _CLOCK for node in nodes):
        raise UnsupportedLogicError("depends on the day on which it is evaluated")
    return tree


def _outcome(text: str, variables: Variables) -> _Outcome:
    try:
        tree = _tree(text)
        return ~_evaluate(variables, tree).truth if tree else None
    except LogicSyntaxError:
        return "It is not written in REDCap's syntax for logic."
    except UnsupportedLogicError as error:
        return f"It {error}."
    except RecursionError:
        return "It is too long."


def _evaluate(variables: Variables, node: syntax.Expression) -> Values:
    evaluate = partial(_evaluate, variables)
    match node:
        case syntax.Text("NaN"):  # which is how older logic spells a blank calculation
            return variables.constant("")
        case syntax.Number(value) | syntax.Text(value):
            return variables.constant(value)
        case syntax.Boolean(truth):
            return variables.constant(truth)
        case syntax.FieldReference() | syntax.SmartVariable():
            return variables.read(node)
        case syntax.Not(operand):
            return Values(~evaluate(operand).truth)
        case syntax.Negative(operand):
            return Values(0.0 - evaluate(operand).quantity)
        case syntax.Logical(word, operands):
            join = operator.and_ if word == "and" else operator.or_
            return Values(reduce(join, (evaluate(operand).truth for operand in operands)))
        case syntax.Comparison("=" | "<>" as sign, left, syntax.Number(text) | syntax.Text(text)):
            equal = evaluate(left).equals("" if text == "NaN" else text)  # as nearly all logic does
            return Values(equal if sign == "=" else ~equal)
        case syntax.Comparison(comparison, left, right):
            return compare(comparison, evaluate(left), evaluate(right))
        case syntax.Arithmetic(symbol, left, right):
            return calculate(symbol, evaluate(left), evaluate(right))
        case syntax.Call():
            return functions.call(node, evaluate)
