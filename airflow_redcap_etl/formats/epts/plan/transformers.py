"""Computes values. The config's text is parsed first, so a row's value is only ever an operand."""

import re
from collections.abc import Callable
from copy import copy

import polars as pl

from airflow_redcap_etl.core.errors import EtlError, suggestion
from airflow_redcap_etl.core.values import time_zone
from airflow_redcap_etl.databases.schema import DataType
from airflow_redcap_etl.formats.epts.classes import find_class
from airflow_redcap_etl.formats.epts.config import expressions, model
from airflow_redcap_etl.formats.epts.config.expressions import Call, parse_call
from airflow_redcap_etl.formats.epts.job import PARAMETER, unresolved
from airflow_redcap_etl.formats.epts.plan import values
from airflow_redcap_etl.formats.epts.plan.arithmetic import arithmetic
from airflow_redcap_etl.formats.epts.plan.dates import date_value
from airflow_redcap_etl.formats.epts.plan.keys import as_text, equals_text
from airflow_redcap_etl.formats.epts.plan.row_queries import MappingTable, RowQuery
from airflow_redcap_etl.formats.epts.plan.scope import Scope, at
from airflow_redcap_etl.formats.epts.plan.sources import DataSource, DataSources
from airflow_redcap_etl.formats.epts.plan.strings import chained
from airflow_redcap_etl.formats.epts.plan.values import (
    ABORT,
    MARK,
    NULL,
    TYPES,
    Value,
    constant,
    evaluated,
    require,
)

_ONE_METHOD = re.compile(r"\s*\((?P<text>.*?)\)\.(?P<method>\w+)\((?P<given>.*)\)\s*", re.DOTALL)
_QUALIFIED = re.compile(r"([^\W\d]\w*)\.([^\W\d]\w*)")
_NAME_IN_ARITHMETIC = re.compile(r"(?<![\w.@])[^\W\d][\w.]*+(?P<opening>\s*\()?")
_CHARACTERS = {"EMPTY_STRING": "", "SPACE": " ", "NEW_LINE": "\n", "TAB": "\t"}


