"""exp4j's expressions over columns. They are parsed and walked, never run as code."""

import ast
import math
import operator
import re
from collections.abc import Callable

import polars as pl

from airflow_redcap_etl.core.errors import EtlError, suggestion

MAX_LENGTH = 500
# A number, or what becomes one when its parameters are written out, such as @year@month.
_OPERAND = re.compile(r"(?<![\w.])(?:@[^\W\d]\w*|[0-9.]+(?:[eE][+-]?[0-9]+)?)++")
_CONSTANTS = {"pi": math.pi, "e": math.e}


_OPERATORS: dict[type, Callable[..., pl.Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: lambda a, b: a.abs() % b.abs() * a.sign(),  # as in Java, the dividend's sign
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SAME_IN_POLARS = "abs ceil floor sqrt cbrt exp log log10 log1p sin cos tan cot sinh cosh tanh"
_FUNCTIONS: dict[str, Callable[..., pl.Expr]] = {
    **{name: operator.methodcaller(name) for name in _SAME_IN_POLARS.split()},
    **{f"a{name}": operator.methodcaller(f"arc{name}") for name in ("sin", "cos", "tan")},
    "signum": pl.Expr.sign,
    "log2": lambda value: value.log(2),
    "expm1": lambda value: value.exp() - 1,
    "pow": operator.pow,
}


def arithmetic(text: str, operand: Callable[[str], pl.Expr]) -> pl.Expr:
    """Parse an expression. ``operand`` gives the value of a run of digits and parameters."""
    operands: dict[str, pl.Expr] = {name: pl.lit(value) for name, value in _CONSTANTS.items()}
    wrong = EtlError("This is not an arithmetic expression.", "Use + - * / % ^ and brackets.")

    def name_operand(found: re.Match[str]) -> str:
        name = f"_{len(operands)}"
        operands[name] = operand(found[0])
        return f" {name} "

    def walk(node: ast.expr) -> pl.Expr:
        match node:
            case ast.Name(name) if name in operands:
                return operands[name]
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](walk(left), walk(right))
            case ast.UnaryOp(unary, value) if type(unary) in _OPERATORS:
                return _OPERATORS[type(unary)](walk(value))
            case ast.Call(ast.Name(name), values, []):
                if name not in _FUNCTIONS:
                    raise EtlError(f"There is no function '{name}'.", suggestion(name, _FUNCTIONS))
                if len(values) == (2 if name == "pow" else 1):
                    return _FUNCTIONS[name](*map(walk, values))
        raise wrong

    if len(text) > MAX_LENGTH:
        raise EtlError(f"The expression is over {MAX_LENGTH} characters long.", "Use a query.")
    if "#" in text:
        raise wrong
    spelled = _OPERAND.sub(name_operand, text).translate(str.maketrans("[]{}\n", "()() "))
    try:
        return walk(ast.parse(spelled.replace("^", "**").strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise wrong from None
