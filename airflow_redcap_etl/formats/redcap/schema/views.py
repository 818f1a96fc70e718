"""Label views: a table's columns, less its label columns, with labels in place of codes."""

import re
from collections.abc import Iterator, Sequence

from airflow_redcap_etl.databases.views import Label, LabelView, ViewColumn
from airflow_redcap_etl.formats.redcap.declared import Column, Table
from airflow_redcap_etl.formats.redcap.schema.fields import INTEGER
from airflow_redcap_etl.formats.redcap.schema.model import SUFFIX, TEXT_TYPES, TablePlan

_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)")


def label_view(name: str, table: Table, plans: Sequence[TablePlan]) -> LabelView:
    """Return the view of a merged table. ``plans`` are what each task makes of that table."""
    label_columns, checkboxes = set(), set()
    lookups = {c.column.name: s.lookup for plan in plans for c in plan.columns for s in c.sources}
    choices: dict[str, dict[str, dict[str, str]]] = {}  # by column, then by suffix
    for plan in plans:
        for part in plan.columns:
            column_name = part.column.name
            if part.is_label:
                label_columns.add(column_name)
            elif part.has_choices:
                if part.is_checkbox:
                    checkboxes.add(column_name)
                for suffix, source in zip(plan.full_suffixes, part.sources, strict=True):
                    if source.name:
                        choices.setdefault(column_name, {})[suffix] = source.labels or {}
    has_suffix = SUFFIX in table.names
    columns = (
        ViewColumn(
            column.name,
            tuple(_labels(column, choices[column.name], has_suffix)),
            "0" if column.name in checkboxes else None,
            lookups[column.name],
        )
        if column.name in choices
        else ViewColumn(column.name)
        for column in table.columns
        if column.name not in label_columns
    )
    return LabelView(name, table.name, tuple(columns))


def _labels(
    column: Column, by_suffix: dict[str, dict[str, str]], has_suffix: bool
) -> Iterator[Label]:
    first = next(iter(by_suffix.values()))
    varies = has_suffix and any(labels != first for labels in by_suffix.values())
    seen = set()
    for suffix, labels in by_suffix.items():
        only_where = (SUFFIX, suffix) if varies else None
        for text, label in labels.items():
            code = _stored_code(column, text)
            if code is not None and (code, only_where) not in seen:
                seen.add((code, only_where))
                yield Label(code, label, only_where)


def _stored_code(column: Column, code: str) -> int | str | None:
    """Return a code as it is stored, or None if the column cannot hold or compare it."""
    if column.type == "int":
        return int(code) if INTEGER.fullmatch(code) else None
    if column.type in TEXT_TYPES or (column.type == "float" and _DECIMAL.fullmatch(code)):
        return code
    return None
