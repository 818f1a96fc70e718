"""Reads the labels that the dictionary lacks: of events, groups, and SQL and ontology fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from airflow_redcap_etl.core.background import in_background
from airflow_redcap_etl.core.errors import TransientError, listed
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.formats.redcap.client import Params, RedcapClient
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.filters import filter_to_send
from airflow_redcap_etl.formats.redcap.project import Field, Project, Reply, readable_text
from airflow_redcap_etl.formats.redcap.replies import text_of
from airflow_redcap_etl.formats.redcap.source import (
    DESIGN_RIGHT,
    MAX_VARIABLES,
    RAW_RECORDS,
    if_permitted,
    list_ids,
    needs_right,
    read_rows,
)
from airflow_redcap_etl.formats.redcap.tidy.forms import is_loaded, missing_codes
from airflow_redcap_etl.formats.redcap.tidy.tables import CHOICES, EVENTS, GROUPS, ID_LENGTH

_NAMES_AT_ONCE = MAX_VARIABLES // 2  # of fields, and of records
Warn = Callable[[str], None]


@dataclass(frozen=True, repr=False)
class Labels:
    events: list[Reply]
    arms: list[Reply]
    groups: list[Reply]
    choices: dict[str, dict[str, str]]  # by field, the codes in use; a label is blank if unknown


def read_labels(client: RedcapClient, task: TaskConfig, project: Project, warn: Warn) -> Labels:
    contents = ("dag", "event", "arm") if project.is_longitudinal else ("dag",)
    asked = {c: in_background(if_permitted, partial(read_rows, client, c)) for c in contents}
    fields = [
        field
        for field in project.fields.values()
        if field.has_external_choices and is_loaded(field, task.autogen)
    ]
    choices: dict[str, dict[str, str]] = {}
    for some in in_groups(fields, _NAMES_AT_ONCE):
        choices |= _external_choices(client, task, project, some, warn)
    replies = {content: reply.result() for content, reply in asked.items()}
    if replies["dag"] is None:
        warn(
            f"REDCap refused to list the data access groups, so {GROUPS.name} is empty."
            f" {needs_right('Data Access Groups')}"
        )
    if None in (replies.get("event", []), replies.get("arm", [])):
        warn(
            f"REDCap refused to list the events or arms, so {EVENTS.name} lacks their labels."
            f" {needs_right(DESIGN_RIGHT)}"
        )
    events, arms, groups = (replies.get(content) or [] for content in ("event", "arm", "dag"))
    return Labels(events, arms, groups, choices)


def _external_choices(
    client: RedcapClient, task: TaskConfig, project: Project, fields: Sequence[Field], warn: Warn
) -> dict[str, dict[str, str]]:
    """No call lists these choices, so one record that has each code is exported with labels."""
    record_id, names = project.record_id, [field.name for field in fields]

    params: Params = {**RAW_RECORDS, "fields": [record_id, *names]}

    def export(kind: str, records: Sequence[str]) -> list[Reply]:
        return read_rows(client, "record", {**params, "rawOrLabel": kind, "records": records})

    logic = filter_to_send(task)
    chosen = set(list_ids(client, record_id, filterLogic=logic)) if logic else None

    def find_examples(body: bytes) -> dict[str, dict[str, str]]:
        """Return a record for each field and code. The reply is long, so it is read row by row."""
        found: dict[str, dict[str, str]] = {name: {} for name in names}
        for raw in msgspec.json.decode(text_of(body), type=list[msgspec.Raw]):
            row = msgspec.json.decode(raw, type=Reply)
            if chosen is None or str(row[record_id]) in chosen:
                for name in names:
                    found[name].setdefault(str(row.get(name) or ""), str(row[record_id]))
        return found

    all_examples = client.request("record", find_examples, params)
    choices, holders = {}, set[str]()
    for field in fields:
        examples = all_examples[field.name]
        no_codes = {"", *missing_codes(field, project)}
        codes = [c for c in examples if c not in no_codes and can_be_key(c)]
        choices[field.name] = dict.fromkeys(sorted(codes), "")
        holders.update(examples[code] for code in codes)
    ids = sorted(holders)
    for some in in_groups(ids, _NAMES_AT_ONCE):
        before, labelled = export("raw", some), if_permitted(partial(export, "label", some))
        if labelled is None:
            warn(
                f"REDCap refused to export labels, so {CHOICES.name} has none for {listed(names)}."
            )
            break
        # Rows pair only by their order, which an edit between the exports would upset.
        if len(before) != len(labelled) or before != export("raw", some):
            raise TransientError("Records were edited while their labels were being read.")
        for raw, shown in zip(before, labelled, strict=True):
            for name in names:
                if (code := str(raw.get(name) or "")) in choices[name]:
                    choices[name][code] = readable_text(str(shown.get(name) or ""))
    return choices


def can_be_key(code: str) -> bool:
    """Say whether a key can hold a value, which may be free text where a code is expected."""
    return len(code) <= ID_LENGTH and code == code.strip() and "\0" not in code
