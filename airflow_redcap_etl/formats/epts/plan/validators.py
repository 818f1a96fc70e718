"""Validators, which compute a value for each row and hold it against a rule."""

import operator
from collections.abc import Iterable
from functools import reduce

import polars as pl
from msgspec.structs import replace

from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.conditions import compared
from airflow_redcap_etl.formats.epts.plan.scope import Scope
from airflow_redcap_etl.formats.epts.plan.sources import DataSources
from airflow_redcap_etl.formats.epts.plan.transformers import Transformers
from airflow_redcap_etl.formats.epts.plan.values import (
    TYPES,
    Value,
    constant,
    require,
    with_location,
    with_value,
)

_COMPARISONS = {"GREATER_THAN": operator.gt, "LESS_THAN": operator.lt}
_CHECKED = "checked."


class Validator:
    def __init__(self, scope: Scope, sources: DataSources, conf: model.Validator) -> None:
        assert conf.value
        assert conf.rule
        self.scope, self.conf, self.rule = scope, conf, conf.rule
        field = replace(conf.value, null_value_behavior=conf.value.null_value_behavior or "ALLOW")
        transformers = Transformers(scope.on(conf.connection_to_use), sources, field, "value")
        self.value = transformers.value(field, field.value)
        message = conf.message.rstrip(". ")
        self.failure = f"the validator '{conf.name}' fails{message and f': {message}'}"

    def _passes(self, rows: pl.DataFrame) -> pl.Series:
        kind, found = self.rule.type, self.value.compute(rows)
        if kind in ("IS_NULL", "NOT_NULL"):
            return found.is_null() == (kind == "IS_NULL")
        if kind == "EXISTS":
            return keys.as_text(found).fill_null("") != ""
        value = Value(lambda _: found, self.value.type)
        compare = _COMPARISONS.get(kind, operator.eq)
        type_ = TYPES["double" if kind in _COMPARISONS else "string"]
        tests = (compared(value, compare, constant(v, type_)) for v in self.rule.expected_value)
        holds: pl.Series = reduce(operator.or_, (test(rows) for test in tests)).fill_null(False)
        return ~holds if kind == "NOT_EQUALS" else holds

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Reject the rows that fail, or raise an error that names the first."""

        def check(some: pl.DataFrame) -> pl.Series:
            require(~(passes := self._passes(some)), self.failure, self.conf.behavior)
            return passes

        return with_value(self.scope, rows, _CHECKED, with_location(check, self.conf, "rule"))

    def passes_without_row(self) -> bool:
        """Say whether a validator of the whole process passes."""
        row = pl.DataFrame({keys.ID: [""]}).with_columns(keys.NO_REJECT)
        row = with_value(self.scope, row, _CHECKED, with_location(self._passes, self.conf, "rule"))
        return bool(row[_CHECKED].item())


def row_validators(
    scope: Scope, sources: DataSources, confs: Iterable[model.Validator]
) -> list[Validator]:
    """Return the validators whose failure has an effect on a row."""
    wanted = (conf for conf in confs if not conf.disabled and conf.behavior != "IGNORE")
    return [Validator(scope, sources, conf) for conf in wanted]
