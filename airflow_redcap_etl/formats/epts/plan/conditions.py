"""SQL-like conditions on a page's rows. They are parsed once and walked, never run as SQL."""

import operator
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import polars as pl
import sqlglot
from sqlglot import exp

from airflow_redcap_etl.config.binder import choice
from airflow_redcap_etl.core.errors import EtlError, suggestion
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.config.expressions import arguments_of
from airflow_redcap_etl.formats.epts.plan.keys import as_text
from airflow_redcap_etl.formats.epts.plan.scope import Scope, at
from airflow_redcap_etl.formats.epts.plan.sources import DataSources
from airflow_redcap_etl.formats.epts.plan.transformers import Transformers
from airflow_redcap_etl.formats.epts.plan.values import (
    NULL,
    TYPES,
    Compute,
    Value,
    constant,
    evaluated,
    every,
)

Compare = Callable[[Any, Any], Any]
_FIELDS = {"applyCondition": "apply_condition", "srcObjectCondition": "src_object_condition"}
_CHECK = re.compile(r"ETL_CONF_CHECK\s*\(([^()]*)\)")
_CHECKS = ("EXISTS", "DOES_NOT_EXIST", "HAS_FIELD", "COUNT_FIELDS", "COUNT_RECORDS")
_COMPARISONS: dict[type, Compare] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
}
_NUMERIC = ("boolean", "integer", "bits", "decimal", "float")


def compared(left: Value, compare: Compare, right: Value) -> Compute:
    """Compare as numbers where one side is a number and both look it, and otherwise as text."""
    kinds = {left.type.kind, right.type.kind}

    def text(values: pl.Series) -> pl.Series:
        texts = as_text(values)
        if "boolean" in kinds:
            return texts.replace({"true": "1", "false": "0"})
        if kinds & {"date", "datetime"}:  # a day equals its midnight
            return texts.str.replace("T", " ").str.replace(r" 00:00:00(\.0+)?$", "")
        return texts

    def compute(rows: pl.DataFrame) -> pl.Series:
        sides = left.compute(rows), right.compute(rows)
        one, other = map(text, sides)
        found: pl.Series = compare(one, other)
        if kinds & set(_NUMERIC) or any(side.dtype.is_numeric() for side in sides):
            for dtype in (pl.Float64, pl.Int64):  # long numbers do not survive a double
                exact = compare(one.cast(dtype, strict=False), other.cast(dtype, strict=False))
                found = exact.fill_null(found)
        return found

    return compute


