"""Parses REDCap logic. Errors give a position and quote nothing, as logic may hold record ids."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple, cast

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.redcap.logic import syntax
from airflow_redcap_etl.formats.redcap.logic.syntax import (
    Expression,
    FieldReference,
    SmartVariable,
    Variable,
)

MAX_DEPTH = 50  # each level takes a dozen frames of Python's stack

_TOKEN = re.compile(
    r"(?P<skipped>\s+|(?://|#)[^\r\n]*|/\*[\s\S]*?\*/)"
    r"|(?P<variable>(?:\[[^\[\]]*\])+)"
    r"""|(?P<text>'[^']*'|"[^"]*")"""
    r"|(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<word>[A-Za-z_][A-Za-z0-9_]*)"
    r"|(?P<symbol><>|[<>!=]=|&&|\|\||[-+*/%^()<>=,!])"
)
_SYNONYMS = {"!=": "<>", "==": "=", "&&": "and", "||": "or", "!": "not"}
_FIELD = re.compile(r"(\w+)(?:\(([^()]+)\))?((?::[\w-]+)*)")
_SMART_VARIABLE = re.compile(r"([a-z]+(?:-[a-z]+)+)((?::[^:]*)*)")
_COMPARISONS = ("=", "<>", "<", "<=", ">", ">=")
_VARIABLE_FORMS = "Write [field], [checkbox(code)], [event][field] or [field][instance]."


class LogicSyntaxError(EtlError):
    def __init__(self, position: int, cause: str, fix: str) -> None:
        super().__init__(f"At character {position + 1} of the logic, {cause}.", fix)


class _Token(NamedTuple):
    kind: str
    text: str  # an operator or a word is in its usual spelling, in lower case
    position: int


def parse_logic(text: str) -> Expression | None:
    """Return the syntax tree, or None if the text holds only blanks and comments."""
    return _Parser(text).parse()


def with_plain_spaces(text: str) -> str:
    """Replace no-break spaces and the like, which pasting brings along, except within quotes."""
    return _TOKEN.sub(
        lambda token: re.sub(r"[^\S\t\r\n]", " ", token[0]) if token["skipped"] else token[0], text
    )


def _tokens(text: str) -> Iterator[_Token]:
    position = 0
    while position < len(text):
        if not (match := _TOKEN.match(text, position)):
            if text[position] in "'\"[":
                raise LogicSyntaxError(position, "a quote or bracket is never closed", "Close it.")
            fix = "Remove it. If it is a curly quote, type a straight one."
            raise LogicSyntaxError(position, "there is a character that has no meaning", fix)
        kind, written = match.lastgroup or "", match[0]
        if kind in ("word", "symbol"):
            written = _SYNONYMS.get(written, written.lower())
        if kind != "skipped":
            yield _Token(kind, written, position)
        position = match.end()
    yield _Token("end", "", position)


