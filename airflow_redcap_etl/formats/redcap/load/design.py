"""The tables that the tasks of one database need, fitted to that database."""

from collections.abc import Collection
from dataclasses import replace

from airflow_redcap_etl.core.errors import EtlError, listed
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.formats.redcap.declared import DeclaredLayout
from airflow_redcap_etl.formats.redcap.load.connections import Context, LoadDatabase
from airflow_redcap_etl.formats.redcap.load.snapshot import digest, take_snapshots
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema
from airflow_redcap_etl.formats.redcap.schema import StoredNames, SystemTable, make_storable


class Design:
    """The projects of one database's tasks, and the tables and views that they make there."""

    def __init__(
        self, context: Context, database: LoadDatabase, overflowing: Collection[str]
    ) -> None:
        snapshots = take_snapshots(context, database.sources)
        last = database.destination.state().details_as(StoredSchema)
        has_keys = any(task.db_primary_keys for task in database.sources)
        schemas, merged, self.stored_names = make_storable(
            [snapshot.schema for snapshot in snapshots],
            database.db.limits,
            last.stored_names if last else StoredNames(),
            has_primary_keys=has_keys,
            overflowing=overflowing,
        )
        self.snapshots = [
            replace(s, schema=schema) for s, schema in zip(snapshots, schemas, strict=True)
        ]
        self.layout = DeclaredLayout(
            merged.tables,
            merged.views,
            primary_keys=has_keys,
            foreign_keys=any(task.db_foreign_keys for task in database.sources),
            exact_files=context.job.settings.csv_exact,
        )
        system = (merged.project_info, merged.metadata, merged.lookup)
        self.system: tuple[SystemTable, ...] = tuple(table for table in system if table)
        self._refuse_unstorable(database.db)

    def digest(self, *options: object) -> str:
        return digest(self.layout, self.system, *options)

    def _refuse_unstorable(self, db: Adapter) -> None:
        tables = (*self.layout.tables, *(each.table for each in self.system))
        relations = [table.name for table in tables] + [view.name for view in self.layout.views]
        paths = [name for name in relations if set(name) & set("/\\")]
        if paths and not db.capabilities.has_sql:
            raise EtlError(f"These cannot name files: {listed(paths)}.", "Leave out the slashes.")
        most = db.capabilities.limits.name_bytes or float("inf")
        if long := [f"'{name}'" for name in relations if len(name.encode()) > most]:
            raise EtlError(
                f"{db.title} allows names of up to {most} characters, and these are longer:"
                f" {listed(long)}.",
                "Give the system tables shorter names in the config.",
            )


def design_of(
    context: Context, database: LoadDatabase, overflowing: Collection[str] = ()
) -> Design:
    """Return the design, which like the projects that it rests on is made once per interpreter."""
    key = (database.destination, "design", frozenset(overflowing))
    return context.run.resources.once(key, lambda: Design(context, database, overflowing))
