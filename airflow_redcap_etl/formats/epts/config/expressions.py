"""Parses calls such as ``MAPPING_TRANSFORMER(codes, old, new, input:code)`` into their parts."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from airflow_redcap_etl.config.binder import choice
from airflow_redcap_etl.core.errors import EtlError, counted, suggestion

MAX_NESTING = 40
PACKAGE = "org.openmrs.module.epts.etl."
Kind = Literal[
    "simple", "arithmetic", "string", "mapping", "sql", "coalesce", "function", "null", "date",
    "uuid", "parent", "parent_with_defaults",
]  # fmt: skip
ON_DEMAND = ("uuid", "parent", "parent_with_defaults")
# Each transformer's short name, then its Java classes.
_NAMES: dict[Kind, str] = {
    "simple": "SIMPLE_VALUE_TRANSFORMER SimpleValueTransformer SimpleValueTranformer"
    " DEFAULT_TRANSFORMER DefaultFieldTransformer",
    "arithmetic": "ARITHMETIC_TRANSFORMER ArithmeticFieldTransformer",
    "string": "STRING_TRANSFORMER StringTranformer StringTransformer",
    "mapping": "MAPPING_TRANSFORMER MappingFieldTransformer",
    "sql": "FAST_SQL_TRANSFORMER FastSqlFieldTransformer",
    "coalesce": "COALESCE_TRANSFORMER CoalesceFieldTransformer",
    "function": "FUNCTION_TRANSFORMER FunctionTransformer",
    "null": "NULL_VALUE_TRANSFORMER NullValueTransformer",
    "date": "DATE_TRANSFORMER DateFieldTransformer",
    "uuid": "UUID_ON_DEMAND_TRANSFORMER UuidOnDemanTransformer",
    "parent": "PARENT_ON_DEMAND_TRANSFORMER ParentOnDemandLoadTransformer",
    "parent_with_defaults": "PARENT_ON_DEMAND_LOAD_WITH_DEFAULTS_TRANSFORMER"
    " ParentOnDemandLoadWithDefaultsTransformer DEFAULT_PARENT_ON_DEMAND_TRANSFORMER",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_ON_FAILURE = "ABORT_PROCESS MARK_RECORD_AS_FAILED SET_TO_NULL"


class _Signature(NamedTuple):
    positional: range
    named: dict[str, str]  # each name, with its choices if it has any
    required: str = ""
    takes_others: bool = False


_PARENT = _Signature(
    range(1, 2),
    {
        "unmapped_field_behavior": "ABORT_PROCESS IGNORE USE_DEFAULT",
        "mapping_resolution_strategy": "MANUAL_ONLY AUTO_ONLY MANUAL_THEN_AUTO"
        " MANUAL_WITH_DEFAULTS",
        "auto_increment_handling_type": "AS_SCHEMA_DEFINED IGNORE_SCHEMA_DEFINITION",
    },
    takes_others=True,
)
_SIGNATURES: dict[Kind, _Signature] = {
    "simple": _Signature(range(1), {"input": ""}),
    "arithmetic": _Signature(range(2), {"input": ""}),
    "string": _Signature(
        range(2),
        {"input": "", "null_operand_behavior": f"{_ON_FAILURE} USE_EMPTY_STRING RETURN_NULL"},
    ),
    "mapping": _Signature(
        range(3, 4), {"input": "", "extra_condition": "", "on_missing": f"{_ON_FAILURE} USE_INPUT"}
    ),
    "sql": _Signature(range(2), {"query": "", "name": ""}),
    "coalesce": _Signature(range(1, 1000), {}),
    "function": _Signature(
        range(1), {"input": "", "type": "TO_STRING EMPTY_STRING SPACE NEW_LINE TAB"}, "type"
    ),
    "null": _Signature(range(1), {}),
    "date": _Signature(
        range(1),
        dict.fromkeys(("input", "input_format", "output_format", "amount"), "")
        | {"operation": "PARSE FORMAT ADD SUBTRACT NOW START_OF_DAY END_OF_DAY"}
        | {"unit": "DAYS MONTHS YEARS HOURS MINUTES SECONDS", "on_invalid": _ON_FAILURE},
        "operation",
    ),
    "uuid": _Signature(range(1), {}, "table_name lookup_condition", takes_others=True),
    "parent": _PARENT,
    "parent_with_defaults": _PARENT,
}
# An apostrophe within a word, as in O'Brien, opens no quote.
_TOKEN = re.compile(r"""\\.|(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[(),]""", re.DOTALL)
_HEAD = re.compile(r"\s*(?P<name>[\w.]+)\s*(?:(?P<opening>\()|\Z)")
_NAMED = re.compile(r"(?P<name>[^\W\d]\w*)\s*:(?!:)(?P<value>.*)", re.DOTALL)
_METHOD = re.compile(r"\s*\.\s*(\w+)\s*\(")
_UNCLOSED = ("A bracket is never closed.", "Close it, or put it in quotes if it is text.")


class Call(NamedTuple):
    kind: Kind
    positional: list[str]
    named: dict[str, str]
    has_brackets: bool  # without them it is the older spelling, which works on the field's value


class Chain(NamedTuple):
    """A value and the Java String methods that are applied to it in turn."""

    start: str
    methods: list[tuple[str, list[str]]]


def closing(text: str, opening: int) -> int:
    """Return the position of the bracket that closes the one at ``opening``."""
    depth = 0
    for token in _TOKEN.finditer(text, opening):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth > MAX_NESTING:
            raise EtlError(f"The brackets nest over {MAX_NESTING} levels deep.", "Use a query.")
        if not depth:
            return token.start()
    raise EtlError(*_UNCLOSED)


def arguments_of(text: str) -> Iterator[str]:
    """Yield the parts between the commas that are outside all brackets and quotes."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if token[0] == "," and not depth:
            yield text[start : token.start()].strip()
            start = token.end()
    if text.strip():
        yield text[start:].strip()


def kind_of(name: str) -> Kind | None:
    """Return which of epts-etl's own transformers a short name or a class stands for."""
    package, _, own = name.rpartition(".")
    return _KINDS.get(own) if not package or name.startswith(PACKAGE) else None


def parse_call(text: str, may_be_bare: bool = False) -> Call | None:
    """Return the call that this text is, or None if it is a value or another class."""
    if not (head := _HEAD.match(text)) or not (head["opening"] or may_be_bare):
        return None
    if not (kind := kind_of(head["name"])):
        if re.fullmatch(r"[A-Z_]+_TRANSFORMER", head["name"]) and head["opening"]:
            cause = f"There is no transformer {head['name']}."
            raise EtlError(cause, suggestion(head["name"], _KINDS))
        return None
    inside = ""
    if head["opening"]:
        end = closing(text, head.start("opening"))
        if text[end + 1 :].strip():
            raise EtlError(f"Something follows {head['name']}(...).", "Check its brackets.")
        inside = text[head.end() : end].strip()
    call = Call(kind, *_split(kind, inside), bool(head["opening"]))
    _check(head["name"], call)
    return call


def _split(kind: Kind, inside: str) -> tuple[list[str], dict[str, str]]:
    if kind == "sql" and not _NAMED.match(inside):  # SQL has commas of its own
        return [inside] if inside else [], {}
    positional: list[str] = []
    named: dict[str, str] = {}
    last = ""
    for argument in arguments_of(inside):
        if kind != "coalesce" and (found := _NAMED.fullmatch(argument)):
            if (last := found["name"]) in named:
                raise EtlError(f"'{last}' is given twice.", "Keep one.")
            named[last] = found["value"].strip()
        elif last in ("override_fields", "query", "input_format", "output_format"):
            named[last] += f", {argument}"
        else:
            positional.append(argument)
    return positional, named


def _check(name: str, call: Call) -> None:
    signature = _SIGNATURES[call.kind]
    if len(call.positional) not in signature.positional:
        cause = f"{name} cannot take {counted(len(call.positional), 'argument')} without a name."
        raise EtlError(cause, "Write the others as name:value.")
    for key, value in call.named.items():
        if key not in signature.named and not signature.takes_others:
            fix = suggestion(key, signature.named) or "Remove it."
            raise EtlError(f"{name} has no argument '{key}'.", fix)
        if choices := signature.named.get(key):
            call.named[key] = choice(value.upper(), tuple(choices.split()))
    for key in signature.required.split():
        if not call.named.get(key):
            raise EtlError(f"{name} needs the argument '{key}'.", f"Add {key}:value.")


def parse_chain(text: str) -> Chain:
    wrong = EtlError("This is not a call of a String method.", "Write (@name).toUpperCase().")
    if not (text := text.strip()).startswith("("):
        raise wrong
    end = closing(text, 0)
    chain = Chain(text[1:end].strip(), [])
    while end + 1 < len(text):
        if not (method := _METHOD.match(text, end + 1)):
            raise wrong
        end = closing(text, method.end() - 1)
        chain.methods.append((method[1], list(arguments_of(text[method.end() : end]))))
    return chain


def calls_within(text: str, may_be_bare: bool = False) -> Iterator[Call]:
    """Yield the call that this text is, and every call among its arguments."""
    if not (call := parse_call(text, may_be_bare)):
        return
    yield call
    arguments = [*call.positional, *call.named.values()]
    if call.kind == "string" and (written := call.named.get("input", "")).startswith("("):
        chain = parse_chain(written)
        arguments = [chain.start, *(each for _, given in chain.methods for each in given)]
    for argument in arguments:
        yield from calls_within(argument)
