"""Writes rules from a project's design: a table per form and way of repeating."""

from collections.abc import Iterator

from airflow_redcap_etl.formats.redcap.config import Autogen
from airflow_redcap_etl.formats.redcap.declared import free_name
from airflow_redcap_etl.formats.redcap.project import (
    CHOICE_TYPES,
    GROUP,
    SURVEY_IDENTIFIER,
    Field,
    Project,
)

_SHORT_TEXT = "varchar(255)"
_GROUP_RULE = f"FIELD,{GROUP},{_SHORT_TEXT}"
_SURVEY_IDENTIFIER_RULE = f"FIELD,{SURVEY_IDENTIFIER},{_SHORT_TEXT}"

Lines = list[str]


def generate_rules(project: Project, autogen: Autogen) -> str:
    writer = _Writer(project, autogen)
    if project.is_longitudinal:
        tables = writer.longitudinal()
    elif autogen.non_repeating_fields_table:
        tables = writer.combined(autogen.non_repeating_fields_table)
    else:
        tables = writer.classic()
    return "".join("\n".join(lines) + "\n\n" for lines in tables)


class _Writer:
    def __init__(self, project: Project, autogen: Autogen) -> None:
        self.project = project
        self.autogen = autogen
        self.first_form = project.fields[project.record_id].form
        self.tables: set[str] = set()
        self.group = [_GROUP_RULE] if autogen.include_dag_fields else []

    def longitudinal(self) -> Iterator[Lines]:
        project = self.project
        yield [self._root("root", "root"), *self.group]
        for form in project.forms:
            events = {event for event, forms in project.events.items() if form in forms}
            repeating = events.intersection(project.repeating_events)
            instanced = {event for event, name in project.repeating_instruments if name == form}
            for used, ending, rows_type in (
                (events - repeating - instanced, "", "EVENTS"),
                (repeating, "_repeating_events", "REPEATING_EVENTS"),
                (instanced, "_repeating_instruments", "REPEATING_INSTRUMENTS"),
            ):
                if used:
                    table = self._new_table(form + ending)
                    yield [f"TABLE,{table},root,{rows_type}", *self._form(form)]

    def classic(self) -> Iterator[Lines]:
        root, repeating = self.first_form, self.project.repeating_forms
        if root in repeating:
            root += "_root"
            yield [self._root(root, root), *self.group]
        for form in self.project.forms:
            if form in repeating:
                yield self._repeating(form, root)
            else:
                yield [self._root(form, root), *self._form(form)]

    def combined(self, root: str) -> Iterator[Lines]:
        repeating = self.project.repeating_forms
        lines = [self._root(root, root), *(self.group if self.first_form in repeating else [])]
        for form in self.project.forms:
            if form not in repeating:
                lines += self._form(form)
        yield list(dict.fromkeys(lines))  # the group and the survey identifier come once
        yield from (self._repeating(form, root) for form in self.project.forms if form in repeating)

    def _root(self, table: str, first_root: str) -> str:
        table = self._new_table(table)
        key = f"{table.lower()}_id"
        if key == self.project.record_id.lower():
            key = f"{first_root.lower()}_row_id"
        return f"TABLE,{table},{key},ROOT"

    def _repeating(self, form: str, root: str) -> Lines:
        return [f"TABLE,{self._new_table(form)},{root},REPEATING_INSTRUMENTS", *self._form(form)]

    def _new_table(self, name: str) -> str:
        """Return a name that no earlier table has, as a form may well be called "root"."""
        name = free_name(name, "_form", self.tables)
        self.tables.add(name.lower())
        return name

    def _form(self, form: str) -> Lines:
        lines = []
        if self.autogen.include_survey_fields and form in self.project.surveys:
            lines += [_SURVEY_IDENTIFIER_RULE, f"FIELD,{form}_timestamp,datetime"]
        lines += self.group
        lines += [
            f"FIELD,{field.name},{_rule_type(field)}"
            for field in self.project.fields.values()
            if field.form == form and self._is_wanted(field)
        ]
        if self.autogen.include_complete_fields:
            lines.append(f"FIELD,{form}_complete,dropdown")
        return lines

    def _is_wanted(self, field: Field) -> bool:
        return not (
            field.name == self.project.record_id
            or field.type == "descriptive"
            or (field.type == "file" and not self.autogen.include_file_fields)
            or (field.type == "notes" and self.autogen.remove_notes_fields)
            or (field.is_identifier and self.autogen.remove_identifier_fields)
        )


def _rule_type(field: Field) -> str:
    if field.type in CHOICE_TYPES:
        return field.type
    if field.type == "file":
        return _SHORT_TEXT
    if field.validation == "integer":
        return "int" if _fits_32_bits(field) else _SHORT_TEXT
    if field.type in ("slider", "yesno", "truefalse"):
        return "int"
    for start, rule_type in (("number", "float"), ("date_", "date"), ("datetime_", "datetime")):
        if field.validation.startswith(start):
            return rule_type
    return "string"


def _fits_32_bits(field: Field) -> bool:
    try:
        return float(field.minimum) >= -(2**31) and float(field.maximum) < 2**31
    except ValueError:  # no limit, or one that names another field
        return False
