"""Runs ``sqlserver-bulk-import`` and ``sql-transfer`` jobs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError, counted
from airflow_redcap_etl.databases.coercion import coerce
from airflow_redcap_etl.databases.reflection import count_where, describe, share_one_writer
from airflow_redcap_etl.databases.rows import Rows, target_fields
from airflow_redcap_etl.databases.schema import Field, TableName, TableSchema
from airflow_redcap_etl.engine.table_sizes import count_rows, note_sizes
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.engine.writers import AppendWriter, MergeWriter, merge
from airflow_redcap_etl.formats.petl.job import PetlContext
from airflow_redcap_etl.formats.petl.leaves import Import, Incremental, Partition
from airflow_redcap_etl.formats.petl.load import partitions, tables
from airflow_redcap_etl.formats.petl.load.definitions import Definition, table_name, unquoted
from airflow_redcap_etl.formats.petl.load.extracts import Extract, first_value, is_wanted
from airflow_redcap_etl.formats.petl.load.tables import StagedTable
from airflow_redcap_etl.formats.petl.load.watermarks import Watermarks, as_watermark

INVALID_VALUES_SHOWN = 20
LOADED = "loaded"  # the checkpoint that commits with the rows, and holds their count


def run_import(leaf: Import, context: PetlContext) -> int | None:
    destination = context.destination(leaf.target.address())
    if (done := destination.checkpoint(context.step.checkpoint(LOADED), int)) is not None:
        _note_size(leaf, context, done)
        return done
    source = context.source(leaf.source.address())
    with source.reading():  # before pinning it, so a wrong address can be mended for a resume
        pass
    context.pin_source(f"datasource {leaf.source.name}", source.address.place)
    if not is_wanted(leaf, source):
        context.log(f"Left {leaf.table} alone, as the conditional is false.")
        return None
    load = _Load(leaf, context)
    if context.is_dry:
        rows = load.count()
        destination.count_dry({leaf.table: rows})
        context.log(f"Would load {counted(rows, 'row')} into {leaf.table}.")
        return rows
    with load.db.named_lock("imports") if load.db.capabilities.has_one_writer else nullcontext():
        if leaf.test_only:
            raise load.test()
        loaded = load.partition(leaf.partition) if leaf.partition else load.whole_table()
    if loaded is not None:
        context.log(f"Loaded {counted(loaded, 'row')} into {leaf.table}.")
        _note_size(leaf, context, loaded)
    return loaded


def _note_size(leaf: Import, context: PetlContext, loaded: int) -> None:
    if leaf.recreates and not leaf.partition:
        note_sizes(context, {leaf.table: loaded})
        return
    db = context.destination(leaf.target.address()).db
    name = table_name(db, leaf.table)
    with tables.table_lock(db, name):  # so that the last site's count is the last to be noted
        note_sizes(context, count_rows(db, {leaf.table: name}))


class _Load:
    def __init__(self, leaf: Import, context: PetlContext) -> None:
        self.leaf, self.context = leaf, context
        for file in leaf.files():
            file.require()
        self.source = context.source(leaf.source.address())
        self.extract = Extract(leaf, self.source)
        self.destination = context.destination(leaf.target.address())
        self.db = self.destination.db
        self.name = table_name(self.db, leaf.table)
        self.definition = None
        if leaf.schema:
            with leaf.schema.at_line():
                self.definition = Definition(
                    self.db,
                    leaf.schema.read(),
                    is_tsql=leaf.is_bulk_copy,
                    extra_columns=leaf.extra_columns,
                    partition=leaf.partition,
                )
        self.following = self.definition.following if self.definition else []

    def _all_rows(self) -> AbstractContextManager[Rows]:
        is_incremental = self.leaf.partition and self.leaf.partition.incremental
        return self.extract.rows(Watermarks(None, None) if is_incremental else None)

    def count(self) -> int:
        with self._all_rows() as rows:
            return sum(frame.height for frame in rows)

    def test(self) -> EtlError:
        """Log the values that would not fit, and return the error that ``testOnly`` ends with."""
        read = invalid = 0
        staged = StagedTable(self.destination, self.name, "test").created(self._define)
        with (
            staged if self.definition else nullcontext(self._live()) as table,
            self._all_rows() as rows,
        ):
            fields = self._target_fields(table, rows)
            for frame in self._frames(rows, fields):
                found = coerce(frame, fields).invalid_values
                shown = found.head(max(0, INVALID_VALUES_SHOWN - invalid))
                for row, column, reason in shown.rows():
                    self.context.log(f"Row {read + row + 1}: '{column}' {reason}.", "warning")
                read, invalid = read + frame.height, invalid + found.height
        rows_read, values = counted(read, "row"), counted(invalid, "value")
        cause = f"testOnly: read {rows_read}, in which {values} would not fit."
        return EtlError(cause, "Remove testOnly to load them.")

    def _live(self) -> TableSchema:
        if table := tables.look_up(self.db, self.name):
            return table
        raise EtlError(
            f"{self.db} has no table '{self.name}'.", "Create it, or name a 'schema' file."
        )

    def _define(self, connection: sa.Connection, name: TableName) -> None:
        assert self.leaf.schema
        assert self.definition
        with self.leaf.schema.at_line(), self.db.translating_errors():
            self.db.execute(connection, self.definition.create(name))

    def _target_fields(self, table: TableSchema, rows: Rows) -> Sequence[Field]:
        labelled = replace(table, name=self.name)  # errors name the table that users know
        fields = target_fields(labelled, rows.names, by_position=self.leaf.is_bulk_copy)
        return list(map(self.definition.as_declared, fields)) if self.definition else fields

    def _frames(self, rows: Rows, fields: Sequence[Field]) -> Iterator[pl.DataFrame]:
        for frame in rows:
            self.context.run.progress(0, 1)
            truncates = self.leaf.is_bulk_copy
            yield _without_fractions(frame, rows.fields, fields) if truncates else frame

    @contextmanager
    def _copied(
        self, table: TableSchema, watermarks: Watermarks | None = None
    ) -> Iterator[tuple[Transaction, int]]:
        """Copy the source's rows into a table. Yield the open transaction and their count."""
        by_position = self.leaf.is_bulk_copy
        with ExitStack() as stack:
            begin = cache(lambda: stack.enter_context(self.destination.transaction()))
            # A reader that waits to write to its own file would block every commit.
            if share_one_writer(self.source, self.db):
                begin()
            with self.extract.rows(watermarks) as rows:
                fields = self._target_fields(table, rows)
                writer = AppendWriter(
                    table, fields, label=str(self.name), uses_defaults=by_position
                )
                transaction = begin()
                count = writer.write(transaction, self._frames(rows, fields))
            yield transaction, count

    def _note_loaded(self, transaction: Transaction, count: int) -> None:
        transaction.checkpoints.add(self.context.step.checkpoint(LOADED), count)
        transaction.count({self.leaf.table: count})

    def whole_table(self) -> int:
        with tables.table_lock(self.db, self.name):
            if self.leaf.recreates:
                return self._replace()
            if self.definition and not tables.look_up(self.db, self.name):
                if self.db.capabilities.has_transactional_ddl:
                    return self._replace()
                # A filled table could appear here without its checkpoint, and be filled again.
                empty = StagedTable(self.destination, self.name, "create")
                with empty.created(self._define):
                    empty.publish(self.following)
            return self._append()

    def _append(self) -> int:
        tables.require_own(self.destination, self.name)
        with self._copied(self._live()) as (transaction, count):
            if self.context.options.adopt:
                transaction.ownership.take([self.name])
            self._note_loaded(transaction, count)
        return count

    def _replace(self) -> int:
        staged = StagedTable(self.destination, self.name, "load")
        with staged.created(self._define) as table:
            with self._copied(table) as (_, count):
                pass
            staged.publish(self.following, lambda each: self._note_loaded(each, count))
        return count

    def partition(self, partition: Partition) -> int | None:
        """Load one site's rows. Sites extract side by side, and take turns only to publish."""
        db, name, incremental = self.db, self.name, partition.incremental
        own = name._replace(name=f"{name.name}_{partition.value}")  # users' SQL knows this name
        staged = StagedTable(self.destination, name, "load", own.name if incremental else "")
        with tables.table_lock(db, own), staged.created(self._define) as table:
            if (field := table.field(unquoted(partition.column))) is None:
                cause = f"'{name}' has no column '{partition.column}' to partition by."
                raise EtlError(cause, "Add it under extraColumns.")
            ours = merge.Partition(field.name, partition.value.strip("'"))
            watermarks = incremental and self._carry_over(incremental, table, ours)
            if watermarks and watermarks.new and watermarks.new == watermarks.previous:
                self.context.log(f"Left {name} alone, as nothing has changed since its last load.")
                return None
            with self._copied(table, watermarks) as (transaction, count):
                connection = transaction.connection
                if self._count(connection, table.name, ours) != db.count(connection, table.name):
                    raise EtlError(
                        f"Some rows' '{field.name}' is not {ours.value}, this job's partition.",
                        "Give that column the partition's value.",
                    )

            def finish(transaction: Transaction) -> bool:
                if incremental and watermarks and watermarks.new:
                    watermarks.run(transaction, incremental.update_watermark)
                if not (watermarks and watermarks.previous):
                    partitions.note_full_load(transaction, name, ours.value)
                self._note_loaded(transaction, count)
                return True

            with tables.table_lock(db, name):
                if tables.have_same_columns(live := tables.look_up(db, name), table):
                    writer = staged.writer
                    merging = MergeWriter(self.destination, writer.target, writer.name, scope=ours)
                    merging.publish(bool, finish)
                    return count
                kept = live and partitions.keep_other_partitions(
                    self.destination, live, table, *ours
                )
                staged.publish(self.following, finish)
        if kept:
            self.context.log(
                f"The columns of {name} have changed. Its other partitions keep their"
                f" {counted(kept, 'row')} in the columns that remain, and each one's next load is"
                " a full one.",
                "warning",
            )
        return count

    def _condition(self, partition: merge.Partition) -> str:
        return f"{self.db.quote(partition.column)} = {self.db.literal(partition.value)}"

    def _count(self, connection: sa.Connection, name: TableName, ours: merge.Partition) -> int:
        return count_where(self.db, connection, name, self._condition(ours))

    def _carry_over(
        self, files: Incremental, table: TableSchema, ours: merge.Partition
    ) -> Watermarks:
        """Stage the partition's unchanged rows. With none to build on, the load is a full one."""
        db, name, found = self.db, self.name, []
        for file in (files.new_watermark, files.previous_watermark):
            with file.at_line():
                found.append(as_watermark(first_value(db, file.read())))
        watermarks, full = Watermarks(*found), Watermarks(found[0], None)
        if watermarks.previous is None or self.context.options.full:
            return full
        with tables.table_lock(db, name), self.destination.transaction() as transaction:
            connection = transaction.connection
            if (
                not tables.have_same_columns(describe(db, connection, name), table)
                or not self._count(connection, name, ours)
                or partitions.needs_full_load(transaction, name, ours.value)
            ):
                return full
            if watermarks.new != watermarks.previous:
                fields = [field for field in table.fields if not field.is_computed]
                db.access.copy_rows(connection, name, table.name, fields, self._condition(ours))
                watermarks.run(transaction, files.delete)
        return watermarks


def _without_fractions(
    frame: pl.DataFrame, sources: Sequence[Field], targets: Sequence[Field]
) -> pl.DataFrame:
    """Truncate the numbers that go to integer columns, as SQL Server's bulk copy does."""
    cut = []
    for values, source, target in zip(frame, sources, targets, strict=True):
        if target.type.kind == "integer" and values.dtype == pl.Float64:
            cut.append(values.abs().floor() * values.sign())
        elif target.type.kind == "integer" and source.type.kind == "decimal":
            cut.append(values.cast(pl.String).str.replace(r"\.[0-9]*$", ""))
    return frame.with_columns(cut)
