"""The report tables of one run: who owns them, and creating, rebuilding and filling them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.values import time_zone
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.staging import Layout
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.transaction import Snapshot
from airflow_redcap_etl.formats.avni.config import Ddl
from airflow_redcap_etl.formats.avni.coverage import Span
from airflow_redcap_etl.formats.avni.cutoffs import single_value
from airflow_redcap_etl.formats.avni.job import AvniJob
from airflow_redcap_etl.formats.avni.organisation import schema_of
from airflow_redcap_etl.formats.avni.scripts import Script, Scripts


class Reports:
    """Creates and fills the tables within the run's transaction. A dry run only shows the SQL."""

    def __init__(self, context: RunContext[AvniJob], snapshot: Snapshot) -> None:
        self._context, self._snapshot = context, snapshot
        self._db, self._connection = snapshot.db, snapshot.connection
        self.scripts = Scripts(context.job, self._db)
        self.schema = schema_of(context.job, self._db, self._connection)
        self.zone = time_zone(context.job.settings.timezone)
        rebuild = context.options.rebuild
        self.rebuilt = self.scripts.table_to_rebuild(rebuild) if rebuild else None
        self.created: set[str] = set()
        self.has_run_sql = False

    def _find(self, table: str) -> TableName | None:
        for spelling in dict.fromkeys((table.lower(), table)) if table else ():
            name = TableName.parse(spelling)
            name = name._replace(schema=name.schema or self.schema)
            if self._db.access.fields(self._connection, name):
                return name
        return None

    def _existing(self, tables: Iterable[str]) -> set[TableName]:
        return set(filter(None, map(self._find, tables)))

    def loaded(self) -> list[TableName]:
        return sorted(self._existing(self.scripts.tables))

    def counts(self) -> dict[str, int]:
        """Return the row count of each report table that exists."""
        found = {table: self._find(table) for table in self.scripts.tables}
        return {t: self._db.count(self._connection, name) for t, name in found.items() if name}

    def _changed(self) -> set[TableName]:
        return self._existing([*self.scripts.targets(), self.rebuilt or ""])

    def require_ownership(self) -> None:
        """Refuse to fill, empty or drop a table that another process loads."""
        if not self._context.options.adopt:
            self._snapshot.ownership.require(sorted(self._changed()))

    def take_ownership(self) -> None:
        """Own the config's tables that the scripts change and, with ``adopt``, the rest too."""
        ownership, changed = self._snapshot.ownership, self._changed()
        if not self._context.options.adopt:
            ownership.require(sorted(changed))  # another process may have taken one meanwhile
            changed &= self._existing(self.scripts.tables)
        ownership.take(changed)

    def create(self, on_create: Callable[[str], None]) -> None:
        """Run the DDL that is due. ``on_create`` is called with each table before it is created."""
        is_dropped = self.rebuilt is not None and self._empty(self.rebuilt, on_create)
        would_be_gone = self.rebuilt if is_dropped and self._context.is_dry else None
        for entry, script in self.scripts.ddl:
            if self._exists(entry) and entry.table != would_be_gone:
                continue
            if not self._find(entry.table):
                on_create(entry.table)
                self.created.add(entry.table)
            self._run(script)

    def _exists(self, entry: Ddl) -> bool:
        if not entry.exists_check.strip():
            return self._find(entry.table) is not None
        what = f"The exists_check of '{entry.table}'"
        answer = single_value(self._db, self._connection, entry.exists_check, what)
        if answer not in (True, False):
            raise EtlError(f"{what} must give true or false.", "Write it as SELECT EXISTS (...).")
        return bool(answer)

    def _empty(self, table: str, on_create: Callable[[str], None]) -> bool:
        """Empty a table for a rebuild. Return whether it was dropped, not just its rows deleted."""
        from airflow_redcap_etl.engine.writers.live import LiveTables, Target  # loads Polars

        db, connection, is_dry = self._db, self._connection, self._context.is_dry
        ddl = [(entry, script) for entry, script in self.scripts.ddl if entry.table == table]
        if not (name := self._find(table)):
            if ddl and not any(self._exists(entry) for entry, _ in ddl):
                return False
            raise EtlError(f"There is no table '{table}' to rebuild.", "Correct it in the config.")
        layout = Layout((TableSchema(name),))
        # Of several entries for one table, only the first is sure to run.
        target = Target(layout=layout, later_sql=[script.text for _, script in ddl[:1]])
        live = LiveTables(self._snapshot, target)
        if (dependents := live.dependent_objects) or not ddl:
            live.refuse_emptying()
            why = f"to keep the {dependents[0]}" if dependents else "as it has no DDL entry"
            self._context.log(f"'{table}' is emptied and not made anew, {why}.")
            if not is_dry:
                db.execute(connection, f"DELETE FROM {db.quote(name)}")
            return False
        on_create(table)
        if not is_dry:
            with db.recreating(connection, [name.name], name.schema):
                db.drop_tables(connection, [name])
                for entry, script in ddl:
                    if not self._exists(entry):
                        self._run(script)
        return True

    def fill(self, spans: dict[str, list[Span]]) -> None:
        """Run each table's DML once for each of its spans."""
        for number, (table, scripts, _) in enumerate(self.scripts.dml):
            self._context.run.progress(number, len(self.scripts.dml))
            for span in spans[table.lower()]:
                start, end = (moment.astimezone(self.zone).isoformat(" ") for moment in span)
                self._context.log(f"'{table}': changes after {start}, up to {end}.")
                for script in scripts:
                    self._run(script, span)
            if not spans[table.lower()]:
                self._context.log(f"'{table}' is up to date.")

    def _run(self, script: Script, span: Span | None = None) -> None:
        self.has_run_sql = True
        if self._context.is_dry:  # before the cutoffs are filled in, so that those are shown
            script = replace(script, text=script.sql.preview(self._db))
        if span:
            script = script.during(span, self.zone)
        if self._context.is_dry:
            self._context.log(f"Would run {script.path.name}:\n{script.text}")
        else:
            self._context.log(f"Running {script.path.name}")
            script.sql.run_within(self._snapshot)
