"""How a run ended, for alerts and the UI. Names and counts only, never a record's values."""

from datetime import datetime

from msgspec import Struct

from airflow_redcap_etl.core.status import RejectCount


class Report(Struct, frozen=True, kw_only=True):
    process: str
    run_id: str
    succeeded: bool
    error: str | None = None
    mode: str | None = None
    started_at: datetime | None = None
    finished_at: datetime
    last_success: datetime | None = None  # of a run, this or another, that loaded all there was
    cutoff: datetime | None = None
    rows: dict[str, int] = {}  # written by this run
    rejects: int = 0  # by this run
    has_new_rejects: bool = False
    schema_changes: list[str] = []
    table_rows: dict[str, int] = {}  # now in each table
    parents: dict[str, str] = {}  # of child tables
    reject_counts: list[RejectCount] = []  # now in _etl_rejects


class Mail(Struct, frozen=True, kw_only=True):
    sender: str | None = None  # None: the mail server's, or the setting's
    to: tuple[str, ...]
    subject: str
    body: str
