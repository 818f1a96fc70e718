"""Runs ``create-table`` jobs. The old table stays until the new one is complete."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.reflection import create_like, describe
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.staging import OWN_PREFIX, short_hash
from airflow_redcap_etl.engine.sql_script import SqlScript
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.petl.config.sections import JobFile
from airflow_redcap_etl.formats.petl.job import PetlContext
from airflow_redcap_etl.formats.petl.leaves import CreateTable
from airflow_redcap_etl.formats.petl.load import tables
from airflow_redcap_etl.formats.petl.load.definitions import (
    TSQL,
    Definition,
    is_foreign,
    stored_name,
    table_name,
)
from airflow_redcap_etl.formats.petl.load.scripts import pieces


def create_table(leaf: CreateTable, context: PetlContext) -> None:
    creation = _Creation(leaf, context)
    name = creation.name
    if context.is_dry:
        context.log(f"Would create {name}, if need be.")
        return
    with tables.table_lock(creation.db, name):
        is_made = creation.run()
    context.log(f"Created {name}." if is_made else f"Kept {name} as it was.")


class _Creation:
    def __init__(self, leaf: CreateTable, context: PetlContext) -> None:
        self.leaf, self.context = leaf, context
        self.destination = context.destination(leaf.target.address())
        self.db = self.destination.db
        self.name = table_name(self.db, leaf.table)
        self._checkpoint = context.step.checkpoint("created")
        # It is the same in every run, so that the next one finds what a killed one left.
        self._backup = self.name._replace(name=f"{OWN_PREFIX}b{short_hash(self.name.name)}")

    def run(self) -> bool:
        """Make the table if the job says so, and return whether it did."""
        db, file, action = self.db, self.leaf.sql_file, self.leaf.if_exists
        if self._recover():
            return True
        existing = tables.look_up(db, self.name)
        if existing and action == "keep":
            return False
        define = partial(self._define, file or self._model())
        staged = tables.StagedTable(self.destination, self.name, "create")
        if existing and action == "dropIfChanged":
            with staged.created(define) as table:
                if tables.have_same_columns(existing, table):
                    return False
        tables.require_own(self.destination, self.name)
        with db.reading() as connection:
            tied = existing and db.dependent_objects(connection, [self.name.name], self.name.schema)
        # Keys and triggers would follow a table that is set aside, and keep their names in use.
        can_undo = db.capabilities.has_transactional_ddl or not tied
        if file and can_undo and not is_foreign(db, file.read()):
            with self._undone_on_failure():
                self._run_as_written(file, must_create=bool(existing))
            return True
        following = self._definition(file).following if file else []
        guard = self._undone_on_failure() if following and can_undo else nullcontext()
        with staged.created(define), guard:
            staged.publish(following, self._note_created)
        return True

    def _note_created(self, transaction: Transaction) -> None:
        transaction.ownership.take([self.name])
        transaction.checkpoints.add(self._checkpoint, True)

    def _run_as_written(self, file: JobFile, must_create: bool) -> None:
        db, name, script = self.db, self.name, SqlScript(file.read(), file.path)
        if db.sql_dialect == TSQL:  # whose variables end with their batch
            script = replace(script, split=pieces)
        with self.destination.session_transaction() as transaction:
            db.drop_tables(transaction.connection, [name])
            script.run_within(transaction)
            if must_create and not describe(db, transaction.connection, name):
                raise EtlError(f"{file.path} creates no table '{name}'.", "Make the names agree.")
            self._note_created(transaction)

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Set the old table aside for the block, where no rollback could bring it back."""
        db = self.db
        if db.capabilities.has_transactional_ddl:
            yield
            return
        with self.destination.transaction() as transaction:
            self.destination.require_turn(transaction.connection)
            if describe(db, transaction.connection, self.name):
                self._rename(transaction.connection, self.name, self._backup)
        try:
            yield
        except BaseException:
            with suppress(EtlError):  # the job's next run tries again
                self._recover(is_half_made=True)
            raise
        self._recover()

    def _recover(self, is_half_made: bool = False) -> bool:
        """Return whether the new table was created. If it was not, restore the old one."""
        db = self.db
        is_created = bool(self.destination.checkpoint(self._checkpoint, bool))
        has_backup = not db.capabilities.has_transactional_ddl and tables.look_up(db, self._backup)
        if has_backup or is_half_made:
            with self.destination.transaction() as transaction:
                connection = transaction.connection
                self.destination.require_turn(connection)
                # Other jobs may have filled the new table since a run was killed.
                is_found = not is_half_made and describe(db, connection, self.name)
                is_kept = is_created or (is_found and db.count(connection, self.name))
                db.drop_tables(connection, [self._backup if is_kept else self.name])
                if has_backup and not is_kept:
                    self._rename(connection, self._backup, self.name)
        return is_created

    def _rename(self, connection: sa.Connection, old: TableName, new: TableName) -> None:
        quote = self.db.quote  # without its schema, the new name would be in the connection's own
        self.db.execute(connection, f"ALTER TABLE {quote(old)} RENAME TO {quote(new)}")

    def _definition(self, file: JobFile) -> Definition:
        with file.at_line():
            return Definition(self.db, file.read(), is_tsql=False)

    def _define(
        self, model: JobFile | TableSchema, connection: sa.Connection, name: TableName
    ) -> None:
        if isinstance(model, TableSchema):
            create_like(self.db, connection, model, name, keys=False)
            return
        sql = self._definition(model).create(name)
        with model.at_line(), self.db.translating_errors():
            self.db.execute(connection, sql)

    def _model(self) -> TableSchema:
        leaf = self.leaf
        assert leaf.source
        source = self.context.source(leaf.source.address())
        if (model := tables.look_up(source, table_name(source, leaf.source_table))) is None:
            cause, fix = f"{source} has no table '{leaf.source_table}'.", "Correct the name."
            raise leaf.configuration.section("source").error("tableName", cause, fix)
        if model.dialect == self.db.sql_dialect:
            return model
        fields = (replace(field, name=stored_name(self.db, field.name)) for field in model.fields)
        return replace(model, fields=tuple(fields))
