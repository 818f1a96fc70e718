"""Reads the objects in a column of JSON documents, for extraJsonDataSource."""

import json
from collections.abc import Sequence
from typing import Any

import polars as pl

from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.plan.keys import as_text
from airflow_redcap_etl.formats.epts.plan.values import require

Fields = dict[str, Any]


def _fields(document: Any) -> Fields:
    """Return an object's values by name. It is a plain one, or lists its ``columns``."""
    if not isinstance(document, dict):
        return {}
    if isinstance(columns := document.get("columns"), list):
        return {str(c["name"]).lower(): c.get("value") for c in columns}
    return {name.lower(): value for name, value in document.items()}


def _related(document: Fields, own: Fields, child_field: str) -> Fields:
    """Return the entry of ``parents`` for this field, or else the object in the field itself."""
    parents = document.get("parents") if "columns" in document else None
    found = (each for each in parents or () if each.get("child_field") == child_field)
    return _fields(next(found, own.get(child_field.lower())))


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return str(int(value)) if isinstance(value, int) else json.dumps(value, ensure_ascii=False)


def _objects(text: str | bytes | None, outputs: Sequence[model.JsonOutput]) -> list[Fields] | None:
    try:
        document = json.loads(text or "", parse_float=str)  # which keeps every digit
        own = _fields(document)
        found = [own, *(_related(document, own, each.child_field) for each in outputs[1:])]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return found if isinstance(document, dict) else None


def _column(values: list[Any]) -> pl.Series:
    """Return a column of text, or else of whole numbers, which queries can look up together."""
    if all(value is None or (type(value) is int and abs(value) < 2**63) for value in values):
        return pl.Series(values, dtype=pl.Int64)
    return pl.Series(map(_text, values), dtype=pl.String)


def read_payloads(
    payloads: pl.Series, outputs: Sequence[model.JsonOutput], labels: Sequence[str]
) -> pl.Series:
    """Return a struct of the outputs' fields, in order. The first output is the main object."""
    texts = payloads if payloads.dtype == pl.Binary else as_text(payloads)
    documents = [_objects(text, outputs) for text in texts]
    is_wrong = pl.Series([each is None for each in documents], dtype=pl.Boolean)
    require(is_wrong, "the payload is not a JSON object")
    columns = (
        _column([each[number].get(name.lower()) for each in documents if each])
        for number, output in enumerate(outputs)
        for name in output.fields
    )
    return pl.DataFrame(dict(zip(labels, columns, strict=True))).to_struct()
