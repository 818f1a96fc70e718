"""The columns that one FIELD rule makes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from msgspec.structs import replace

from airflow_redcap_etl.core.errors import suggestion
from airflow_redcap_etl.databases.schema import StandardType
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.declared import Column
from airflow_redcap_etl.formats.redcap.project import (
    CHOICE_TYPES,
    GROUP,
    MAX_LABEL_LENGTH,
    SURVEY_IDENTIFIER,
    Field,
    Project,
    box_code,
    plain_text,
    status_field,
)
from airflow_redcap_etl.formats.redcap.rules import FieldRule
from airflow_redcap_etl.formats.redcap.schema.model import ColumnPlan, Evidence, Source

INTEGER = re.compile(r"[-+]?[0-9]{1,9}")


class UnusableRule(Exception):
    """Why a rule makes no column, and the remedy."""


def exportable_fields(project: Project) -> dict[str, Field]:
    """Return all that a rule can name, including the columns that REDCap adds."""
    fields = [field for field in project.fields.values() if field.type != "descriptive"]
    added = [Field(name=name, form="", type="system") for name in (GROUP, SURVEY_IDENTIFIER)]
    added += [status_field(form) for form in project.forms]
    if project.has_surveys:
        added += [Field(name=f"{f}_timestamp", form=f, type="timestamp") for f in project.forms]
    for field in fields:
        added += [Field(name=name, form=field.form, type="box") for name in field.boxes.values()]
    return {field.name: field for field in added + fields}


@dataclass(frozen=True)
class FieldColumns:
    task: TaskConfig
    project: Project
    rule: FieldRule
    name: str  # of the column, or the stem of a checkbox's columns
    fields: tuple[Field | None, ...]  # what the rule names under each of the table's suffixes

    def check(self, known: Iterable[str]) -> None:
        """Raise UnusableRule unless the rule suits its field under at least one suffix."""
        rule, found = self.rule, self._found
        if not found:
            cause = f"Field not found in REDCap: '{rule.field}'."
            raise UnusableRule(cause, suggestion(rule.field, known))
        if not any(map(self._suits, found)):
            cause = f"Field '{found[0].name}' is of type {found[0].type}, not {rule.type}."
            raise UnusableRule(cause, "Change the rule's type.")

    def columns(self) -> Iterator[ColumnPlan]:
        has_choices = any(field.type in CHOICE_TYPES for field in self._found)
        labels = (label for field in self._found for label in field.choices.values())
        label_type = self.task.generated_label_type.type
        label_size = _longest(labels) if label_type in ("char", "varchar") else None
        for plan in self._boxes() if self.rule.type == "checkbox" else [self._single()]:
            yield replace(plan, column=replace(plan.column, comment=self._comment(plan)))
            if has_choices and self.task.label_field_suffix:
                name = plan.column.name + self.task.label_field_suffix
                column = Column(name, label_type, label_size)
                yield ColumnPlan(column, plan.sources, plan.is_checkbox, is_label=True)

    def _comment(self, plan: ColumnPlan) -> str:
        """Return the field's label and, for a checkbox, that of the column's own box."""
        label = self._found[0].label
        boxes = [
            source.labels["1"] for source in plan.sources if plan.is_checkbox and source.labels
        ]
        return f"{label} ({plain_text(boxes[0])})"[:MAX_LABEL_LENGTH] if boxes else label

    def choices(self) -> list[tuple[str, str]]:
        """Return the codes and labels, as the lookup table lists them."""
        pairs = []
        for field in self._found:
            for code, label in field.choices.items():
                is_box = field.type == "checkbox" and code not in self.project.missing_codes
                pairs.append((box_code(code) if is_box else code, label))
        return list(dict.fromkeys(pairs))

    def unlisted_boxes(self) -> list[str]:
        """Return the columns that a checkbox's choices call for, but REDCap does not export."""
        return [
            name
            for field in self._found
            for code in field.choices
            if field.type == "checkbox" and code not in field.boxes
            if (name := f"{field.name}___{box_code(code)}") not in field.columns
        ]

    @property
    def _found(self) -> list[Field]:
        return [field for field in self.fields if field]

    def _suits(self, field: Field) -> bool:
        kind = self.rule.type
        if "checkbox" in (kind, field.type):
            return kind == field.type
        # REDCap-ETL tells radio from dropdown only for a name that is in the dictionary as written.
        is_exact = field.name == self.rule.field and field.name in self.project.fields
        return kind not in CHOICE_TYPES or field.type in ([kind] if is_exact else CHOICE_TYPES)

    def _boxes(self) -> Iterator[ColumnPlan]:
        by_ending: dict[str, list[Source]] = {}
        for position, field in enumerate(self.fields):
            if not field:
                continue
            for code, name in field.boxes.items():
                ending = name.removeprefix(field.name)
                sources = by_ending.setdefault(ending, [Source()] * len(self.fields))
                sources[position] = Source(
                    name, "nonzero", labels={"1": field.choices.get(code, code)}
                )
        for ending, sources in by_ending.items():
            yield ColumnPlan(Column(self.name + ending, "int"), tuple(sources), is_checkbox=True)

    def _single(self) -> ColumnPlan:
        sources = tuple(self._source(field) if field else Source() for field in self.fields)
        return ColumnPlan(self._column(), sources)

    def _column(self) -> Column:
        kind = self.rule.type
        if kind in CHOICE_TYPES:
            codes = {code for field in self._found for code in field.choices}
            if _are_distinct_integers(codes):
                return Column(self.name, "int")
            return Column(self.name, "varchar", _longest(codes))
        size = self.rule.size if kind in ("char", "varchar", "datetime") else None
        return Column(self.name, "text" if kind == "string" else cast(StandardType, kind), size)

    def _source(self, field: Field) -> Source:
        return Source(
            field.name,
            self._evidence(field),
            decimal_comma=field.validation.endswith("comma_decimal"),
            labels=field.choices if field.type in CHOICE_TYPES else None,
            missing_codes=self._missing_codes(field),
        )

    def _missing_codes(self, field: Field) -> tuple[str, ...]:
        """Return the codes that would pass for a number or a date, or be rejected as bad ones."""
        is_entered = field.name in self.project.fields and field.name != self.project.record_id
        # Generated rules put an integer without limits in a varchar, where it is still a number.
        is_number = self.rule.type == "varchar" and field.validation == "integer"
        is_measure = is_number or self.rule.type in ("int", "float", "date", "datetime")
        applies = is_entered and is_measure and field.takes_missing_codes
        return tuple(self.project.missing_codes) if applies else ()

    def _evidence(self, field: Field) -> Evidence:
        if field.name in (self.project.record_id, GROUP, SURVEY_IDENTIFIER):
            return "none"
        if self.rule.field.endswith("_timestamp") or field.type == "timestamp":
            return "unbracketed" if self.rule.type == "datetime" else "any"
        if self.task.ignore_empty_incomplete_forms and field.name.endswith("_complete"):
            return "nonzero"
        if field.type == "calc" and self.task.calc_field_ignore_pattern:
            return "unmatched"
        return "any"


def _are_distinct_integers(codes: set[str]) -> bool:
    numbers = {int(code) for code in codes if len(code) <= 9 and INTEGER.fullmatch(code)}
    return len(numbers) == len(codes)


def _longest(texts: Iterable[str]) -> int:
    return max([1, *(len(text.encode()) for text in texts)])
