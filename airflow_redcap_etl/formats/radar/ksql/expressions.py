"""Parses ksql's expressions and types."""

from decimal import Decimal

from airflow_redcap_etl.core.errors import suggestion
from airflow_redcap_etl.formats.radar.ksql.syntax import (
    MAX_DIGITS,
    Call,
    Cast,
    Expression,
    Lambda,
    Literal,
    Member,
    Name,
    Place,
    Type,
)
from airflow_redcap_etl.formats.radar.ksql.tokens import MAX_DEPTH, Tokens

RESERVED = frozenset(
    "AND AS BETWEEN BY CASE CREATE CROSS ELSE EMIT END FROM FULL GROUP HAVING IN INNER INSERT IS"  # noqa: SIM905
    " JOIN LEFT LIKE LIMIT NOT ON OR OUTER PARTITION RIGHT SELECT THEN WHEN WHERE WINDOW".split()
)
_SCALARS = {
    **{name: name for name in ("BOOLEAN", "INT", "BIGINT", "DOUBLE", "VARCHAR", "BYTES")},
    **{name: name for name in ("TIMESTAMP", "DATE", "TIME")},
    "INTEGER": "INT",
    "STRING": "VARCHAR",
}
_CONSTANTS = {"NULL": None, "TRUE": True, "FALSE": False}
_OR, _AND, _NOT, _COMPARE, _CONCAT, _ADD, _MULTIPLY, _SIGN = range(1, 9)
_PRECEDENCE = {
    "OR": _OR,
    "AND": _AND,
    **dict.fromkeys(("=", "<>", "!=", "<", "<=", ">", ">="), _COMPARE),
    **dict.fromkeys(("IS", "NOT", "LIKE", "IN", "BETWEEN"), _COMPARE),
    "||": _CONCAT,
    **dict.fromkeys("+-", _ADD),
    **dict.fromkeys("*/%", _MULTIPLY),
}
_SYNONYMS = {"!=": "<>", "||": "CONCAT"}
_TAKE_A_UNIT = ("TIMESTAMPADD", "TIMESTAMPSUB", "DATEADD", "DATESUB")


def parse_type(tokens: Tokens) -> Type:
    place, name = tokens.place, tokens.take("a type", "word")
    if name in _SCALARS:
        return Type(_SCALARS[name])
    if name == "DECIMAL":
        tokens.expect("(")
        sizes = tokens.listed(lambda: tokens.take("a number", "number"), ")")
        if len(sizes) != 2 or not all(size.isdigit() and len(size) < 3 for size in sizes):
            raise place.error("DECIMAL takes a precision and a scale.", "Write DECIMAL(10, 2).")
        precision, scale = map(int, sizes)
        if not max(scale, 1) <= precision <= MAX_DIGITS:
            fix = f"Give it 1 to {MAX_DIGITS} digits, and no more than that after the point."
            raise place.error(f"DECIMAL({precision}, {scale}) is not supported.", fix)
        return Type(name, digits=(precision, scale))
    if name not in ("ARRAY", "MAP", "STRUCT"):
        known = [*_SCALARS, "DECIMAL", "ARRAY", "MAP", "STRUCT"]
        raise place.error(f"There is no type {name}.", suggestion(name, known))
    tokens.expect("<")
    with tokens.nested():
        if name == "STRUCT":
            fields = tokens.listed(lambda: (tokens.name(), parse_type(tokens)))
            if len(dict(fields)) < len(fields):
                raise place.error("The STRUCT has two fields of one name.", "Rename one.")
            parsed = Type(name, fields=fields)
        else:
            if name == "MAP":
                if parse_type(tokens).name != "VARCHAR":
                    raise place.error("A MAP's keys must be VARCHAR, as they are in Avro.")
                tokens.expect(",")
            parsed = Type(name, parse_type(tokens))
    tokens.expect(">")
    return parsed


def parse_expression(tokens: Tokens, above: int = 0) -> Expression:
    """Read on for as long as the operators bind more tightly than ``above``."""
    with tokens.nested():
        left = _operand(tokens)
        while left.depth <= MAX_DEPTH:
            if _PRECEDENCE.get(tokens.syntax(), 0) <= above:
                return left
            left = _operation(tokens, left)
    raise tokens.too_deep()


def _operation(tokens: Tokens, left: Expression) -> Expression:
    place, operator = tokens.place, tokens.syntax()
    if operator not in ("IS", "NOT", "LIKE", "IN", "BETWEEN"):
        tokens.advance()
        right = parse_expression(tokens, _PRECEDENCE[operator])
        return Call(place, (left, right), _SYNONYMS.get(operator, operator))
    is_test = tokens.accept("IS")
    is_negated = tokens.accept("NOT")
    name, others = _test(tokens) if is_test else _predicate(tokens)
    call = Call(place, (left, *others), name)
    return Call(place, (call,), "NOT") if is_negated else call


def _test(tokens: Tokens) -> tuple[str, tuple[Expression, ...]]:
    if tokens.accept("DISTINCT FROM"):
        return "IS DISTINCT FROM", (parse_expression(tokens, _COMPARE),)
    tokens.expect("NULL")
    return "IS NULL", ()


