"""Says what each loaded column means, from stored state alone."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.schema import (
    Field,
    ForeignKey,
    TableName,
    TableSchema,
    standard_type,
)
from airflow_redcap_etl.engine.dataset import Content, Meaning, Role
from airflow_redcap_etl.engine.loaded import LoadedTable
from airflow_redcap_etl.formats.redcap.load.connections import Context, loaded_databases
from airflow_redcap_etl.formats.redcap.load.stored import (
    FieldMeaning,
    StoredColumn,
    StoredField,
    StoredSchema,
    StoredSource,
    StoredTable,
)
from airflow_redcap_etl.formats.redcap.project import (
    CHOICE_TYPES,
    EVENT,
    GROUP,
    INSTANCE,
    INSTRUMENT,
    SURVEY_IDENTIFIER,
    box_code,
    status_field,
)
from airflow_redcap_etl.formats.redcap.schema.model import DATA_SOURCE, SUFFIX
from airflow_redcap_etl.formats.redcap.tidy.tables import CHOICES, LOG, RECORD_ID

_ADDED = {
    EVENT: Meaning("structure", label="Event"),
    INSTRUMENT: Meaning("structure", label="Repeating instrument"),
    INSTANCE: Meaning("structure", label="Instance"),
    SUFFIX: Meaning("structure", label="Suffix"),
    GROUP: Meaning("group", label="Data access group"),
    SURVEY_IDENTIFIER: Meaning("survey identifier", label="Survey identifier"),
}
_RECORD_ID = Meaning("record id", label="Record id")
_FIXED_CHOICES = {"yesno": {"1": "Yes", "0": "No"}, "truefalse": {"1": "True", "0": "False"}}
_BOX_CHOICES = {"1": "Checked", "0": "Unchecked"}
# By a field's type and validation. Servers add validations of their own, which count as text.
_ROLES: dict[str, Role] = {
    rf"({'|'.join((*CHOICE_TYPES, *_FIXED_CHOICES))})( .*)?": "choice",
    r"(calc|slider)( .*)?|text (int|integer|float|number(_[1-9]dp)?(_comma_decimal)?)": "number",
    r"text (date|datetime|datetime_seconds)(_(ymd|mdy|dmy))?": "date",
    r"text time(_hh_mm_ss|_mm_ss)?": "time",
    r"text (email|phone.*|zipcode|postalcode.*)": "contact",
    r"file( .*)?": "file",
}
# Formulas are stored without their white space, so they are searched rather than parsed.
_NAME = re.compile(r"\[(\w+)[\](:]")
_FIELD = r"(?:\[[\w()-]+\]){1,3}"  # with its event and instance
_COMPARISON = re.compile(rf"(?:{_FIELD})?(?:[<>!]?=|<>?|>)(?:{_FIELD})?")
_ARITHMETIC = re.compile(r"[\])][-+*/^](?![01](?![\d.]))|[-+*/^]\[|(?:sum|mean|median|stdev)\(")
_UNSAFE_VARIABLE = re.compile(r"\[(?:record|user|survey)-")
_YEARS = r"datediff\([^(),]*,[^(),]*,(?:.y.[^()]*\)|.d.[^()]*\)/365[.\d]*)"
_HARMLESS = re.compile(
    rf"""(?ix)
    (?:round(?:down|up)?|floor)\({_YEARS}(?:,0)?\)  # an age in whole years
    | datediff\({_FIELD},{_FIELD},  # an interval, which shifting keeps anyway
    | year\({_FIELD}\)
    | {_FIELD}(?:=|<>|!=)(?:''|"")  # whether it is blank
    """
)


def loaded_tables(context: Context) -> Iterator[LoadedTable]:
    for database in loaded_databases(context):
        if not (stored := database.destination.state().details_as(StoredSchema)):
            continue
        if stored.tables is None:
            raise EtlError(
                f"The tables of '{context.job.id}' were loaded by an earlier release, which did not"
                " store what their columns mean.",
                "Run the process once, and then try again.",
            )
        has_sql = any(task.post_sql for task in database.tasks)
        for table in described_tables(database.db, stored):
            yield replace(table, is_changed_after_publishing=has_sql)
        if any(task.includes_log for task in database.sources):
            yield LoadedTable(database.db, LOG.table.schema, {RECORD_ID.name: _RECORD_ID}, "notes")


def described_tables(db: Adapter, stored: StoredSchema) -> Iterator[LoadedTable]:
    for name, table in (stored.tables or {}).items():
        declared = declared_schema(name, table)
        yield LoadedTable(db, declared, meanings(table, stored), content_of(name, table))


def declared_schema(name: str, table: StoredTable) -> TableSchema:
    fields = (Field(name, standard_type(column.type)) for name, column in table.columns.items())
    links = (ForeignKey(own, TableName(parent), other) for own, parent, other in table.links)
    return TableSchema(TableName(name), tuple(fields), table.key, foreign_keys=tuple(links))


def content_of(name: str, table: StoredTable) -> Content:
    if not _is_derived(table):
        return "records"
    # The choices of a SQL field may be any record's values.
    return "notes" if RECORD_ID.name in table.columns or name == CHOICES.name else "design"


def _is_derived(table: StoredTable) -> bool:
    """Say whether it is one of the tidy layout's own tables, which no field fills."""
    return not any(column.origins for column in table.columns.values())


def meanings(table: StoredTable, stored: StoredSchema) -> dict[str, Meaning]:
    """Return the meaning of each column that the load made."""
    if _is_derived(table):
        row_key = _ADDED | {RECORD_ID.name: _RECORD_ID}
        return {name: row_key[name] for name in table.columns if name in row_key}
    keys = {*table.key, *(name for own, _, _ in table.links for name in own)}
    found = {}
    for name, column in table.columns.items():
        if column.origins:
            found[name] = _of_fields(column, stored.sources)
        elif name == DATA_SOURCE:
            found[name] = Meaning("source", label="Number of the project in its workflow")
        elif name in keys:
            found[name] = Meaning("key", label="Row number" if name in table.key else "Parent row")
    return found


def _of_fields(column: StoredColumn, sources: Mapping[str, StoredSource]) -> Meaning:
    """Unite what the fields say, as suffixes and workflows put several into one column."""
    parts = [_of_field(name, sources[task]) for task, name in column.origins]
    first, roles = parts[0], {part.role for part in parts}
    choices: dict[str, str] = {}
    for code, label in (pair for part in parts for pair in part.choices.items()):
        choices[code] = label if choices.get(code, label) == label else code
    meaning = Meaning(
        first.role if len(roles) == 1 else "free text",
        any(part.is_identifier for part in parts),
        tuple(dict.fromkeys(name for part in parts for name in part.fields)),
        first.label,
        choices,
    )
    return replace(meaning, role="label", choices={}) if column.is_label else meaning


def _of_field(name: str, source: StoredSource) -> Meaning:
    if (field := source.fields.get(name)) is None or field.meaning is None:
        if box := _of_box(name, source):
            return box
        if name.endswith("_complete"):
            return Meaning("choice", label="Complete?", choices=status_field(name).choices)
        if name.endswith("_timestamp"):
            return Meaning("date", label="Survey timestamp")
        return replace(_ADDED.get(name, Meaning()), fields=(name,))
    choices = dict(zip(field.codes, field.meaning.choice_labels, strict=True))
    if fixed := _FIXED_CHOICES.get(field.type):
        choices = fixed | (source.missing_codes or {})
    role = "record id" if name == next(iter(source.fields)) else _role(field)
    return Meaning(role, _identifies(name, source), (name,), field.meaning.label, choices)


def _of_box(name: str, source: StoredSource) -> Meaning | None:
    """Return the meaning of a checkbox's column. The field's name and the code may hold "___"."""
    for found in reversed(list(re.finditer("(?=___)", name))):
        stem, ending = name[: found.start()], name[found.start() + 3 :]
        if stem in source.fields and source.fields[stem].type == "checkbox":
            whole = _of_field(stem, source)
            box = {box_code(code): text for code, text in whole.choices.items()}.get(ending, ending)
            return replace(whole, label=f"{whole.label} ({box})", choices=_BOX_CHOICES)
    return None


def _role(field: StoredField) -> Role:
    return next((r for form, r in _ROLES.items() if re.fullmatch(form, field.type)), "free text")


def _identifies(name: str, source: StoredSource) -> bool:
    """Say whether a field is flagged, or is calculated so that it gives away one that is unsafe."""
    reached = [name]
    for each in reached:
        field = source.fields[each]
        meaning = field.meaning or FieldMeaning("")
        if meaning.is_identifier or each == next(iter(source.fields)):
            return True
        if formula := _HARMLESS.sub("", meaning.formula):
            if _UNSAFE_VARIABLE.search(formula) or _passes_on_unsafe(field, formula, source):
                return True
            reached += _fields_in(formula, source).difference(reached)
    return False


def _passes_on_unsafe(field: StoredField, formula: str, source: StoredSource) -> bool:
    """Say whether the result holds a value that would be dropped or shifted in its own field."""
    used = _fields_in(_COMPARISON.sub("", formula), source)
    safe = {"number", "choice", "time"}
    if _role(field) == "date":  # it is shifted like the date that it comes from
        safe.add("date")
    if _ARITHMETIC.search(formula):  # text that is computed with, not copied, is a measurement
        safe.add("free text")
    return any(_role(source.fields[name]) not in safe for name in used)


def _fields_in(formula: str, source: StoredSource) -> set[str]:
    return {name for name in _NAME.findall(formula) if name in source.fields}
