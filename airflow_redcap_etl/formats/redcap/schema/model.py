"""Schemas as they are stored: plain JSON, with no secret.

History keeps them across releases, so a new field needs a default.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from airflow_redcap_etl.databases.views import LabelView, Lookup
from airflow_redcap_etl.formats.redcap.declared import Column, Table
from airflow_redcap_etl.formats.redcap.project import Project
from airflow_redcap_etl.formats.redcap.rules import RowsType

DATA_SOURCE = "redcap_data_source"
SUFFIX = "redcap_suffix"
PLACE_COLUMNS = ("table_name", "column_name")  # of the tidy layout's codebook
TEXT_TYPES = ("text", "char", "varchar", "key")

PROJECT_INFO_COLUMNS = (
    Column(DATA_SOURCE, "int"),
    Column("api_url", "varchar", 255),
    Column("project_id", "int"),
    Column("project_title", "varchar", 255),
    Column("project_language", "varchar", 255),
)
METADATA_COLUMNS = (
    Column(DATA_SOURCE, "int"),
    *(
        Column(name, "varchar", 255)
        for name in ("table", "table_field", "field_name", "form_name", "field_type")
    ),
    Column("identifier", "varchar", 1),
)
LOOKUP_COLUMNS = (
    Column("lookup_id", "auto"),
    *(Column(name, "text") for name in ("table_name", "field_name", "value", "label")),
)

# Which values show that a form was filled in, and so make a row: none, any that is not blank,
# or those that are also not 0, not matched by the calc pattern, or not like "[not completed]".
Evidence = Literal["none", "any", "nonzero", "unmatched", "unbracketed"]


class Source(Struct, frozen=True, omit_defaults=True):
    """Where a column's value comes from under one suffix."""

    name: str = ""  # of the export column; blank if there is none
    evidence: Evidence = "none"
    decimal_comma: bool = False
    labels: dict[str, str] | None = None  # None unless it is a choice field
    missing_codes: tuple[str, ...] = ()  # values that say why there is none, and load as NULL
    lacks_hours: bool = False  # a time is written as minutes and seconds
    lookup: Lookup | None = None  # where its labels are, if the dictionary does not have them


class ColumnPlan(Struct, frozen=True, omit_defaults=True):
    column: Column
    sources: tuple[Source, ...]  # one for each of the table's full suffixes
    is_checkbox: bool = False
    is_label: bool = False

    @property
    def has_choices(self) -> bool:
        return not self.is_label and any(source.labels is not None for source in self.sources)


class TablePlan(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """In the tidy layout a table has a natural key, and no numbered key or data source."""

    name: str
    prefix: str
    parent: str | None
    key: str
    link: str | None
    rows_types: tuple[RowsType, ...]
    suffixes: tuple[str, ...]  # its own
    full_suffixes: tuple[str, ...]  # each of the parent's, followed by each of its own; or ("",)
    columns: tuple[ColumnPlan, ...]  # those after the keys and the data source
    needs_data: bool  # otherwise every eligible row, or for ROOT every record, makes a row
    continues: str | None = None  # a table that was too wide, whose rows and keys this one shares
    natural_key: int = 0  # as in Table
    form: str = ""  # whose table it is in the tidy layout

    @property
    def table(self) -> Table:
        if self.natural_key:
            return Table(self.name, tuple(c.column for c in self.columns), None, self.natural_key)
        numbers = (Column(name, "int") for name in (self.key, self.link, DATA_SOURCE) if name)
        return Table(self.name, (*numbers, *(plan.column for plan in self.columns)), self.parent)


def natural_plan(name: str, columns: Iterable[ColumnPlan], key: int, form: str = "") -> TablePlan:
    """Return a table of the tidy layout, whose first ``key`` columns identify a row."""
    return TablePlan(
        name=name,
        prefix="",
        parent=None,
        key="",
        link=None,
        rows_types=(),
        suffixes=(),
        full_suffixes=("",),
        columns=tuple(columns),
        needs_data=True,
        natural_key=key,
        form=form,
    )


class Request(Struct, frozen=True):
    """What to ask REDCap for. With neither fields nor forms, it exports everything."""

    fields: tuple[str, ...] = ()
    forms: tuple[str, ...] = ()


class SystemTable(Struct, frozen=True):
    table: Table
    rows: list[list[Any]]


class TaskSchema(Struct, frozen=True, kw_only=True):
    name: str
    number: int
    file: str
    record_id: str
    plans: tuple[TablePlan, ...]  # parents first
    export_columns: tuple[str, ...]
    request: Request
    ignored_calc: tuple[str, int] | None  # a pattern and its flags
    has_label_views: bool
    label_view_suffix: str
    project_info: SystemTable
    metadata: SystemTable
    lookup: SystemTable  # its rows are not yet numbered
    wants_lookup: bool
    log_tables: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    repeats: tuple[tuple[str, str], ...] = ()  # as in Project
    short_id: str = ""  # of the record id's column, if the field's name is too long for it
    project: Project | None = None  # only in the tidy layout
    project_rows: dict[str, list[list[Any]]] = {}  # of the tables that hold no record's data

    @property
    def is_tidy(self) -> bool:
        return self.project is not None

    @property
    def id_column(self) -> str:
        return self.short_id or self.record_id


class StoredNames(Struct, frozen=True, omit_defaults=True):
    """How a database's tables depart from the rules, because of its limits. Keys are full names."""

    relations: dict[str, str] = {}  # the short names of tables and views
    columns: dict[str, dict[str, str]] = {}  # the short names of columns, by table
    parts: dict[str, dict[str, int]] = {}  # by divided table, the part that each column is in

    def notes(self) -> Iterator[str]:
        """Yield a line for the log about each departure."""
        for table, parts in self.parts.items():
            if (count := len({1, *parts.values()})) > 1:
                yield f"Table '{table}' is too wide for one row, so it is stored in {count} parts."
        for name, short in self.relations.items():
            yield f"'{name}' is stored as '{short}'."
        for table, columns in self.columns.items():
            for name, short in columns.items():
                yield f"Column '{name}' of '{table}' is stored as '{short}'."


class MergedSchema(Struct, frozen=True, kw_only=True):
    tables: tuple[Table, ...]  # parents first
    views: tuple[LabelView, ...]
    project_info: SystemTable
    metadata: SystemTable | None
    lookup: SystemTable | None
