"""Decides, for one database, what to load and how. Nothing is written."""

from collections.abc import Collection
from datetime import datetime

import msgspec
import sqlalchemy as sa

from airflow_redcap_etl.core.background import in_background
from airflow_redcap_etl.core.errors import counted
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.core.process import MAX_BATCHES
from airflow_redcap_etl.core.run import RunOptions, utc_now
from airflow_redcap_etl.databases.observations import OBSERVATION
from airflow_redcap_etl.engine.writers.live import LiveTables
from airflow_redcap_etl.formats.redcap.declared import DeclaredLayout
from airflow_redcap_etl.formats.redcap.extraction import page_size
from airflow_redcap_etl.formats.redcap.load import (
    changes,
    observations,
    retired,
    selection,
    starting,
)
from airflow_redcap_etl.formats.redcap.load.block_list import BlockList
from airflow_redcap_etl.formats.redcap.load.connections import Context, LoadDatabase
from airflow_redcap_etl.formats.redcap.load.design import Design, design_of
from airflow_redcap_etl.formats.redcap.load.history import obstacles
from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore
from airflow_redcap_etl.formats.redcap.load.plan import (
    EarlierTables,
    Mode,
    Plan,
    RecordSelection,
    Removal,
    SourcePlan,
)
from airflow_redcap_etl.formats.redcap.load.records import loaded_fingerprints
from airflow_redcap_etl.formats.redcap.load.retired import RetiredRecords
from airflow_redcap_etl.formats.redcap.load.review import Review
from airflow_redcap_etl.formats.redcap.load.run_log import logged_under
from airflow_redcap_etl.formats.redcap.load.selection import RecordListing
from airflow_redcap_etl.formats.redcap.load.snapshot import ProjectSnapshot, for_each_task
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema
from airflow_redcap_etl.formats.redcap.load.table_checks import refuse_refill, why_not_intact

MAX_PAGES_HELD = 16  # where one writer at a time means that a batch is read before it is written
_PERIODIC = "the last full load is older than the setting 'full_every' allows"