def _predicate(tokens: Tokens) -> tuple[str, tuple[Expression, ...]]:
    if tokens.accept("IN ("):
        return "IN", tokens.listed(lambda: parse_expression(tokens), ")")
    if tokens.accept("BETWEEN"):
        low = parse_expression(tokens, _COMPARE)
        tokens.expect("AND")
        return "BETWEEN", (low, parse_expression(tokens, _COMPARE))
    if not tokens.accept("LIKE"):
        raise tokens.unexpected("LIKE, BETWEEN or IN (...)")
    pattern = parse_expression(tokens, _COMPARE)
    return "LIKE", (pattern, _primary(tokens)) if tokens.accept("ESCAPE") else (pattern,)


def _operand(tokens: Tokens) -> Expression:
    place = tokens.place
    if tokens.accept("NOT"):
        return Call(place, (parse_expression(tokens, _NOT),), "NOT")
    if tokens.accept("+"):
        return parse_expression(tokens, _SIGN)
    if tokens.accept("-"):
        signed = parse_expression(tokens, _SIGN)
        if isinstance(signed, Literal) and isinstance(signed.value, Decimal):
            return Literal(place, (), signed.value.copy_negate())
        if isinstance(signed, Literal) and type(signed.value) in (int, float):
            return Literal(place, (), -signed.value)  # type: ignore[operator]
        return Call(place, (Literal(place, (), 0), signed), "-")
    value = _primary(tokens)
    while value.depth <= MAX_DEPTH:
        if tokens.accept("->"):
            value = Member(tokens.place, (value,), tokens.name())
        elif tokens.accept("["):
            value = Call(place, (value, parse_expression(tokens)), "[]")
            tokens.expect("]")
        else:
            break
    return value


def _primary(tokens: Tokens) -> Expression:
    place, kind = tokens.place, tokens.peek().kind
    if kind == "text":
        return Literal(place, (), tokens.advance().text)
    if kind == "number":
        return _number(place, tokens.advance().text)
    if tokens.syntax() in _CONSTANTS:
        return Literal(place, (), _CONSTANTS[tokens.advance().text])
    if tokens.accept("("):
        inner = parse_expression(tokens)
        tokens.expect(")")
        return inner
    if tokens.accept("CASE"):
        return _case(tokens, place)
    if tokens.accept("CAST ("):
        value = parse_expression(tokens)
        tokens.expect("AS")
        cast = Cast(place, (value,), parse_type(tokens))
        tokens.expect(")")
        return cast
    if tokens.accept("ARRAY ["):
        return Call(place, tokens.listed(lambda: parse_expression(tokens), "]"), "ARRAY")
    if kind not in ("word", "quoted") or tokens.syntax() in RESERVED:
        raise tokens.unexpected("a value")
    name = tokens.name()
    if tokens.accept("("):
        return Call(place, _arguments(tokens, name), name)
    return Name(place, (), tokens.name(), name) if tokens.accept(".") else Name(place, (), name)


def _number(place: Place, text: str) -> Literal:
    if not text.isdigit():
        is_exact = "E" not in text and len(text) <= MAX_DIGITS + 1  # 1.5 is a DECIMAL, 1.5E0 not
        return Literal(place, (), Decimal(text) if is_exact else float(text))
    if len(text) > 19 or int(text) >= 2**63:
        raise place.error("This number does not fit a BIGINT.", "Write it as a DOUBLE, like 1e20.")
    return Literal(place, (), int(text))


def _case(tokens: Tokens, place: Place) -> Call:
    """Read a CASE, whose parts are each condition and its result, then the default."""
    subject = None if tokens.sees("WHEN") else parse_expression(tokens)
    parts: list[Expression] = []
    while not parts or tokens.sees("WHEN"):
        tokens.expect("WHEN")
        test = parse_expression(tokens)
        tokens.expect("THEN")
        condition = Call(test.place, (subject, test), "=") if subject else test
        parts += [condition, parse_expression(tokens)]
    otherwise = parse_expression(tokens) if tokens.accept("ELSE") else Literal(place, (), None)
    tokens.expect("END")
    return Call(place, (*parts, otherwise), "CASE")


def _arguments(tokens: Tokens, function: str) -> tuple[Expression, ...]:
    def pair() -> tuple[Expression, Expression]:
        is_map = function == "MAP"
        key = parse_expression(tokens) if is_map else Literal(tokens.place, (), tokens.name())
        tokens.expect(":=")
        return key, parse_expression(tokens)

    if function in ("MAP", "STRUCT"):
        return sum(tokens.listed(pair, ")"), ())
    if tokens.accept("* )"):  # so that COUNT(*) is refused as an aggregate
        return ()
    unit: tuple[Expression, ...] = ()
    if function in _TAKE_A_UNIT:
        unit = (Literal(tokens.place, (), tokens.take("a unit such as HOURS", "word")),)
        tokens.expect(",")
    return unit + tokens.listed(lambda: _argument(tokens), ")")


def _argument(tokens: Tokens) -> Expression:
    place = tokens.place
    parameters: tuple[str, ...] = ()
    if tokens.syntax(1) == "=>":
        parameters = (tokens.name(),)
    elif tokens.sees("(") and (tokens.syntax(2) == "," or tokens.syntax(3) == "=>"):
        tokens.advance()
        parameters = tokens.listed(tokens.name, ")")
    if not parameters:
        return parse_expression(tokens)
    tokens.expect("=>")
    return Lambda(place, (parse_expression(tokens),), parameters)
