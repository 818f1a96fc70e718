"""Works out the tables of the tidy layout from a project's design."""

from collections.abc import Collection

from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.declared import Column, Table, free_name
from airflow_redcap_etl.formats.redcap.project import (
    GROUP,
    SURVEY_IDENTIFIER,
    Project,
)
from airflow_redcap_etl.formats.redcap.schema.builder import columns_read
from airflow_redcap_etl.formats.redcap.schema.model import (
    LOOKUP_COLUMNS,
    METADATA_COLUMNS,
    PROJECT_INFO_COLUMNS,
    ColumnPlan,
    Request,
    Source,
    SystemTable,
    TablePlan,
    TaskSchema,
    natural_plan,
)
from airflow_redcap_etl.formats.redcap.tidy.codebook import codebook
from airflow_redcap_etl.formats.redcap.tidy.forms import FormTables, fields_by_form
from airflow_redcap_etl.formats.redcap.tidy.labels import Labels
from airflow_redcap_etl.formats.redcap.tidy.tables import (
    FILES,
    ISSUES,
    MISSING,
    NAME_LENGTH,
    RECORD_ID,
    RECORDS,
)

# A form never gets one of these names, so that a new setting does not rename its table.
_RESERVED = {
    f"redcap_{name}"
    for name in (
        *("records", "missing", "missing_codes", "issues", "log", "files", "changes"),
        *("events", "groups", "fields", "choices", "project_info", "metadata"),
    )
}


def build_tidy_schema(
    task: TaskConfig, project: Project, labels: Labels, api_url: str, *, has_sql: bool
) -> TaskSchema:
    fields = fields_by_form(project)
    maker = FormTables(project, task.autogen, None if has_sql else labels.choices)
    names = _table_names(fields, task.label_view_suffix, {task.lookup_table_name})
    forms = {form: maker.plan(names[form], form, own) for form, own in fields.items()}
    per_record = [*forms.values(), _records(project), MISSING, ISSUES]
    per_record += [FILES] if task.files_to else []
    per_project = codebook(project, labels, fields, forms)
    info = [task.number, api_url, project.id, project.title, project.language]
    return TaskSchema(
        name=task.name,
        number=task.number,
        file=str(task.path),
        record_id=project.record_id,
        plans=(*per_record, *(plan for plan, _ in per_project)),
        project=project,
        project_rows={plan.name: rows for plan, rows in per_project},
        export_columns=columns_read(project, per_record),
        request=Request(),
        ignored_calc=None,
        has_label_views=True,
        label_view_suffix=task.label_view_suffix,
        project_info=SystemTable(
            Table(task.redcap_project_info_table, PROJECT_INFO_COLUMNS), [info]
        ),
        metadata=SystemTable(Table(task.redcap_metadata_table, METADATA_COLUMNS), []),
        lookup=SystemTable(Table(task.lookup_table_name, LOOKUP_COLUMNS), []),
        wants_lookup=False,
        log_tables=(),
        notes=tuple(f"Form '{f}' is stored as '{name}'." for f, name in names.items() if f != name),
        warnings=(),
        repeats=project.repeats,
    )


def _table_names(forms: Collection[str], view_suffix: str, others: set[str]) -> dict[str, str]:
    """Return the name of each form's table, which is its own unless that is taken."""
    taken = _RESERVED | others | {form + view_suffix for form in forms}
    names = {}
    for form in forms:
        name = f"form_{form}" if form.startswith("sqlite_") else form  # SQLite keeps those
        if name != form or name in taken:
            name = free_name(name, "_form", {*taken, *forms})
        names[form] = name
        taken |= {name, name + view_suffix}
    return names


def _records(project: Project) -> TablePlan:
    columns = {project.record_id: RECORD_ID, GROUP: Column(GROUP, "varchar", NAME_LENGTH)}
    if project.surveys:
        columns[SURVEY_IDENTIFIER] = Column(SURVEY_IDENTIFIER, "text")
    return natural_plan(RECORDS, (ColumnPlan(c, (Source(n),)) for n, c in columns.items()), 1)
