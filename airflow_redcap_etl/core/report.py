"""How a run ended, for alerts and the UI. Names and counts only, never a record's values."""

from datetime import datetime

from msgspec import Struct

from airflow_redcap_etl.core.status import RejectCount, Scope


class ReportedCut(Struct, frozen=True):
    name: str
    taken_at: datetime
    records: int
    forgotten: int  # since it was taken


class Report(Struct, frozen=True, kw_only=True):
    """One run's report. Older releases' reports stay in XCom, so a new field needs a default."""

    process: str
    run_id: str
    succeeded: bool
    scope: Scope = "complete"
    error: str | None = None  # a line or more for each step that failed
    standing_failure: str | None = None  # why a whole load failed, until one makes up for it
    mode: str | None = None
    started_at: datetime | None = None
    finished_at: datetime
    last_success: datetime | None = None  # when the last complete run ended, this or another
    fresh_as_of: datetime | None = None  # how far into the source's time that run reached
    cutoff: datetime | None = None
    rows: dict[str, int] = {}  # written by this run
    rejects: int = 0  # by this run
    has_new_rejects: bool = False
    issues: dict[str, int] = {}  # now in redcap_issues, by kind
    schema_changes: list[str] = []
    table_rows: dict[str, int] = {}  # now in each table
    parents: dict[str, str] = {}  # of child tables
    reject_counts: list[RejectCount] = []  # now in _etl_rejects
    records_changed: int | None = None  # by this run, if history is kept
    cuts: list[ReportedCut] = []  # newest first

    @property
    def is_complete(self) -> bool:
        return self.succeeded and self.scope == "complete"


class Mail(Struct, frozen=True, kw_only=True):
    sender: str | None = None  # None: the mail server's, or the setting's
    to: tuple[str, ...]
    subject: str
    body: str
