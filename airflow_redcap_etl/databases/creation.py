"""Creates a database that is missing."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.databases.adapter import Adapter


def database_exists(db: Adapter) -> bool:
    """Say whether it opens. A server does not reveal whether only the right to it is missing."""
    if db.access.server_database is None:
        return Path(db.address.database).exists()
    try:
        with db.reading():
            return True
    except TransientError:
        raise
    except EtlError:
        return False


@contextmanager
def creating_database(db: Adapter) -> Iterator[None]:
    """Create the database, and drop it if the block fails, or it would pass for a whole one."""
    if db.access.server_database is None:
        db.create()
    else:
        _on_server(db, "CREATE")
    try:
        yield
    except BaseException:
        db.close()
        with suppress(EtlError, OSError):
            if db.access.server_database is None:
                Path(db.address.database).unlink()
            else:
                _on_server(db, "DROP")
        raise


def _on_server(db: Adapter, verb: str) -> None:
    if db.hooked:
        raise EtlError(f"{db} cannot be opened.", "Check the connection, or create its database.")
    server = type(db)(replace(db.address, database=db.access.server_database or "", schema=""))
    with closing(server), server.script_connection() as connection:
        server.execute(connection, f"{verb} DATABASE {db.quote(db.address.database)}")
