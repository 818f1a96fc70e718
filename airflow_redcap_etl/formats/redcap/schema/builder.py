"""Applies a task's rules to its project."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from airflow_redcap_etl.core.errors import ConfigError, Problem, raise_on_errors
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.declared import Column, Table
from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT, Project
from airflow_redcap_etl.formats.redcap.rules import FieldRule, Rules, TableRule
from airflow_redcap_etl.formats.redcap.schema.fields import (
    FieldColumns,
    UnusableRule,
    exportable_fields,
)
from airflow_redcap_etl.formats.redcap.schema.generated_names import without_clashes
from airflow_redcap_etl.formats.redcap.schema.model import (
    LOOKUP_COLUMNS,
    METADATA_COLUMNS,
    PROJECT_INFO_COLUMNS,
    SUFFIX,
    TEXT_TYPES,
    ColumnPlan,
    Source,
    SystemTable,
    TablePlan,
    TaskSchema,
)
from airflow_redcap_etl.formats.redcap.schema.names import table_clashes
from airflow_redcap_etl.formats.redcap.schema.request import narrowest_request

_MOST_FIELDS_NAMED = 10
_MOST_SUGGESTIONS = 20  # each compares a name with every field's


def build_schema(task: TaskConfig, project: Project, rules: Rules, api_url: str) -> TaskSchema:
    """Build the schema with its warnings, or raise ConfigError with every error in the rules."""
    if task.label_field_suffix and task.generated_label_type.type not in TEXT_TYPES:
        cause, fix = "Labels are text.", "Use varchar, char or string."
        raise ConfigError(Problem(cause, fix, task.path, key="generated_label_type"))
    if rules.file is None:
        rules = without_clashes(rules, task, project)
    builder = _Builder(task, project, rules)
    for rule in rules.tables:
        builder.add_table(rule)
    warnings = raise_on_errors(sorted(builder.problems, key=lambda problem: problem.line or 0))
    plans = tuple(builder.plans.values())
    columns = columns_read(project, plans)
    read = [builder.known.get(name) for name in columns]
    pattern = task.calc_field_ignore_pattern
    schema = TaskSchema(
        name=task.name,
        number=task.number,
        file=str(task.path),
        record_id=project.record_id,
        plans=plans,
        export_columns=columns,
        request=narrowest_request(project, plans, read, task.writes_csv),
        ignored_calc=(pattern.pattern, pattern.flags) if pattern else None,
        has_label_views=task.label_views,
        label_view_suffix=task.label_view_suffix,
        project_info=SystemTable(
            Table(task.redcap_project_info_table, PROJECT_INFO_COLUMNS),
            [[task.number, api_url, project.id, project.title, project.language]],
        ),
        metadata=SystemTable(Table(task.redcap_metadata_table, METADATA_COLUMNS), builder.metadata),
        lookup=SystemTable(Table(task.lookup_table_name, LOOKUP_COLUMNS), builder.lookup),
        wants_lookup=task.create_lookup_table,
        log_tables=(task.db_log_table, task.db_event_log_table) if task.db_logging else (),
        notes=tuple(_notes(project, set(columns))),
        warnings=tuple(map(str, warnings)),
        repeats=project.repeats,
    )
    raise_on_errors(table_clashes([schema]))
    return schema


class _Builder:
    def __init__(self, task: TaskConfig, project: Project, rules: Rules) -> None:
        self.task = task
        self.project = project
        self.file = rules.file
        self.known = exportable_fields(project)
        self.problems: list[Problem] = []
        self.plans: dict[str, TablePlan] = {}  # by their names in the rules
        self.metadata: list[list[Any]] = []
        self.lookup: list[list[Any]] = []
        for problem in rules.problems:
            self._report(problem.line, problem.cause, problem.fix, problem.is_warning)

    def add_table(self, rule: TableRule) -> None:
        parent = self.plans[rule.parent] if rule.parent else None
        inherited = parent.full_suffixes if parent else ("",)
        suffixes = tuple(first + own for first in inherited for own in rule.suffixes or [""])
        generated = tuple(self._generated_columns(rule, len(suffixes)))
        plan = TablePlan(
            name=self.task.table_prefix + rule.name,
            prefix=self.task.table_prefix,
            parent=parent.name if parent else None,
            key=rule.key,
            link=parent.key if parent else None,
            rows_types=rule.rows_types,
            suffixes=rule.suffixes,
            full_suffixes=suffixes,
            columns=generated,
            needs_data=True,
        )
        self._check_keys(rule, plan)
        self._describe(plan.name, generated[0].column.name, self.project.record_id)
        columns = tuple(self._field_columns(rule, plan))
        has_evidence = any(source.evidence != "none" for c in columns for source in c.sources)
        self.plans[rule.name] = replace(
            plan,
            columns=generated + columns,
            needs_data=has_evidence or len(generated) > 1,
        )

    def _report(self, line: int | None, cause: str, fix: str, is_warning: bool = False) -> None:
        if self.file is None and not is_warning:
            fix = f"Save the output of 'redcap-etl rules' as a rules file, then edit it. {fix}"
        file, number = (self.file, line) if self.file else (self.task.path, None)
        self.problems.append(Problem(cause, fix, file, number, is_warning=is_warning))

    def _generated_columns(self, rule: TableRule, suffix_count: int) -> Iterator[ColumnPlan]:
        task, types, is_longitudinal = self.task, set(rule.rows_types), self.project.is_longitudinal
        has_event = is_longitudinal and bool(types - {"ROOT", "SUFFIXES"})
        has_instrument = "REPEATING_INSTRUMENTS" in types
        has_instance = has_instrument or (is_longitudinal and "REPEATING_EVENTS" in types)
        for name, column, is_present in (
            (self.project.record_id, task.generated_record_id_type, True),
            (EVENT, task.generated_name_type, has_event),
            (INSTRUMENT, task.generated_name_type, has_instrument),
            (INSTANCE, Column("", "int"), has_instance),
            (SUFFIX, task.generated_suffix_type, bool(rule.suffixes)),
        ):
            if is_present:
                yield ColumnPlan(replace(column, name=name), (Source(name),) * suffix_count)

    def _check_keys(self, rule: TableRule, plan: TablePlan) -> None:
        if plan.key.lower() in (name.lower() for name in plan.table.names[1:]):
            is_id = plan.key.lower() == self.project.record_id.lower()
            other = "the record id field" if is_id else "another of its generated columns"
            self._report(
                rule.line,
                f"The key of table '{rule.name}', '{plan.key}', is named like {other}.",
                "Rename the table." if rule.parent else "Choose another key name.",
            )

    def _field_columns(self, table: TableRule, plan: TablePlan) -> Iterator[ColumnPlan]:
        reserved = {name.lower() for name in plan.table.names}
        generated = {part.column.name for part in plan.columns}
        taken: dict[str, FieldRule] = {}
        seen: dict[tuple[object, ...], int] = {}
        for rule in table.fields:
            if rule.field == rule.column and rule.field in generated:
                continue
            line = seen.setdefault((rule.field, rule.type, rule.size, rule.column), rule.line)
            if line != rule.line:
                self._report(rule.line, f"This repeats line {line}.", "Remove it.", True)
                continue
            for column in self._rule_columns(rule, plan, reserved):
                name = column.column.name
                first = taken.setdefault(name.lower(), rule)
                if first is not rule or name.lower() in reserved:
                    maker = "generated" if first is rule else f"made for field '{first.field}'"
                    self._report(
                        rule.line,
                        f"Table '{table.name}' already has a column '{name}', {maker}.",
                        f"Name this one with a fourth value: FIELD,{rule.field},<type>,<name>.",
                    )
                self._describe(plan.name, name, rule.field)
                yield column

    def _rule_columns(
        self, rule: FieldRule, plan: TablePlan, reserved: set[str]
    ) -> list[ColumnPlan]:
        is_clash = rule.type != "checkbox" and rule.column.lower() in reserved
        name = f"{rule.column}_field" if is_clash else rule.column
        fields = tuple(self.known.get(rule.field + suffix) for suffix in plan.full_suffixes)
        maker = FieldColumns(self.task, self.project, rule, name, fields)
        try:
            maker.check(self.known if len(self.problems) < _MOST_SUGGESTIONS else ())
        except UnusableRule as unusable:
            cause, fix = unusable.args
            self._report(rule.line, f"{cause} The line is skipped.", fix, True)
            return []
        if is_clash:
            self._report(
                rule.line,
                f"Table '{plan.name}' generates a column '{rule.column}', "
                f"so field '{rule.field}' is stored as '{name}'.",
                "A fourth value in the rule chooses another name.",
                True,
            )
        if unlisted := maker.unlisted_boxes():
            cause = f"REDCap does not export {', '.join(unlisted)}, so no column is made."
            self._report(rule.line, cause, "", True)
        self.lookup += [[plan.name, name, code, label] for code, label in maker.choices()]
        return list(maker.columns())

    def _describe(self, table: str, column: str, field_name: str) -> None:
        if field := self.project.fields.get(field_name):
            facts = [field.name, field.form, field.type, "y" if field.is_identifier else ""]
            self.metadata.append([self.task.number, table, column, *facts])


def columns_read(project: Project, plans: Iterable[TablePlan]) -> tuple[str, ...]:
    """Return the export's columns that these tables need, beginning with a row's key."""
    row_key = [project.record_id]
    row_key += [EVENT] if project.is_longitudinal else []
    row_key += [INSTRUMENT, INSTANCE] if project.has_repeats else []
    read = (source.name for plan in plans for column in plan.columns for source in column.sources)
    others = (name for name in read if name not in ("", EVENT, INSTRUMENT, INSTANCE, SUFFIX))
    return tuple(dict.fromkeys([*row_key, *others]))


def _notes(project: Project, read: set[str]) -> Iterator[str]:
    fields = sorted(project.fields.values(), key=lambda field: field.type == "file")
    defined = [
        name
        for field in fields
        for name in field.columns
        if name != project.record_id and not name.endswith("_complete")
    ]
    unmapped = [name for name in defined if name not in read]
    yield f"Found {len(defined)} user-defined fields in REDCap."
    yield f"Found {len(unmapped)} unmapped user-defined fields in REDCap."
    if 0 < len(unmapped) <= _MOST_FIELDS_NAMED:
        yield f"Unmapped fields: {', '.join(unmapped)}"
