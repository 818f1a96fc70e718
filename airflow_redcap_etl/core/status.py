"""What a destination remembers about a process."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

Outcome = Literal["running", "success", "failed", "superseded"]
# What a run covers. Only a complete one that succeeds moves the cutoff, counts as fresh or
# triggers what follows. A dry run is never recorded.
Scope = Literal["complete", "partial", "skipped", "dry"]
# A reject with this reason is not bad data, so it is never counted, reported or alerted.
MISSING_DATA_CODE = "missing data code"


class RunRecord(Struct, frozen=True, kw_only=True):
    run_id: str
    trigger: str
    outcome: Outcome
    scope: Scope = "complete"
    started_at: datetime
    finished_at: datetime | None = None
    previous_cutoff: datetime | None = None
    new_cutoff: datetime
    mode: str | None = None  # full, incremental, backfill or records
    reason: str | None = None  # why that mode
    config_hash: str | None = None
    dictionary_hash: str | None = None
    version: str
    rows: dict[str, int] = {}  # written by this run, per table
    rejects: int = 0
    new_rejects: int = 0  # those that were not on record before it
    issues: dict[str, int] = {}  # by kind, the loaded values that break the source's own rules
    schema_changes: list[str] = []
    error: str | None = None  # a line or more for each step that failed

    @property
    def is_complete(self) -> bool:
        return self.outcome == "success" and self.scope == "complete"


class RejectCount(Struct, frozen=True):
    table: str
    field: str
    reason: str
    count: int


class Cut(Struct, frozen=True, kw_only=True):
    """A name for the data as one load left it."""

    name: str
    taken_at: datetime
    loaded_at: datetime
    load_number: int
    records: int  # when it was taken
    forgotten: int  # the records that were removed from it since
    records_checksum: str
    design_checksum: str


class Status(Struct, frozen=True, kw_only=True):
    destination: str
    location: str = ""  # the same, with an Airflow connection looked up
    schema: str = ""
    cutoff: datetime | None = None
    last_full_load: datetime | None = None
    last_success: datetime | None = None  # when the last complete run ended
    fresh_as_of: datetime | None = None  # how far into the source's time that run reached
    failure: RunRecord | None = None  # the last run that failed, until a later one makes up for it
    rows: dict[str, int] = {}  # in each table after the last load
    parents: dict[str, str] = {}  # of child tables
    retired: list[str] = []  # tables that are no longer loaded
    rejects: list[RejectCount] = []
    runs: list[RunRecord] = []  # newest first
    cuts: list[Cut] = []  # newest first
    records_changed: dict[str, int] | None = None  # by run id, if history is kept
