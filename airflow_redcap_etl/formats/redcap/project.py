"""A REDCap project's design, from the API's replies about it."""

import html
import re
from collections import defaultdict
from functools import partial
from typing import Any
from xml.parsers import expat

from msgspec import Struct
from msgspec.structs import replace

from airflow_redcap_etl.core.errors import TransientError

# Columns of an export that are not in the dictionary.
EVENT = "redcap_event_name"
INSTRUMENT = "redcap_repeat_instrument"
INSTANCE = "redcap_repeat_instance"
GROUP = "redcap_data_access_group"
SURVEY_IDENTIFIER = "redcap_survey_identifier"

MAX_LABEL_LENGTH = 500
CHOICE_TYPES = ("checkbox", "dropdown", "radio")
_STATUSES = {"0": "Incomplete", "1": "Unverified", "2": "Complete"}
_UNSEEN = re.compile(
    r"(?is)<!--.*?-->|<(script|style)\b.*?</\1>|\{[a-z]\w*(?::icons)?\}"  # an embedded field
    r"|</?(?:a|b|i|u|s|em|strong|span|font|sub|sup|small|big|mark)(?:\s[^<>]*)?>"
)
_FILLING_TAG = re.compile(
    r"""(?s)@CALC(?:TEXT|DATE)\s*(\(.*)|@(?:DEFAULT|SETVALUE|PREFILL)\s*=\s*("[^"]*"|'[^']*')"""
)
_NAMESPACE = "https://projectredcap.org"

Reply = dict[str, Any]


