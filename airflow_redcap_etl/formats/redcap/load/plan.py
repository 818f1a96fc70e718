"""What a run has decided, stored in the destination so that every later step follows it."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from airflow_redcap_etl.engine.writers.live import Target
from airflow_redcap_etl.formats.redcap.declared import DeclaredLayout
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema
from airflow_redcap_etl.formats.redcap.schema import SystemTable, TaskSchema

Mode = Literal["full", "incremental", "backfill", "records"]
StoredId = str | int | float  # a record id, as a table gives it back


class Removal(Struct, frozen=True):
    """Records that are to be deleted from a retired table."""

    table: str
    source: int
    id_column: str
    ids: list[StoredId]


class EarlierTables(Struct, frozen=True):
    """What earlier loads have left in the database, as far as a writer needs to know it."""

    views: list[str]
    columns: dict[str, tuple[str, ...]]
    layout_hash: str

    def target(
        self, layout: DeclaredLayout, system: Sequence[SystemTable], post_sql: list[str]
    ) -> Target:
        return Target(
            layout=layout.for_engine(),
            shared=[each.table.schema for each in system],
            old_views=self.views,
            loaded_columns=self.columns,
            later_sql=post_sql,
        )


class RecordSelection(Struct, frozen=True):
    """The records of one task that the run loads and removes."""

    batches: list[list[str]]
    fingerprints: dict[str, str]
    gone: list[str]
    due: set[str]  # what an incremental load would have fetched


class Question(NamedTuple):
    column: str
    form: str
    kind: str


class ObservationPlan(Struct, frozen=True, kw_only=True):
    """Says which of a project's columns go to the observation table."""

    project: str
    topic: str
    zone: str
    questions: tuple[Question, ...]


class SourcePlan(Struct, frozen=True, kw_only=True):
    schema: TaskSchema
    exported: tuple[str, ...]
    records_per_page: int
    records: int
    batches: int
    answers: ObservationPlan | None

    @property
    def checkpoint(self) -> str:
        return f"load {self.schema.number}"


class Plan(Struct, frozen=True, kw_only=True):
    mode: Mode
    reason: str
    in_place: bool  # merge into the live tables, rather than swap them
    reports_drift: bool
    layout: DeclaredLayout
    system_tables: tuple[SystemTable, ...]  # project info first
    sources: dict[str, SourcePlan]
    stored: StoredSchema
    earlier: EarlierTables
    removals: tuple[Removal, ...]
    schema_changes: list[str]
    referenced: tuple[str, ...] = ()  # tables with natural keys that users' foreign keys point at
    # These grow with the project, so they are moved into a staging table when the plan is stored.
    selections: dict[str, RecordSelection]
    keeps_history: bool = False

    @property
    def replaces_all(self) -> bool:
        return self.mode == "full" or not self.in_place

    def selected_ids(self, task: str, batch: int | None = None) -> list[str]:
        """Return the ids of one batch, or of all, from a plan that has not been stored."""
        batches = enumerate(self.selections[task].batches)
        return [id for number, ids in batches if batch in (None, number) for id in ids]


class BatchCounts(Struct, kw_only=True):
    """The counts of what one batch, or several, has staged."""

    records: int = 0
    events: int = 0
    rows: dict[str, int] = {}
    rejects: int = 0
    guarded_cells: int = 0
    warnings: list[str] = []

    def add(self, other: "BatchCounts") -> None:
        self.records += other.records
        self.events += other.events
        self.rejects += other.rejects
        self.guarded_cells += other.guarded_cells
        self.warnings += [text for text in other.warnings if text not in self.warnings]
        for name, count in other.rows.items():
            self.rows[name] = self.rows.get(name, 0) + count

    @classmethod
    def total(cls, parts: "Iterable[BatchCounts]") -> "BatchCounts":
        total = cls()
        for part in parts:
            total.add(part)
        return total
