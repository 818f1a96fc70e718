"""Finds tables and views of one database that would share a name."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from airflow_redcap_etl.core.errors import Problem
from airflow_redcap_etl.formats.redcap.schema.model import TaskSchema

_RESERVED_PREFIX = "_etl_"


def task_problem(schema: TaskSchema, cause: str, fix: str) -> Problem:
    return Problem(cause, fix, Path(schema.file), key=f"[{schema.name}]" if schema.name else "")


def viewed_tables(schemas: Sequence[TaskSchema]) -> set[str]:
    """Return the tables that get a label view."""
    plans = [(schema, plan) for schema in schemas for plan in schema.plans]
    asked = {plan.name for schema, plan in plans if schema.has_label_views}
    return asked & {plan.name for _, plan in plans if any(c.has_choices for c in plan.columns)}


def table_clashes(schemas: Sequence[TaskSchema]) -> Iterator[Problem]:
    """Yield the clashes. Case is ignored, as SQLite, SQL Server and some file systems ignore it."""
    viewed = viewed_tables(schemas)
    first_uses: dict[str, tuple[str, str]] = {}
    for schema in schemas:
        for kind, name in _named_things(schema, viewed):
            first_kind, first_name = first_uses.setdefault(name.lower(), (kind, name))
            if (first_kind, first_name) != (kind, name):
                yield task_problem(
                    schema,
                    f"The {kind} '{name}' is named like the {first_kind} '{first_name}'.",
                    "Rename one of them, or set table_prefix.",
                )
            if name.lower().startswith(_RESERVED_PREFIX):
                yield task_problem(
                    schema,
                    f"The {kind} '{name}' starts with {_RESERVED_PREFIX}, which is reserved.",
                    "Rename it.",
                )


def _named_things(schema: TaskSchema, viewed: set[str]) -> Iterator[tuple[str, str]]:
    yield from zip(("log table", "event log table"), schema.log_tables, strict=False)
    yield "project info table", schema.project_info.table.name
    yield "metadata table", schema.metadata.table.name
    if schema.wants_lookup:
        yield "lookup table", schema.lookup.table.name
    for plan in schema.plans:
        yield "table", plan.name
        if plan.name in viewed:
            yield "label view", plan.name + schema.label_view_suffix
