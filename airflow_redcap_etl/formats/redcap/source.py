"""Reads a REDCap project's design, record ids and columns through the API."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import replace

from airflow_redcap_etl.core.background import in_background
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.redcap.client import Params, RedcapClient
from airflow_redcap_etl.formats.redcap.failures import RefusedError
from airflow_redcap_etl.formats.redcap.project import (
    EVENT,
    GROUP,
    INSTANCE,
    INSTRUMENT,
    Project,
    describe_project,
    status_field,
)
from airflow_redcap_etl.formats.redcap.replies import count_bad_bytes, describe_bad_bytes, text_of

MAX_VARIABLES = 900  # PHP's max_input_vars is 1000 by default
RAW_RECORDS = {
    "type": "flat",
    "rawOrLabel": "raw",
    "rawOrLabelHeaders": "raw",
    "exportCheckboxLabel": "false",
}
# The world's clocks run from 12 hours behind UTC to 14 ahead.
FURTHEST_BEHIND, FURTHEST_AHEAD = timedelta(hours=-12), timedelta(hours=14)
HOUR = timedelta(hours=1)
DESIGN_RIGHT = "Project Design and Setup"

T = TypeVar("T")
RowKey = tuple[object, ...]  # event, instrument, instance and group


class Listing(NamedTuple):
    fingerprints: dict[str, str]  # record id -> a digest of its events, instances and group
    rows: int


def _rows(body: bytes) -> list[dict[str, Any]]:
    return msgspec.json.decode(text_of(body), type=list[dict[str, Any]])


def read_project(
    client: RedcapClient,
    needs_surveys: bool,
    warn: Callable[[str], None] = lambda text: None,
    in_full: bool = False,
) -> Project:
    """Read the project's design.

    ``in_full`` adds what the tidy layout needs, and works without the right to see the design.
    """
    bad_bytes: Counter[str] = Counter()

    def info(body: bytes) -> dict[str, Any]:
        reply = msgspec.json.decode(text_of(body), type=dict[str, Any])
        if "project_id" not in reply:
            raise ValueError
        bad_bytes.update(count_bad_bytes(body))
        return reply

    def some_rows(content: str, body: bytes) -> list[dict[str, Any]]:
        if not (rows := _rows(body)):
            raise ValueError
        if content == "metadata":
            bad_bytes.update(count_bad_bytes(body, named_by="field_name"))
        return rows

    def whole_xml(body: bytes) -> bytes:
        if not body.rstrip().endswith(b"</ODM>"):
            raise ValueError
        return body

    # This request goes alone, so that a wrong token or a ban costs only one.
    about = client.request("project", info)
    tables = {
        content: in_background(client.request, content, partial(some_rows, content))
        for content in ("metadata", "instrument", "exportFieldNames")
    }
    refused = []

    def request(content: str, parse: Callable[[bytes], T], params: Params) -> T | None:
        ask = partial(client.request, content, parse, params)
        if (reply := if_permitted(ask) if in_full else ask()) is None:
            refused.append(content)
        return reply

    xml, form_events = None, None
    if needs_surveys or about.get("has_repeating_instruments_or_events") not in (0, "0"):
        xml = in_background(request, "project_xml", whole_xml, {"returnMetadataOnly": "true"})
    if about.get("is_longitudinal") in (1, "1"):
        form_events = request("formEventMapping", _rows, {})
    project = describe_project(
        info=about,
        metadata=tables["metadata"].result(),
        instruments=tables["instrument"].result(),
        field_names=tables["exportFieldNames"].result(),
        form_events=form_events or [],
        xml=xml.result() if xml else None,
        in_full=in_full,
    )
    if bad_bytes:
        warn(describe_bad_bytes(bad_bytes, "the project's design"))
    if refused:
        warn(
            "REDCap refused to describe the project's setup, so its events, repeating forms and"
            f" surveys are worked out from its records. {needs_right(DESIGN_RIGHT)}"
        )
        return _with_setup_from_records(client, project, "project_xml" in refused)
    return project


def if_permitted(ask: Callable[[], T]) -> T | None:
    """Return None if REDCap refuses. Its wording for a missing right differs from call to call."""
    try:
        return ask()
    except RefusedError:
        return None


def needs_right(right: str) -> str:
    return f"To mend this, give the token's user the right '{right}'."


def read_rows(
    client: RedcapClient, content: str, params: Params | None = None
) -> list[dict[str, Any]]:
    return client.request(content, _rows, params)


def _with_setup_from_records(client: RedcapClient, project: Project, lacks_xml: bool) -> Project:
    statuses = [status_field(form).name for form in project.forms][:MAX_VARIABLES]
    records = _list(client, project.record_id, {"fields": [project.record_id, *statuses]})
    rows = sorted({(str(k[0]), str(k[1]), bool(k[2])) for own in records.values() for k in own})
    if project.is_longitudinal and not project.events:
        project = replace(project, events={event: project.forms for event, _, _ in rows})
    if not lacks_xml:
        return project
    columns = probe_columns(client, record_params((), ()), list(records)) if records else []
    stamps = set(columns) - project.fields.keys()
    return replace(
        project,
        repeating_events=tuple(event for event, form, repeats in rows if repeats and not form),
        repeating_instruments=tuple((event, form) for event, form, _ in rows if form),
        surveys=tuple(form for form in project.forms if f"{form}_timestamp" in stamps),
    )


def _list(client: RedcapClient, record_id: str, params: Params) -> dict[str, list[RowKey]]:
    """Return each record's rows. This reply grows with the project, so it is read row by row."""
    keys = [(name, str | int | None, "") for name in (EVENT, INSTRUMENT, INSTANCE, GROUP)]
    row = msgspec.defstruct("Row", [("id", str | int), *keys], rename={"id": record_id}, gc=False)
    decode = msgspec.json.Decoder(row).decode

    def parse(body: bytes) -> dict[str, list[RowKey]]:
        records: dict[str, list[RowKey]] = defaultdict(list)
        shared: dict[RowKey, RowKey] = {}
        for raw in msgspec.json.decode(body, type=list[msgspec.Raw]):
            cells = msgspec.structs.astuple(decode(text_of(raw)))
            records[str(cells[0])].append(shared.setdefault(key := cells[1:], key))
        return records

    return client.request("record", parse, {**RAW_RECORDS, "fields": [record_id], **params})