class Transformers:
    """Makes the values for one key of a field or a mapping."""

    def __init__(
        self,
        scope: Scope,
        sources: DataSources,
        node: model.Node,
        key: str,
        first: DataSource | None = None,
    ) -> None:
        self.scope, self.node, self.key = scope, node, key
        self.sources = sources.view([first, *sources.all] if first else sources.all)
        self._written: str | None = None  # the value that a transformer without an input works on
        self._takes_null = False  # a default or an outer call deals with a NULL

    def value(self, conf: model.Computed, written: str | None, implied: str = "") -> Value:
        """Return a field's value. A call without an input works on ``written`` or ``implied``."""
        self._written = implied if written is None and "(" in conf.transformer else written
        self._takes_null = conf.default_value is not None or bool(conf.null_value_behavior)
        with at(conf, self.key):
            if not conf.transformer:
                value = self._input()
            elif call := parse_call(conf.transformer, may_be_bare=True):
                value = self._call(call)
            else:
                value = self._custom(conf)
            return self.finished(conf, value)

    def finished(self, conf: model.Computed, value: Value) -> Value:
        """Apply the override, the default, the type and the rule for NULL, in that order."""
        if (trigger := conf.override_trigger_value) is not None:
            value = _then(value, lambda v: v.zip_with(~equals_text(v, trigger), v.clear(len(v))))
        if conf.default_value is not None:
            default = self._simple(conf.default_value)
            is_from_row = any(map(self.sources.having, PARAMETER.findall(conf.default_value)))
            default = default._replace(is_resolved=not is_from_row)
            if value.type.kind == "integer" and re.fullmatch(r"-?\d{1,18}", conf.default_value):
                default = constant(int(conf.default_value), value.type)._replace(is_resolved=True)
            value = values.first_of([value, default])
        value = values.converted(value, conf.data_type)
        if conf.null_value_behavior in (ABORT, MARK):
            value = _not_null(value, "the value is NULL", conf.null_value_behavior)
        return value._replace(compute=values.with_location(value.compute, conf, self.key))

    def operand(self, text: str) -> Value:
        """Return an argument's value: a call, a quoted text, a number, a column or a parameter."""
        if call := parse_call(text := text.strip()):
            return self._call(call)
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            return constant(text[1:-1])
        if text.lower() in ("", "null"):
            return NULL
        if re.fullmatch(r"0|-?[1-9]\d{0,17}", text):
            return constant(int(text), TYPES["long"])
        if qualified := _QUALIFIED.fullmatch(text):
            return self.column(*qualified.groups())
        if columns := self.sources.having(text):
            return Value.of(columns[0])
        return self._simple(text, params_first=True)

    def column(self, owner: str, name: str) -> Value:
        if owner.lower() in self.sources.absent:
            return NULL
        if not (source := self.sources.named(owner)):
            fix = suggestion(owner, [each.names[0] for each in self.sources.all])
            raise EtlError(f"There is no data source '{owner}'.", fix or "Put text in quotes.")
        if not (found := source.column(name)):
            fix = suggestion(name, [each.name for each in source.fields])
            raise EtlError(f"'{owner}' has no column '{name}'.", fix)
        return Value.of(found)

    def _call(self, call: Call) -> Value:
        if call.kind in expressions.ON_DEMAND:
            cause = "An on-demand transformer runs as rows are written, so nothing can build on it."
            raise EtlError(cause, "Make it the whole transformer of a mapping.")
        value: Value = getattr(self, f"_{call.kind}_transformer")(call)
        return value

    def _input(self, call: Call | None = None) -> Value:
        if call and "input" in call.named:
            return self.operand(call.named["input"])
        text, self._written = self._written or "", None
        if inner := parse_call(text):
            return self._call(inner)
        qualified = isinstance(self.node, model.ObjectField) and _QUALIFIED.fullmatch(text)
        value = self._simple(text)
        if qualified and self.sources.named(qualified[1]):
            value = self.column(*qualified.groups())
        self._written = text
        return value

    def _expression(self, call: Call) -> str:
        return call.named.get("input") or next(iter(call.positional), self._written or "")

    def _parameter(self, name: str, params_first: bool) -> tuple[pl.Expr, DataType]:
        scope = self.scope
        fixed = scope.values if params_first else scope.dynamic_row
        if name not in fixed and (columns := self.sources.having(name)):
            return pl.col(columns[0].use()), columns[0].field.type
        if name not in scope.values:
            raise unresolved(name, [*self.sources.field_names, *scope.values])
        return pl.lit(scope.values[name]), TYPES["string"]

    def _spelled(self, name: str, params_first: bool) -> pl.Expr:
        """Return a value as text. A row's 8 is spelled 08 if the param of its name is 08."""
        value, type_ = self._parameter(name, params_first)
        if not value.meta.is_column():  # a function of a literal would not fill the column
            return pl.lit(as_text(pl.select(value).to_series()).item(), pl.String)
        text, given = value.map_batches(as_text, pl.String), str(self.scope.values.get(name))
        if type_.kind == "integer" and given.isdecimal():
            return text.replace(given.lstrip("0") or "0", given)
        return text

    def _text(self, written: str, params_first: bool = False) -> Value:
        """Return the text with its parameters filled in, or NULL if one of them is."""
        parts = [
            self._spelled(part, params_first) if n % 2 else pl.lit(part)
            for n, part in enumerate(PARAMETER.split(written))
        ]
        return Value(evaluated(pl.concat_str(parts)), TYPES["string"])

    def _simple(self, text: str, params_first: bool = False) -> Value:
        if text in ("", "null"):
            return NULL
        if whole := PARAMETER.fullmatch(text):
            expression, type_ = self._parameter(whole[1], params_first)
            return Value(evaluated(expression), type_)
        return self._text(text, params_first)

    def _custom(self, conf: model.Computed) -> Value:
        classes, text, rows = self.scope.job.settings.classes, self._written, self.sources.as_rows()
        function = find_class(conf, "transformer", conf.transformer, classes)
        return Value(
            lambda frame: values.series_of(function(r, text) for r in rows(frame)), TYPES["string"]
        )

    def _simple_transformer(self, call: Call) -> Value:
        return self._input(call)

    def _null_transformer(self, call: Call) -> Value:
        return NULL

    def _function_transformer(self, call: Call) -> Value:
        if call.named["type"] == "TO_STRING":
            return values.converted(self._input(call), "string")
        return constant(_CHARACTERS[call.named["type"]])

    def _coalesce_transformer(self, call: Call) -> Value:
        inner = copy(self)
        inner._takes_null = True
        return values.first_of([inner.operand(each) for each in call.positional])

    def _date_transformer(self, call: Call) -> Value:
        zone = time_zone(self.scope.job.settings.timezone)
        return date_value(call.named, lambda: self._input(call), zone)

    def _arithmetic_transformer(self, call: Call) -> Value:
        text, operands = self._expression(call), list[Value]()
        named: dict[str, Value] = {}
        start = 0
        while found := _NAME_IN_ARITHMETIC.search(text, start):  # columns and calls
            start = end = found.end()
            if found["opening"] and expressions.kind_of(found[0].rstrip("( \t\n")):
                end = expressions.closing(text, end - 1) + 1
            elif found["opening"] or found[0] in ("pi", "e") or not self._is_column(found[0]):
                continue
            named[name := f"@_{len(named)}_"] = self.operand(text[found.start() : end])
            text, start = text[: found.start()] + name + text[end:], found.start() + len(name)

        def number(written: str) -> pl.Expr:
            operands.append(named.get(written) or self._text(written, call.has_brackets))
            return pl.col(f"_etl_{len(operands) - 1}")

        result = evaluated(arithmetic(text, number))

        def compute(rows: pl.DataFrame) -> pl.Series:
            texts = (as_text(each.compute(rows)).str.strip_chars() for each in operands)
            numbers = {f"_etl_{n}": values.as_numbers(each) for n, each in enumerate(texts)}
            found = result(rows.with_columns(**numbers))
            require(~found.is_finite(), "this divides by zero, or has no finite result")
            return found

        return Value(compute, TYPES["double"])

    def _is_column(self, name: str) -> bool:
        return "." in name or bool(self.sources.having(name))

    def _string_transformer(self, call: Call) -> Value:
        text = self._expression(call)
        older = None if call.has_brackets else _ONE_METHOD.fullmatch(text)
        if older and not re.search(r"(?<!\\)\)\s*\.\s*\w+\(", older["given"]):
            # Brackets, quotes and columns' names are plain text in this spelling.
            given = [each.strip() for each in older["given"].split(",")] if older["given"] else []
            method = older["method"], [*map(self._text, given)]
            return chained(self._text(older["text"]), [method])
        on_null, inner = call.named.get("null_operand_behavior"), copy(self)
        inner._takes_null |= on_null is not None

        def operand(written: str) -> Value:
            return inner.operand(written) if written else constant("")

        chain = expressions.parse_chain(text)
        methods = [(name, list(map(operand, given))) for name, given in chain.methods]
        return chained(operand(chain.start), methods, on_null)

    def _mapping_transformer(self, call: Call) -> Value:
        condition, given = call.named.get("extra_condition", ""), self._input(call)
        table = MappingTable(self.scope, self.node, self.key, call.positional, condition)
        usual = self.scope.job.config.default_inconsistency_behavior or ABORT
        on_missing = call.named.get("on_missing") or ("SET_TO_NULL" if self._takes_null else usual)

        def compute(rows: pl.DataFrame) -> pl.Series:
            old = given.compute(rows)
            new = table.translated(old)
            lacks = new.is_null() & old.is_not_null()
            if on_missing in (ABORT, MARK):
                require(lacks, f"the value is not in {table.name}", on_missing, old)
            return values.overlaid(new, old, lacks) if on_missing == "USE_INPUT" else new

        value = Value(compute, table.new.type, is_resolved=True)
        if on_missing == "USE_INPUT":
            return value._replace(type=values.common_type([value, given]))
        return value

    def _sql_transformer(self, call: Call) -> Value:
        if not (text := call.named.get("query") or next(iter(call.positional), "")):
            raise EtlError("FAST_SQL_TRANSFORMER needs a query.", "Write it in the brackets.")
        sql = self.scope.sql(self.node, self.key, self.scope.sql_text(self.node, text), True)
        query = RowQuery(self.scope, self.sources, sql)
        fields = query.fields()
        value = Value(lambda rows: query.first_values(rows, len(fields)), fields[0].type)
        return value if self._takes_null else _not_null(value, "the query finds no value", None)


def _then(value: Value, change: Callable[[pl.Series], pl.Series]) -> Value:
    return value._replace(compute=lambda rows: change(value.compute(rows)))


def _not_null(value: Value, reason: str, behavior: str | None) -> Value:
    def check(found: pl.Series) -> pl.Series:
        require(found.is_null(), reason, behavior)
        return found

    return _then(value, check)