class _Parser:
    """Recursive descent, with a method for each level of precedence from the loosest down."""

    def __init__(self, text: str) -> None:
        self._tokens = _tokens(text)
        self._next = next(self._tokens)
        self._depth = 0

    def parse(self) -> Expression | None:
        if self._next.kind == "end":
            return None
        tree = self._or()
        if self._next.kind != "end":
            fix = "Join conditions with 'and' or 'or', and check the parentheses."
            raise self._error("an operator is missing or out of place", fix)
        return tree

    def _error(self, cause: str, fix: str) -> LogicSyntaxError:
        return LogicSyntaxError(self._next.position, cause, fix)

    def _advance(self) -> _Token:
        token, self._next = self._next, next(self._tokens, self._next)
        return token

    def _take(self, *texts: str) -> str | None:
        return self._advance().text if self._next.text in texts else None

    def _nested(self, parse: Callable[[], Expression]) -> Expression:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._error(f"the nesting is over {MAX_DEPTH} levels deep", "Simplify it.")
        node = parse()
        self._depth -= 1
        return node

    def _or(self) -> Expression:
        return self._logical("or", self._and)

    def _and(self) -> Expression:
        return self._logical("and", self._not)

    def _logical(self, word: Literal["and", "or"], operand: Callable[[], Expression]) -> Expression:
        operands = [operand()]
        while self._take(word):
            operands.append(operand())
        return syntax.Logical(word, tuple(operands)) if len(operands) > 1 else operands[0]

    def _not(self) -> Expression:
        return syntax.Not(self._nested(self._not)) if self._take("not") else self._comparison()

    def _comparison(self) -> Expression:
        left = self._sum()
        if not (operator := self._take(*_COMPARISONS)):
            return left
        return syntax.Comparison(cast(syntax.ComparisonOperator, operator), left, self._sum())

    def _sum(self) -> Expression:
        return self._arithmetic(("+", "-"), self._product)

    def _product(self) -> Expression:
        return self._arithmetic(("*", "/", "%"), self._signed)

    def _arithmetic(
        self, symbols: tuple[str, ...], operand: Callable[[], Expression]
    ) -> Expression:
        node = operand()
        while symbol := self._take(*symbols):
            node = syntax.Arithmetic(cast(syntax.ArithmeticOperator, symbol), node, operand())
        return node

    def _signed(self) -> Expression:
        if not (sign := self._take("-", "+")):
            return self._power()
        operand = self._nested(self._signed)
        if sign == "+":
            return operand
        if isinstance(operand, syntax.Number) and not operand.text.startswith("-"):
            return syntax.Number(f"-{operand.text}")
        return syntax.Negative(operand)

    def _power(self) -> Expression:
        base = self._value()
        return syntax.Arithmetic("^", base, self._nested(self._signed)) if self._take("^") else base

    def _value(self) -> Expression:
        if self._take("("):
            inner = self._nested(self._or)
            self._close()
            return inner
        if self._next.kind in ("symbol", "end") or self._next.text in ("and", "or"):
            raise self._error("a value is missing", "Give a [field], a number or text in quotes.")
        token = self._advance()
        if token.kind == "number":
            return syntax.Number(token.text)
        if token.kind == "text":
            return syntax.Text(token.text[1:-1])
        if token.kind == "variable":
            return _variable(token)
        if token.text in ("true", "false"):
            return syntax.Boolean(token.text == "true")
        if self._take("("):
            return syntax.Call(token.text, self._arguments())
        fix = "Put a field's name in square brackets, and text in quotes."
        raise LogicSyntaxError(token.position, "a word stands alone", fix)

    def _arguments(self) -> tuple[Expression, ...]:
        if self._take(")"):
            return ()
        arguments = [self._nested(self._or)]
        while self._take(","):
            arguments.append(self._nested(self._or))
        self._close()
        return tuple(arguments)

    def _close(self) -> None:
        if not self._take(")"):
            raise self._error("a ')' or an operator is missing", "Check the parentheses.")


def _variable(token: _Token) -> Variable:
    """Read one to three pairs of brackets: an event, the variable itself and an instance."""
    malformed = LogicSyntaxError(token.position, "the brackets hold no variable", _VARIABLE_FORMS)

    def one(text: str) -> Variable:
        if smart := _SMART_VARIABLE.fullmatch(text):
            return SmartVariable(smart[1], tuple(smart[2].split(":")[1:]))
        if field := _FIELD.fullmatch(text):
            return FieldReference(field[1], field[2], tuple(field[3].split(":")[1:]))
        raise malformed

    parts = token.text[1:-1].split("][")
    instance: int | SmartVariable | None = None
    if len(parts) > 1 and re.fullmatch(r"[0-9]{1,9}", parts[-1]):
        instance = int(parts.pop())
    elif len(parts) > 1 and re.fullmatch(r"[a-z]+-instance", parts[-1]):
        instance = SmartVariable(parts.pop())
    event: str | SmartVariable | None = None
    if len(parts) == 2:
        prefix = parts.pop(0)
        event = SmartVariable(prefix) if _SMART_VARIABLE.fullmatch(prefix) else prefix
    if len(parts) > 1:
        raise malformed
    return replace(one(parts[0]), event=event, instance=instance)