class Condition:
    """A condition that holds for a row only if it is true, and not if it is false or NULL."""

    def __init__(self, scope: Scope, sources: DataSources, node: model.Node, key: str) -> None:
        text = getattr(node, _FIELDS[key])
        self.sources, self._values = sources, Transformers(scope, sources, node, key)
        self._counts: dict[str, Value] = {}
        with at(node, key):
            try:
                tree = sqlglot.parse_one(_CHECK.sub(self._check, text or "TRUE"), "mysql")
            except (sqlglot.errors.SqlglotError, RecursionError):
                raise EtlError("This is not a condition.", "Write source.column = 1.") from None
            self._truth = self._walk(tree)

    @property
    def is_never(self) -> bool:
        return self._truth is False

    def __call__(self, rows: pl.DataFrame) -> pl.Series:
        return _computed(self._truth)(rows).fill_null(False)

    def _check(self, found: re.Match[str]) -> str:
        """Return what an ETL_CONF_CHECK stands for."""
        pairs = (each.partition(":") for each in arguments_of(found[1]))
        given = {name.strip(): value.strip() for name, _, value in pairs}
        operation = choice(given.get("operation", "").upper(), _CHECKS)
        if set(given) - {"operation"} != {"conf", *["field"] * (operation == "HAS_FIELD")}:
            cause = "ETL_CONF_CHECK takes a conf, an operation and, for HAS_FIELD, a field."
            raise EtlError(cause, "Write each as name:value.")
        if not (source := self.sources.named(given["conf"])):
            return "0" if operation.startswith("COUNT") else str(operation == "DOES_NOT_EXIST")
        if operation == "COUNT_RECORDS":
            has_row = pl.any_horizontal(pl.col(c.use()).is_not_null() for c in source.columns)
            name = f"_etl_count_{len(self._counts)}"
            self._counts[name] = Value(evaluated(has_row.cast(pl.Int64)), TYPES["long"])
            return name
        if operation == "COUNT_FIELDS":
            return str(len(source.fields))
        has_field = operation == "HAS_FIELD" and source.column(given["field"]) is not None
        return str(has_field or operation == "EXISTS")

    def _walk(self, node: exp.Expr) -> bool | Compute:
        """Return its truth. Parts that cannot matter are not read, so may name absent columns."""
        match node:
            case exp.Paren():
                return self._walk(node.this)
            case exp.Boolean():
                return bool(node.this)
            case exp.Not():
                inner = self._walk(node.this)
                return not inner if isinstance(inner, bool) else _negated(inner)
            case exp.And() | exp.Or():
                decisive, parts = isinstance(node, exp.Or), []
                for part in node.flatten():
                    if (truth := self._walk(part)) is decisive:
                        return decisive
                    parts.append(_computed(truth))
                return _joined(operator.or_ if decisive else operator.and_, parts)
        test = self._test(node)
        return _negated(test) if node.args.get("negate") else test

    def _test(self, node: exp.Expr) -> Compute:
        if not isinstance(node, exp.Predicate):
            return compared(self._operand(node), operator.ne, constant(0, TYPES["boolean"]))
        left, right = self._operand(node.this), node.args.get("expression")
        if isinstance(right, exp.Null) and isinstance(node, exp.Is | exp.EQ | exp.NEQ):
            return lambda rows: left.compute(rows).is_null() != isinstance(node, exp.NEQ)
        if right and (compare := _COMPARISONS.get(type(node))):
            return compared(left, compare, self._operand(right))
        if isinstance(node, exp.In) and node.expressions:
            equals = [compared(left, operator.eq, self._operand(v)) for v in node.expressions]
            return _joined(operator.or_, equals)
        if isinstance(node, exp.Between):
            ends = ((operator.ge, node.args["low"]), (operator.le, node.args["high"]))
            return _joined(operator.and_, [compared(left, c, self._operand(v)) for c, v in ends])
        if isinstance(node, exp.Like) and isinstance(right, exp.Literal):
            letters = ({"%": ".*", "_": "."}.get(c, f"\\x{{{ord(c):x}}}") for c in right.name)
            pattern = f"(?s)^{''.join(letters)}$"
            return lambda rows: as_text(left.compute(rows)).str.contains(pattern)
        raise _unsupported(node)

    def _operand(self, node: exp.Expr) -> Value:
        match node:
            case exp.Paren():
                return self._operand(node.this)
            case exp.Null():
                return NULL
            case exp.Boolean():
                return constant(bool(node.this), TYPES["boolean"])
            case exp.Literal() if node.is_string:
                return constant(node.name)
            case exp.Literal() | exp.Neg() if node.is_number:
                return constant(node.sql(), TYPES["double"])
            case exp.Parameter():
                return self._values.operand(f"@{node.name}")
            case exp.Column() if node.table:
                return self._values.column(node.table, node.name)
            case exp.Column() if node.name in self._counts:
                return self._counts[node.name]
            case exp.Column():
                if columns := self.sources.having(node.name):
                    return Value.of(columns[0])
                fix = suggestion(node.name, self.sources.field_names) or "Put text in quotes."
                raise EtlError(f"No data source has a column '{node.name}'.", fix)
        raise _unsupported(node)


def _unsupported(node: exp.Expr) -> EtlError:
    fix = "Compare columns, parameters and constants, or compute the value in a data source."
    return EtlError(f"A condition cannot hold {node.sql('mysql')}.", fix)


def _computed(truth: bool | Compute) -> Compute:
    return (lambda rows: every(rows, truth)) if isinstance(truth, bool) else truth


def _negated(test: Compute) -> Compute:
    return lambda rows: ~test(rows)


def _joined(join: Compare, tests: list[Compute]) -> Compute:
    return lambda rows: reduce(join, (test(rows) for test in tests))