def list_ids(client: RedcapClient, record_id: str, **params: str | Sequence[str]) -> list[str]:
    """Return the distinct ids in REDCap's order. Some versions refuse blank parameters."""
    return list(_list(client, record_id, {name: value for name, value in params.items() if value}))


def list_records(client: RedcapClient, project: Project) -> Listing:
    """Return every record's fingerprint, which shows deletions that the date filter may not."""
    # A repeating form's rows come only with one of its fields.
    statuses = [status_field(form).name for form in project.repeating_forms][:MAX_VARIABLES]
    params: Params = {"fields": [project.record_id, *statuses], "exportDataAccessGroups": "true"}
    keys = _list(client, project.record_id, params)

    @cache
    def digest(rows: frozenset[RowKey]) -> str:
        text = sorted(",".join(str(part or "") for part in key) for key in rows)
        return hashlib.blake2b(repr(text).encode(), digest_size=8).hexdigest()

    fingerprints = {record: digest(frozenset(own)) for record, own in keys.items()}
    return Listing(fingerprints, sum(map(len, keys.values())))


def list_changed(
    client: RedcapClient,
    record_id: str,
    start: datetime | None,
    end: datetime | None,
    zone: str | None,
) -> list[str]:
    """Return the records saved in an interval, or a few more. REDCap wants its own wall clock."""

    def readings(moment: datetime, other: timedelta) -> list[datetime]:
        # When the clocks go back an hour repeats, and either offset may be the one that counts.
        offsets = [FURTHEST_BEHIND, FURTHEST_AHEAD]
        if zone:
            moments = (moment, moment + other)
            offsets = [m.astimezone(ZoneInfo(zone)).utcoffset() or timedelta() for m in moments]
        return [moment + offset for offset in offsets]

    utc, bounds = ZoneInfo("UTC"), {}
    if start:
        bounds["dateRangeBegin"] = min(readings(start.astimezone(utc), HOUR))
    if end:
        bounds["dateRangeEnd"] = max(readings(end.astimezone(utc), -HOUR))
    texts = {name: f"{moment:%Y-%m-%d %H:%M:%S}" for name, moment in bounds.items()}
    return list_ids(client, record_id, **texts)


def record_params(fields: Sequence[str], forms: Sequence[str]) -> dict[str, str | Sequence[str]]:
    extras = {"exportSurveyFields": "true", "exportDataAccessGroups": "true"}
    return {**RAW_RECORDS, **extras, "fields": fields, "forms": forms}


def probe_columns(client: RedcapClient, params: Params, ids: Sequence[str]) -> list[str]:
    """Return the columns that an export really has. Export rights drop some without a word."""
    for attempt in range(3):  # a record may just have been deleted, or a reply be empty
        rows = client.request("record", _rows, {**params, "records": [ids[attempt % len(ids)]]})
        if rows:
            return list(rows[0])
    raise EtlError(
        "REDCap lists records that it then does not export.",
        "If the token's export rights hash the record id, give its user Full Data Set rights"
        " on the first form.",
    )