class Field(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    form: str
    type: str
    label: str = ""  # as plain text
    validation: str = ""
    minimum: str = ""
    maximum: str = ""
    is_identifier: bool = False
    choices: dict[str, str] = {}  # code to label, the missing data codes included
    boxes: dict[str, str] = {}  # of a checkbox: code to export column
    formula: str = ""  # of a calc field or an action tag; editing it changes values unlogged
    takes_missing_codes: bool = True  # the action tag @NOMISSING makes them ordinary values
    # The rest is filled in only for the tidy layout, so that editing it reloads no other layout.
    note: str = ""  # as plain text
    branching: str = ""
    is_required: bool = False
    own_choices: dict[str, str] = {}  # without the missing data codes, and as plain text
    has_external_choices: bool = False  # from a SQL query or an ontology

    @property
    def columns(self) -> list[str]:
        """Return the field's columns in an export."""
        if self.type == "checkbox":
            return list(self.boxes.values())
        return [] if self.type == "descriptive" else [self.name]


class Project(Struct, frozen=True, kw_only=True):
    """Everything about a design that can change tables or exports."""

    id: int
    title: str
    language: str
    is_longitudinal: bool
    has_repeats: bool
    has_surveys: bool
    forms: tuple[str, ...]
    fields: dict[str, Field]  # in dictionary order
    missing_codes: dict[str, str]
    events: dict[str, tuple[str, ...]]  # each event's forms
    repeating_events: tuple[str, ...]
    repeating_instruments: tuple[tuple[str, str], ...]  # event and form
    surveys: tuple[str, ...]

    @property
    def record_id(self) -> str:
        return next(iter(self.fields))

    @property
    def repeating_forms(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(form for _, form in self.repeating_instruments))

    @property
    def repeats(self) -> tuple[tuple[str, str], ...]:
        """Return each event and form that repeats, blank where an export leaves it blank."""
        forms = self.repeating_instruments
        return (
            *((event, "") for event in self.repeating_events),
            *((event if self.is_longitudinal else "", form) for event, form in forms),
        )


def status_field(form: str) -> Field:
    """Return the field that ends every form, which the dictionary leaves out."""
    return Field(name=f"{form}_complete", form=form, type="dropdown", choices=_STATUSES)


def plain_text(label: str) -> str:
    """Return a label without the HTML of REDCap's editor, on one line."""
    text = html.unescape(re.sub(r"</?[A-Za-z][^<>]*>", " ", label))
    return " ".join(text.replace("\0", "").split())


def readable_text(label: str) -> str:
    """Return a label as it reads on the screen, where emphasis does not divide a word."""
    return plain_text(_UNSEEN.sub("", label))


def box_code(code: str) -> str:
    """Return a checkbox code as column names spell it."""
    return code.lower().replace("-", "_").replace(".", "_")


def parse_choices(text: str) -> dict[str, str]:
    """Parse the codes and labels in ``code, label | code, label``.

    A piece with no comma continues the label before it, which held a bar. Where no such label
    comes before, or the piece is a whole number, it is both code and label.
    """
    choices: dict[str, str] = {}
    open_code = None
    for piece in text.split("|"):
        code, comma, label = piece.partition(",")
        code = code.strip()
        if comma:
            choices[code], open_code = label, code
        elif code and open_code is not None and not re.fullmatch(r"-?[0-9]+", code):
            choices[open_code] += f"|{piece}"
        elif code:
            choices[code], open_code = code, None
    return {code: label.strip() for code, label in choices.items()}


def describe_project(
    *,
    info: Reply,
    metadata: list[Reply],
    instruments: list[Reply],
    field_names: list[Reply],
    form_events: list[Reply],
    xml: bytes | None,
    in_full: bool = False,
) -> Project:
    missing_codes = parse_choices(info.get("missing_data_codes") or "")
    listed: dict[str, dict[str, str]] = defaultdict(dict)
    for row in field_names:
        listed[row["original_field_name"]][str(row["choice_value"])] = row["export_field_name"]
    events: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for row in form_events:
        events[row["unique_event_name"]] += (row["form"],)
    elements = _redcap_elements(xml) if xml is not None else defaultdict(list)
    repeating_events = tuple(found["UniqueEventName"] for found in elements["RepeatingEvent"])
    repeating_instruments = tuple(
        (found.get("UniqueEventName", ""), found["RepeatInstrument"])
        for found in elements["RepeatingInstrument"]
    )
    fields = (_field(row, missing_codes, listed[row["field_name"]]) for row in metadata)
    if in_full:
        fields = (_in_full(field, row) for field, row in zip(fields, metadata, strict=True))
    return Project(
        id=int(info["project_id"]),
        title=str(info["project_title"]),
        language=info.get("project_language") or "",
        is_longitudinal=_is_on(info, "is_longitudinal"),
        has_repeats=_is_on(info, "has_repeating_instruments_or_events")
        or bool(repeating_events or repeating_instruments),
        has_surveys=_is_on(info, "surveys_enabled"),
        forms=tuple(row["instrument_name"] for row in instruments),
        fields={field.name: field for field in fields},
        missing_codes=missing_codes,
        events=dict(events),
        repeating_events=repeating_events,
        repeating_instruments=repeating_instruments,
        surveys=tuple(found["form_name"] for found in elements["Surveys"]),
    )


def _is_on(info: Reply, flag: str) -> bool:
    return info.get(flag) in (1, "1")


def _text(row: Reply, key: str) -> str:
    return "" if row.get(key) is None else str(row[key])


def _field(row: Reply, missing_codes: dict[str, str], listed: dict[str, str]) -> Field:
    text = partial(_text, row)
    name, kind, options = row["field_name"], row["field_type"], "select_choices_or_calculations"
    choices = parse_choices(text(options)) | missing_codes if kind in CHOICE_TYPES else {}
    return Field(
        name=name,
        form=row["form_name"],
        type=kind,
        label=plain_text(text("field_label"))[:MAX_LABEL_LENGTH],
        validation=text("text_validation_type_or_show_slider_number"),
        minimum=text("text_validation_min"),
        maximum=text("text_validation_max"),
        is_identifier=text("identifier") == "y",
        choices=choices,
        boxes=_boxes(name, choices, listed) if kind == "checkbox" else {},
        formula=text(options) if kind == "calc" else _tag_formula(kind, text("field_annotation")),
        takes_missing_codes=not re.search(r"@NOMISSING\b", text("field_annotation")),
    )


def _tag_formula(kind: str, annotation: str) -> str:
    """Return what an action tag fills a text field with, if that refers to other fields."""
    found = _FILLING_TAG.findall(annotation) if kind == "text" else []
    return " ".join(formula for formula in map("".join, found) if "[" in formula)


def _in_full(field: Field, row: Reply) -> Field:
    text = partial(_text, row)
    options = text("select_choices_or_calculations")
    choices = parse_choices(options) if field.type in CHOICE_TYPES else {}
    is_ontology = field.type == "text" and re.match(r"\w+:\S", options) is not None
    return replace(
        field,
        label=readable_text(text("field_label")),
        note=readable_text(text("field_note")),
        branching=text("branching_logic").strip(),
        is_required=text("required_field") == "y",
        own_choices={code: readable_text(label) for code, label in choices.items()},
        has_external_choices=field.type == "sql" or is_ontology,
    )


def _boxes(name: str, choices: dict[str, str], listed: dict[str, str]) -> dict[str, str]:
    """Return each column that REDCap lists for a checkbox, under its code in the dictionary."""
    codes = {listed.get(code, f"{name}___{box_code(code)}"): code for code in choices}
    for code, column in listed.items():
        codes.setdefault(column, code)
    exported = set(listed.values())
    return {code: column for column, code in codes.items() if column in exported}


def _redcap_elements(xml: bytes) -> defaultdict[str, list[dict[str, str]]]:
    """Return the attributes of REDCap's own elements in the project XML, by element name."""
    found = defaultdict(list)
    unreadable = TransientError(
        "REDCap's project XML cannot be read, so the repeating forms and surveys are unknown.",
        "If this lasts, check that 'Download metadata only (XML)' works in the project.",
    )

    def collect(tag: str, attributes: dict[str, str]) -> None:
        namespace, _, name = tag.rpartition(" ")
        if namespace == _NAMESPACE or name == "ODM":
            found[name].append({key.rpartition(" ")[2]: text for key, text in attributes.items()})

    def refuse(*_: object) -> None:
        raise unreadable

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = collect
    parser.StartDoctypeDeclHandler = refuse  # REDCap writes none, and entities need one
    # Labels may hold stray bytes and control characters; the names read here never do.
    text = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "", xml.decode(errors="replace"))
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError:
        raise unreadable from None
    if not found["ODM"]:
        raise unreadable
    return found
