"""A REDCap-ETL config once it is read and checked."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from airflow_redcap_etl.core.connections import Address, RedcapEndpoint
from airflow_redcap_etl.core.errors import Problem
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.redcap.config.entries import Entry
from airflow_redcap_etl.formats.redcap.declared import Column

_VARCHAR_255 = Column("", "varchar", 255)


@dataclass(frozen=True)
class TextSource:
    """Rules or SQL, written in a config or in a file of their own."""

    file: Path  # where the text is: the config itself, if it is inline
    key: str  # the property that holds or names it
    first_line: int = 1
    inline: str | None = field(default=None, repr=False)

    def read(self) -> str:
        return read_text(self.file) if self.inline is None else self.inline


@dataclass(frozen=True, kw_only=True)
class Autogen:
    include_survey_fields: bool = False
    include_dag_fields: bool = False
    include_complete_fields: bool = False
    include_file_fields: bool = False
    remove_notes_fields: bool = False
    remove_identifier_fields: bool = False
    non_repeating_fields_table: str | None = None  # set only when combining


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """One project and where it goes. Most fields are named after their property."""

    name: str = ""  # blank for a plain task file
    number: int = 1
    path: Path = Path()

    endpoint: RedcapEndpoint | None = None  # None: the task only runs SQL
    token_env: str = ""  # the variable that holds the token when the task runs
    extract_filter_logic: str | None = field(default=None, repr=False)
    filter_entry: Entry | None = field(default=None, compare=False)  # where that was written
    extracted_record_count_check: bool = True
    batch_size: int | None = None

    is_tidy: bool = False  # it makes a table per form, without rules
    files_to: str = field(default="", repr=False)  # the folder or URL for uploaded files
    includes_log: bool = False
    rules: TextSource | None = None  # None: generate them
    autogen: Autogen = Autogen()
    calc_field_ignore_pattern: re.Pattern[str] | None = None  # for ``search``
    ignore_empty_incomplete_forms: bool = False

    destination: Address = Address(kind="sqlite", database="etl.db")  # noqa: RUF009 (frozen)
    db_primary_keys: bool = True
    db_foreign_keys: bool = True
    table_prefix: str = ""
    label_field_suffix: str = "_label"  # blank: no label columns
    label_views: bool = False
    label_view_suffix: str = "_label_view"
    generated_label_type: Column = Column("", "varchar")  # noqa: RUF009 (frozen)
    generated_record_id_type: Column = _VARCHAR_255
    generated_name_type: Column = _VARCHAR_255
    generated_suffix_type: Column = _VARCHAR_255
    create_lookup_table: bool = False
    lookup_table_name: str = "etl_lookup"
    redcap_project_info_table: str = "redcap_project_info"
    redcap_metadata_table: str = "redcap_metadata"
    pre_sql: tuple[TextSource, ...] = ()
    post_sql: tuple[TextSource, ...] = ()

    db_logging: bool = True
    db_log_table: str = "etl_log"
    db_event_log_table: str = "etl_event_log"
    log_file: Path | None = None
    print_logging: bool = True
    email_errors: bool = False
    email_summary: bool = False
    email_from_address: str | None = None
    email_to_list: tuple[str, ...] = ()
    email_subject: str = "REDCap-ETL Error"
    time_limit: int = 0  # seconds; 0 is none
    timezone: str | None = None  # of log times
    config_name: str | None = None
    cron_job: bool | None = None

    @property
    def writes_csv(self) -> bool:
        return self.destination.kind == "csv"


@dataclass(frozen=True)
class Workflow:
    name: str | None  # None for a plain task file
    path: Path
    tasks: tuple[TaskConfig, ...]
    includes: tuple[Path, ...] = ()
    warnings: tuple[Problem, ...] = ()
