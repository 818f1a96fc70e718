"""A REDCap project as plain data: its dictionary, its layout and its records."""

import dataclasses
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple

Field = dict[str, str]  # a row of the data dictionary, under the API's keys
Value = str | int | Iterable[str]  # a checkbox takes the codes that are ticked


def field(
    name: str,
    kind: str = "text",
    *,
    form: str = "main",
    label: str = "",
    choices: str = "",
    validation: str = "",
    limits: tuple[int | str, int | str] = ("", ""),
    identifier: bool = False,
) -> Field:
    return {
        "field_name": name,
        "form_name": form,
        "section_header": "",
        "field_type": kind,
        "field_label": label or title_of(name),
        "select_choices_or_calculations": choices,
        "field_note": "",
        "text_validation_type_or_show_slider_number": validation,
        "text_validation_min": str(limits[0]),
        "text_validation_max": str(limits[1]),
        "identifier": "y" if identifier else "",
        "branching_logic": "",
        "required_field": "",
        "custom_alignment": "",
        "question_number": "",
        "matrix_group_name": "",
        "matrix_ranking": "",
        "field_annotation": "",
    }


def title_of(name: str) -> str:
    return name.replace("_", " ").capitalize()


def checkbox_column(name: str, code: str) -> str:
    return f"{name}___{code.lower().replace('-', '_').replace('.', '_')}"


class Column(NamedTuple):
    """One column of a record export."""

    name: str
    form: str
    field: str
    choice: str = ""  # of a checkbox
    unsaved: str = ""  # what it holds on a row of its form until something is saved


class Place(NamedTuple):
    """The event, repeating instrument and instance that identify one of a record's rows."""

    event: str = ""
    instrument: str = ""
    instance: int = 0


class LogLine(NamedTuple):
    at: datetime
    action: str
    details: str = ""
    record: str = ""


@dataclass
class Record:
    rows: dict[Place, dict[str, str]] = dataclasses.field(default_factory=dict)
    changes: list[datetime] = dataclasses.field(default_factory=list)
    group: str = ""  # its data access group
    files: dict[tuple[Place, str], bytes] = dataclasses.field(default_factory=dict)  # by field too


@dataclass(kw_only=True)
class Project:
    fields: list[Field]  # the first is the record id
    title: str = "Study"
    project_id: int = 1
    token: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16).upper())
    events: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # and their forms
    repeating_events: tuple[str, ...] = ()
    repeating_forms: tuple[tuple[str, str], ...] = ()  # (event, form); a classic event is ""
    surveys: tuple[str, ...] = ()
    missing_codes: str = ""  # written like choices: "UNK, Unknown | NASK, Not asked"
    timezone: tzinfo = UTC  # the server's
    records: dict[str, Record] = dataclasses.field(default_factory=dict)
    log: list[LogLine] = dataclasses.field(default_factory=list)

    @property
    def id_field(self) -> str:
        return self.fields[0]["field_name"]

    @property
    def forms(self) -> list[str]:
        return list(dict.fromkeys(field["form_name"] for field in self.fields))

    @property
    def repeats(self) -> bool:
        return bool(self.repeating_events or self.repeating_forms)

    def columns(self) -> list[Column]:
        """Return every column after the row's key, in export order, with survey timestamps."""
        columns = []
        for form in self.forms:
            if form in self.surveys:
                columns.append(Column(f"{form}_timestamp", form, ""))
            for field in self.fields[1:]:
                if field["form_name"] == form:
                    columns += self._columns_of(field)
            columns.append(Column(f"{form}_complete", form, f"{form}_complete", unsaved="0"))
        return columns

    def forms_at(self, place: Place) -> list[str]:
        if place.instrument:
            return [place.instrument]
        forms = self.events[place.event] if self.events else self.forms
        return [form for form in forms if (place.event, form) not in self.repeating_forms]

    def form_of(self, name: str) -> str:
        return next((row["form_name"] for row in self.fields if row["field_name"] == name), "")

    def place_of(self, form: str, event: str, instance: int) -> Place:
        if (event, form) in self.repeating_forms:
            return Place(event, form, instance)
        return Place(event, "", instance if event in self.repeating_events else 0)

    def save(
        self,
        record_id: str,
        values: Mapping[str, Value],
        *,
        event: str = "",
        instance: int = 1,
        group: str | None = None,
        at: datetime | str | None = None,
    ) -> None:
        """Add or edit a record. Each value goes to the row that its form belongs on."""
        action = f"{'Update' if record_id in self.records else 'Create'} record {record_id}"
        record, cells = self.records.setdefault(record_id, Record()), list(self._cells(values))
        record.changes.append(self.moment(at))
        details = ", ".join(f"{column.name} = '{text}'" for column, text in cells)
        self.log.append(LogLine(record.changes[-1], action, details, record_id))
        if group is not None:
            record.group = group
        base = self.place_of("", event, instance)
        if self.forms_at(base):
            record.rows.setdefault(base, {})
        for column, text in cells:
            place = self.place_of(column.form, event, instance)
            if column.form not in self.forms_at(place):
                raise ValueError(f"The event {event!r} has no form {column.form!r}")
            record.rows.setdefault(place, {})[column.name] = text

    def upload(
        self,
        record_id: str,
        field_name: str,
        file_name: str,
        content: bytes,
        *,
        event: str = "",
        instance: int = 1,
        at: datetime | str | None = None,
    ) -> None:
        """Put a file in a field, or replace it. Saving a blank in the field deletes it."""
        self.save(record_id, {field_name: file_name}, event=event, instance=instance, at=at)
        place = self.place_of(self.form_of(field_name), event, instance)
        self.records[record_id].files[place, field_name] = content

    def moment(self, at: datetime | str | None) -> datetime:
        """Return a time with its zone, which is the server's unless given. None means now."""
        moment = datetime.fromisoformat(at) if isinstance(at, str) else at or datetime.now(UTC)
        return moment.replace(microsecond=0, tzinfo=moment.tzinfo or self.timezone)

    def _columns_of(self, field: Field) -> list[Column]:
        name, form = field["field_name"], field["form_name"]
        if field["field_type"] == "descriptive":
            return []
        if field["field_type"] != "checkbox":
            return [Column(name, form, name)]
        choices = f"{field['select_choices_or_calculations']}|{self.missing_codes}".split("|")
        codes = [choice.partition(",")[0].strip() for choice in choices if "," in choice]
        return [Column(checkbox_column(name, code), form, name, code, "0") for code in codes]

    def _cells(self, values: Mapping[str, Value]) -> Iterable[tuple[Column, str]]:
        columns = {column.name: column for column in self.columns()}
        for name, value in values.items():
            if isinstance(value, str | int):
                yield columns[name], str(value)
                continue
            ticked = {columns[checkbox_column(name, code)] for code in value}
            for column in columns.values():
                if column.field == name:
                    yield column, "1" if column in ticked else "0"
