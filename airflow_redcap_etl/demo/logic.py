"""Applies ``filterLogic`` to rows as REDCap does, which is without checking it."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from airflow_redcap_etl.demo.messages import Refused
from airflow_redcap_etl.demo.project import Place, Project, checkbox_column
from airflow_redcap_etl.formats.redcap.logic import LogicSyntaxError, parse_logic, syntax

Rows = Mapping[Place, Mapping[str, str]]  # one record's cells, with its smart variables
Value = str | float | bool

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
TEXT_TESTS: dict[str, Callable[[str, str], bool]] = {
    "contains": operator.contains,
    "not_contain": lambda text, part: part not in text,
    "starts_with": str.startswith,
    "ends_with": str.endswith,
}


def compile_filter(project: Project, logic: str) -> Callable[[Rows, Place], bool]:
    """Return a test of rows. Logic without a variable passes all, and with an unknown name none."""
    try:
        tree = parse_logic(logic) if "[" in logic else None
    except LogicSyntaxError as error:
        raise Refused(str(error)) from None
    nodes = list(syntax.walk(tree)) if tree else []
    if tree is None or not any(isinstance(node, syntax.Variable) for node in nodes):
        return lambda rows, place: True
    known = {(project.id_field, ""), *((c.field, c.choice) for c in project.columns())}
    for node in nodes:
        if isinstance(node, syntax.FieldReference) and (
            (node.name, node.code or "") not in known
            or (isinstance(node.event, str) and node.event not in project.events)
        ):
            return lambda rows, place: False
    return lambda rows, place: _is_true(_evaluate(tree, rows, place))


def _evaluate(node: syntax.Expression, rows: Rows, place: Place) -> Value:
    def value(operand: syntax.Expression) -> Value:
        return _evaluate(operand, rows, place)

    match node:
        case syntax.Number(text) | syntax.Text(text):
            return text
        case syntax.Boolean(truth):
            return truth
        case syntax.SmartVariable(name, (), None, None) if name in rows[place]:
            return rows[place][name]
        case syntax.FieldReference(_, _, (), str() | None, int() | None):
            return _cell(node, rows, place)
        case syntax.Not(operand):
            return not _is_true(value(operand))
        case syntax.Logical(word, operands):
            return (all if word == "and" else any)(map(_is_true, map(value, operands)))
        case syntax.Comparison(symbol, left, right):
            return _compare(symbol, value(left), value(right))
        case syntax.Arithmetic(symbol, left, right) if symbol in ARITHMETIC:
            a, b = _number(value(left)), _number(value(right))
            return "" if a is None or b is None else float(ARITHMETIC[symbol](a, b))
        case syntax.Call("if", (condition, then, otherwise)):
            return value(then if _is_true(value(condition)) else otherwise)
        case syntax.Call(name, (whole, part)) if name in TEXT_TESTS:
            return TEXT_TESTS[name](str(value(whole)).lower(), str(value(part)).lower())
    raise Refused("This server evaluates only a part of the logic that REDCap does")


def _cell(field: syntax.FieldReference, rows: Rows, here: Place) -> str:
    """Read the row itself or, for a field of another form, the event's first row that has it."""
    column = checkbox_column(field.name, field.code) if field.code else field.name
    for place in (here, *rows):
        is_wanted = place.event == (field.event or here.event)
        if field.instance:
            is_wanted &= (place.instance or 1) == field.instance
        else:
            is_wanted &= place == here or not place.instrument
        if is_wanted and column in rows[place]:
            return rows[place][column]
    return ""


def _number(value: Value) -> float | None:
    try:
        return float(value)
    except ValueError:
        return None


def _is_true(value: Value) -> bool:
    return value != "" and _number(value) != 0


def _compare(symbol: str, left: Value, right: Value) -> bool:
    numbers = _number(left), _number(right)
    if None not in numbers:
        return COMPARISONS[symbol](*numbers)
    is_blank_ordered = "" in (left, right) and symbol not in ("=", "<>")
    return not is_blank_ordered and COMPARISONS[symbol](str(left), str(right))