class Planner:
    """Plans one database's load. Without guards, it plans as if nothing had been loaded."""

    def __init__(self, context: Context, database: LoadDatabase, is_guarded: bool = True) -> None:
        self.context, self.settings, self.options = context, context.job.settings, context.options
        self.database, self.db, self.is_guarded = database, database.db, is_guarded
        self.state = database.destination.state()
        self.last_design = self.state.details_as(StoredSchema) if is_guarded else None
        self.last = None if self.last_design and self.last_design.was_reset else self.last_design

    def plan(self, overflowing: Collection[str] = ()) -> Plan:
        design = design_of(self.context, self.database, overflowing)
        snapshots = {snapshot.task.name: snapshot for snapshot in design.snapshots}
        versions = {name: in_background(s.client.version) for name, s in snapshots.items()}
        zone = self.settings.redcap_timezone
        since = self.state.cutoff if self.settings.incremental and not self.options.full else None
        listings = for_each_task(
            self.context,
            self.database.sources,
            lambda task: selection.list_records(snapshots[task.name], self.options, since, zone),
        )
        pairs = list(zip(design.snapshots, listings, strict=True))
        has_exact_ids = True
        for snapshot, listing in pairs:
            with logged_under(snapshot.task):
                has_exact_ids &= selection.stores_ids_exactly(snapshot, listing, self.db)
        answers = {n: observations.plan_for(self.context, s, self.db) for n, s in snapshots.items()}
        stored = StoredSchema(
            sources={s.task.name: changes.stored_source(s, each.exported) for s, each in pairs},
            columns={table.name: tuple(table.names) for table in design.layout.tables},
            views={view.name: view.table for view in design.layout.views},
            parents={table.name: table.parent for table in design.layout.tables if table.parent},
            layout_hash=design.digest(has_exact_ids, answers),
            project_rows=design.system[0].rows,
            stored_names=design.stored_names,
            is_tidy=any(task.is_tidy for task in self.database.sources),
        )
        with self.database.destination.reading() as current:
            stored = msgspec.structs.replace(
                stored,
                retired=retired.retired_tables(current, self.last_design, stored),
                observations=self._count_observations(current.connection, design.layout),
            )
            for snapshot, listing in pairs:
                self._leave_out_forgotten(current.connection, snapshot.task.name, stored, listing)
        review, schema_changes = Review(self.context, self.last_design), []
        for snapshot, listing in pairs:
            with logged_under(snapshot.task):
                self._log_project(snapshot, versions[snapshot.task.name].result(), listing)
                schema_changes += review.project(snapshot, stored)
        schema_changes += review.retired_tables(stored)

        earlier = self._earlier_tables(design.layout)
        target = earlier.target(design.layout, design.system, self.database.post_sql)
        with self.database.destination.reading() as current:
            live, connection = LiveTables(current, target), current.connection
            if self.is_guarded:
                live.refuse_obstacles(self.options.adopt)
            history_obstacle = self._history_obstacle(connection, stored, design)
            mode, reason = self._mode(live, stored, has_exact_ids, history_obstacle)
            in_place = self._must_refill(live) if mode == "full" else self.last is not None
            referenced = _referenced_tables(live) if in_place and stored.is_tidy else ()
            known = {name: self._loaded_fingerprints(connection, name) for name in snapshots}
            held = {n: RetiredRecords.read(self.db, connection, stored, n) for n in snapshots}
        selections, sources, removals = {}, {}, list[Removal]()
        for snapshot, listing in pairs:
            name = snapshot.task.name
            exported = stored.sources[name].exported
            with logged_under(snapshot.task):
                gone, leaving = self._removals(snapshot, listing, mode, known[name], held[name])
                selections[name], size = self._select_records(
                    snapshot, listing, mode, known[name], gone, len(exported)
                )
            removals += leaving.held
            sources[name] = SourcePlan(
                schema=snapshot.schema,
                exported=exported,
                answers=answers[name],
                records_per_page=size,
                records=sum(map(len, selections[name].batches)),
                batches=len(selections[name].batches),
            )
        return Plan(
            mode=mode,
            reason=reason,
            in_place=in_place,
            reports_drift=reason == _PERIODIC,
            layout=design.layout,
            system_tables=design.system,
            sources=sources,
            stored=stored,
            removals=tuple(removals),
            earlier=earlier,
            schema_changes=schema_changes,
            referenced=referenced,
            selections=selections,
            keeps_history=self.settings.history,
        )

    def _leave_out_forgotten(
        self, connection: sa.Connection, task: str, stored: StoredSchema, listing: RecordListing
    ) -> None:
        block_list = BlockList(connection, self.context.job.id, stored.project(task))
        if forgotten := block_list.blocked(listing.fingerprints):
            self.context.log(f"Records left out as forgotten: {len(forgotten)}", task=task)
            for record in forgotten:
                del listing.fingerprints[record]

    def _history_obstacle(
        self, connection: sa.Connection, stored: StoredSchema, design: Design
    ) -> str | None:
        if not self.settings.history:
            return None
        store = HistoryStore(self.db, connection, self.context.job.id)
        starting.refuse_history_in_files(self.db)
        obstacles.refuse_taken_name(store, stored)
        schemas = {snapshot.task.name: snapshot.schema for snapshot in design.snapshots}
        return obstacles.why_not_continued(store, stored, schemas) if self.last else None

    def _earlier_tables(self, layout: DeclaredLayout) -> EarlierTables:
        """Describe what earlier loads left. As in REDCap-ETL, a table's label view goes too."""
        tables = {table.name for table in layout.tables}
        views = {name + task.label_view_suffix for name in tables for task in self.database.tasks}
        if not (last := self.last):
            return EarlierTables(sorted(views), {}, "")
        views |= {view for view, table in last.views.items() if table in tables}
        return EarlierTables(sorted(views), last.columns, last.layout_hash)

    def _log_project(self, snapshot: ProjectSnapshot, version: str, listing: RecordListing) -> None:
        project, url, count = snapshot.project, snapshot.client.url, len(listing.fingerprints)
        lines = [  # as REDCap-ETL logs them
            f"REDCap version {version}",
            f"REDCap API URL: {url}",
            f"Project ID: {project.id}",
            f"Project title: {project.title}",
            *snapshot.schema.notes,
            f"Number of record_ids found: {count}",
        ]
        if snapshot.task.is_tidy:
            where = f"Project {project.id} ('{project.title}') in REDCap {version} at {url}"
            lines = [f"{where} has {counted(count, 'record')}.", *snapshot.schema.notes]
        for text in lines:
            self.context.log(text, task=snapshot.task.name)
        for text in snapshot.schema.warnings:
            self.context.log(text, "warning", snapshot.task.name)

    def _count_observations(self, connection: sa.Connection, layout: DeclaredLayout) -> int | None:
        """Return how many observations the process has. They are counted only before a merge."""
        if self.settings.observations and (self.settings.incremental or self.options.is_partial):
            return observations.count_own(self.db, connection, self.context.job.id)
        is_name_taken = any(self.db.normalise(table.name) == OBSERVATION for table in layout.tables)
        return self.last_design.observations if self.last_design and not is_name_taken else None

    def _mode(
        self, live: LiveTables, stored: StoredSchema, has_exact_ids: bool, for_history: str | None
    ) -> tuple[Mode, str]:
        options = self.options
        if options.full or not (options.is_partial or self.settings.incremental):
            return "full", "it was asked for" if options.full else "'incremental' is off"
        if obstacle := self._merge_obstacle(live, stored, has_exact_ids) or for_history:
            starting.refuse_full_load(self.context.run, obstacle)
            return "full", obstacle
        if options.records:
            return "records", "records were named"
        if options.is_partial:
            return "backfill", _span(options)
        if not (self.state.cutoff and self.state.last_full_load):
            return "full", "there has been no full load yet"
        if utc_now() - self.state.last_full_load >= self.settings.full_every:
            return "full", _PERIODIC
        return "incremental", f"changes since {_shown(self.state.cutoff)}"

    def _merge_obstacle(
        self, live: LiveTables, stored: StoredSchema, has_exact_ids: bool
    ) -> str | None:
        if obstacle := starting.why_never_merged(self.context, self.database):
            return obstacle
        if not has_exact_ids:
            return "generated_record_id_type changes how the record ids are written"
        if not self.last:
            is_bare = not any(live.has(table.local_name) for table in live.layout.tables)
            can_begin = self.options.is_partial and is_bare and not live.dependent_objects
            return None if can_begin else "no earlier load is on record"
        if list(self.last.sources) != list(stored.sources):
            return "the workflow's tasks changed"
        for name, new in stored.sources.items():
            for what, value in new.hashes.items():
                if self.last.sources[name].hashes.get(what) != value:
                    # The token's digest covers the address too.
                    has_moved = what == changes.TOKEN and self.last.sources[name].url != new.url
                    return "REDCap's address changed" if has_moved else f"{what} changed"
        if self.last.layout_hash != stored.layout_hash:
            return "the table options changed"
        return why_not_intact(live, self.state.table_rows or {}) or observations.why_not_intact(
            self.last.observations, stored.observations
        )

    def _must_refill(self, live: LiveTables) -> bool:
        has_pre_sql = any(task.pre_sql for task in self.database.tasks)
        if not self.is_guarded or (self.context.options.dry_run and has_pre_sql):
            return False  # SQL that has not run may well drop what is in the way
        if objects := live.dependent_objects:
            refuse_refill(live, self.settings.sql_is_repeatable)
            self.context.log(f"The tables are refilled in place, to keep the {objects[0]}.")
        return bool(objects)

    def _loaded_fingerprints(self, connection: sa.Connection, task: str) -> dict[str, str]:
        if not self.last or task not in self.last.sources:
            return {}
        return loaded_fingerprints(connection, self.context.job.id, self.last.sources[task].number)

    def _removals(
        self,
        snapshot: ProjectSnapshot,
        listing: RecordListing,
        mode: Mode,
        known: dict[str, str],
        held: RetiredRecords,
    ) -> tuple[list[str], RetiredRecords]:
        """Return the records to remove from the loaded tables, and from the retired ones."""
        gone = [record for record in known if record not in listing.fingerprints]
        leaving = held.without(listing.fingerprints)
        if mode in ("records", "backfill"):  # these remove only the records that were named
            named = set(self.options.records)
            gone, leaving = [record for record in gone if record in named], leaving.among(named)
        missing = [*gone, *sorted(leaving.without(set(gone)).ids)]
        selection.confirm_gone(snapshot, missing)
        if not changes.may_shrink(self.context):
            changes.refuse_mass_removal(len(missing), len(known) + len(held.without(known).ids))
        for removal in leaving.held:
            text = f"Records to remove from the retired table '{removal.table}': {len(removal.ids)}"
            self.context.log(text, task=snapshot.task.name)
        return gone, leaving

    def _select_records(
        self,
        snapshot: ProjectSnapshot,
        listing: RecordListing,
        mode: Mode,
        known: dict[str, str],
        gone: list[str],
        width: int,
    ) -> tuple[RecordSelection, int]:
        """Return the task's records in batches, and how many to ask for per page."""
        due = selection.due_records(listing, known)
        if mode in ("full", "incremental"):
            ids = due if mode == "incremental" else list(listing.fingerprints)
        else:
            ids = selection.requested_records(listing, self.context.run)
        if mode != "full":
            self.context.log(
                f"Records to reload: {len(ids)}; to remove: {len(gone)}", task=snapshot.task.name
            )
        if unknown := len(set(self.options.records).difference(listing.fingerprints)):
            verb = "is" if unknown == 1 else "are"
            text = (
                f"{unknown} of the named records {verb} not in the project, or not in its filter."
            )
            self.context.log(text, "warning", snapshot.task.name)
        cells, most = listing.rows_per_record * width, snapshot.task.batch_size
        size = page_size(snapshot.schema, len(ids), cells, most, self.settings.max_requests)
        pages = self.settings.pages_per_batch
        if self.db.capabilities.has_one_writer:
            pages = min(pages, MAX_PAGES_HELD)
        step = max(size * pages, -(-len(ids) // MAX_BATCHES))
        batches = list(in_groups(ids, step))
        return RecordSelection(batches or [[]], listing.fingerprints, gone, set(due)), size


def _referenced_tables(live: LiveTables) -> tuple[str, ...]:
    normalise = live.db.normalise
    targets = {normalise(each.target) for each in live.dependent_objects if each.target}
    targets |= {normalise(each.table) for each in live.dependent_objects if each.kind == "column"}
    return tuple(t.local_name for t in live.layout.tables if normalise(t.local_name) in targets)


def _shown(moment: datetime) -> str:
    return moment.isoformat(" ", "seconds")


def _span(options: RunOptions) -> str:
    start = _shown(options.start) if options.start else "the beginning"
    return f"changes from {start} to {_shown(options.end) if options.end else 'now'}"
