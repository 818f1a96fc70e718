"""Creates the state tables, or brings those of an older release up to date."""

from collections.abc import Callable

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.state.migrations import v2
from airflow_redcap_etl.state.tables import FORMAT, METADATA

# Each takes the tables from the format before its number to that number. It must be safe to run
# again after being cut short, because some servers commit every change of a table by itself.
MIGRATIONS: dict[int, Callable[[Adapter, sa.Connection], None]] = {2: v2.migrate}
FORMAT_VERSION = max(MIGRATIONS)


def stored_version(db: Adapter, connection: sa.Connection) -> int:
    """Return the format of the database's state tables, or 0 if it has none."""
    db.require_supported_version(connection)  # every run and check asks this first
    if not db.has_table(connection, FORMAT.name):
        return 0
    version = db.execute(connection, f"SELECT MAX(version) FROM {FORMAT.name}").scalar() or 0
    if version > FORMAT_VERSION:
        raise EtlError(
            f"The _etl_ tables in {db} were written by a newer release (format {version}).",
            "Upgrade airflow-redcap-etl.",
        )
    return version


def install(db: Adapter) -> None:
    """Make the state tables current. Processes that start at the same time take turns."""
    db.create()
    with db.exclusive() as connection:
        version = stored_version(db, connection)
        if not version:
            METADATA.create_all(connection)
            connection.execute(FORMAT.insert().values(version=FORMAT_VERSION))
            return
        for number in range(version + 1, FORMAT_VERSION + 1):
            MIGRATIONS[number](db, connection)
            connection.execute(FORMAT.update().values(version=number))


def as_migrated(table: sa.Table, version: int) -> sa.FromClause:
    """Return a table as a migration would leave it, for commands that must change nothing."""
    return v2.as_migrated(table) if version == 1 else table
