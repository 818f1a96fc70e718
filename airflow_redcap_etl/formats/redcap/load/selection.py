"""Works out which records a run fetches, and which have gone."""

import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from airflow_redcap_etl.core.background import in_background
from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.core.run import Run, RunOptions
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.formats.redcap import source
from airflow_redcap_etl.formats.redcap.filters import filter_to_send
from airflow_redcap_etl.formats.redcap.load.snapshot import ProjectSnapshot

# For clocks that disagree, and for saves that were under way at the cutoff.
OVERLAP = timedelta(minutes=90)
# With the 12 hours that an unknown zone adds, this overlaps by more than a day.
OVERLAP_WITHOUT_ZONE = timedelta(hours=14)


@dataclass(frozen=True, repr=False)
class RecordListing:
    """The project's records, as far as the filter lets them in."""

    fingerprints: dict[str, str]  # in REDCap's order
    rows_per_record: float
    exported: list[str]  # the export's columns; without records, those that the tables read
    changed: set[str] = field(default_factory=set)  # by REDCap's own account


def list_records(
    snapshot: ProjectSnapshot, options: RunOptions, since: datetime | None, zone: str | None
) -> RecordListing:
    """List the records, with those saved in the interval asked for or else after ``since``."""
    client, record_id = snapshot.client, snapshot.project.record_id
    start, end = options.start, options.end
    if since and not options.is_partial:
        start = since - (OVERLAP if zone else OVERLAP_WITHOUT_ZONE)
    changed = matching = None
    if start or end:
        changed = in_background(source.list_changed, client, record_id, start, end, zone)
    if logic := filter_to_send(snapshot.task):
        matching = in_background(source.list_ids, client, record_id, filterLogic=logic)
    fingerprints, rows = source.list_records(client, snapshot.project)
    exported = list(snapshot.schema.export_columns)
    if fingerprints:
        params = source.record_params(snapshot.schema.request.fields, snapshot.schema.request.forms)
        exported = source.probe_columns(client, params, list(fingerprints))
    rows_per_record = rows / len(fingerprints) if fingerprints else 1
    if matching:  # a record added since the listing has no fingerprint, so is fetched again later
        fingerprints = {record: fingerprints.get(record, "") for record in matching.result()}
    return RecordListing(
        fingerprints, rows_per_record, exported, set(changed.result() if changed else ())
    )


def due_records(listing: RecordListing, known: dict[str, str]) -> list[str]:
    """Return the records that were saved since the cutoff, are new, or have another fingerprint."""
    fingerprints = listing.fingerprints.items()
    return [r for r, found in fingerprints if r in listing.changed or known.get(r) != found]


def requested_records(listing: RecordListing, run: Run) -> list[str]:
    """Return the records that a partial run asks for, by their ids or by when they were saved."""
    options, known = run.options, listing.fingerprints
    for name in options.records:  # "3 6" is not split, since one id may have a space in it
        if name not in known and all(
            part in known for part in re.split(r"[\s;]+", name.strip(";"))
        ):
            raise EtlError(
                f"Some ids in {run.option_name('records')} are separated by spaces or semicolons.",
                "Separate them with commas, as in 101,102.",
            )
    chosen = set(options.records or listing.changed)
    if options.records and (options.start or options.end):
        chosen &= listing.changed
    return [record for record in known if record in chosen]


def confirm_gone(snapshot: ProjectSnapshot, gone: list[str]) -> None:
    """Ask for the missing records by id, since a listing can be cut short without a sign."""
    logic, record_id = filter_to_send(snapshot.task), snapshot.project.record_id
    for some in in_groups(gone, source.MAX_VARIABLES):
        found = source.list_ids(snapshot.client, record_id, filterLogic=logic, records=some)
        if set(found) & set(some):
            raise TransientError("REDCap's list of records lacked some that it does have.")


def stores_ids_exactly(snapshot: ProjectSnapshot, listing: RecordListing, db: Adapter) -> bool:
    """Say whether the id column gives back each id as it is. Fail if it would confuse two."""
    column = snapshot.task.generated_record_id_type
    fix = "Set generated_record_id_type to 'varchar(255)'."
    if column.type in ("text", "char", "varchar"):
        longest = max(map(len, listing.fingerprints), default=0)
        if column.size and longest > column.size and db.capabilities.storage.enforces_sizes:
            raise EtlError(
                f"Record ids have up to {longest} characters, too many for their column.", fix
            )
        return True
    try:
        numbers = {record: int(record) for record in listing.fingerprints if record.isascii()}
    except ValueError:
        numbers = {}
    in_range = {number for number in numbers.values() if abs(number) < 2**31}
    if len(in_range) < len(listing.fingerprints) or column.type not in ("int", "float"):
        raise EtlError(f"The record ids are not all distinct values of type {column.type}.", fix)
    return column.type == "int" and all(str(n) == record for record, n in numbers.items())
