"""Renames what would clash in generated rules, which nobody is there to edit."""

from dataclasses import replace

from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.declared import free_name
from airflow_redcap_etl.formats.redcap.project import CHOICE_TYPES, Project
from airflow_redcap_etl.formats.redcap.rules import FieldRule, Rules, TableRule


def without_clashes(rules: Rules, task: TaskConfig, project: Project) -> Rules:
    """Return the rules with other names only where the load would otherwise be refused."""
    taken = [task.redcap_project_info_table, task.redcap_metadata_table]
    taken += [task.lookup_table_name] if task.create_lookup_table else []
    taken += [task.db_log_table, task.db_event_log_table] if task.db_logging else []
    taken += [
        task.table_prefix + table.name + task.label_view_suffix
        for table in rules.tables
        if task.label_views and any(field.type in CHOICE_TYPES for field in table.fields)
    ]
    reserved = {name.lower() for name in taken}
    own = {table.name for table in rules.tables}
    tables: dict[str, TableRule] = {}
    for table in rules.tables:
        name, key = table.name, table.key
        if (task.table_prefix + name).lower() in reserved:
            name = free_name(name, "_form", own)
        parent = tables[table.parent] if table.parent else None
        keys = {project.record_id.lower(), parent.key.lower() if parent else ""}
        if key.lower() in keys:
            key = free_name(f"{name.lower()}_row_id", "_", keys)
        tables[table.name] = replace(
            table,
            name=name,
            key=key,
            parent=parent.name if parent else None,
            fields=_fields(table.fields, task.label_field_suffix, project),
        )
    return replace(rules, tables=tuple(tables.values()))


def _fields(rules: list[FieldRule], label_suffix: str, project: Project) -> list[FieldRule]:
    """Rename the column of each field that is named like another field's label column."""
    labels = {
        (name + label_suffix).lower()
        for rule in rules
        if label_suffix and rule.type in CHOICE_TYPES
        for name in (
            project.fields[rule.field].columns if rule.type == "checkbox" else [rule.field]
        )
    }
    taken = labels | {rule.column.lower() for rule in rules}
    return [
        replace(rule, column=free_name(rule.column, "_field", taken))
        if rule.type != "checkbox" and rule.column.lower() in labels
        else rule
        for rule in rules
    ]
