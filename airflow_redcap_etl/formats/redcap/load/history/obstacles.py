"""Checks whether a load can add to history, and whether history needs it to be a full one."""

from collections.abc import Mapping

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.redcap.load.history.designs import sources_of
from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore
from airflow_redcap_etl.formats.redcap.load.history.tables import CHANGES
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema
from airflow_redcap_etl.formats.redcap.schema import TaskSchema


def refuse_taken_name(store: HistoryStore, stored: StoredSchema) -> None:
    db, connection, name = store.db, store.connection, CHANGES.name
    is_loaded = name in {each.lower() for each in (*stored.columns, *stored.views)}
    if is_loaded or (
        name in db.relations(connection)
        and not set(CHANGES.c.keys()) <= set(db.column_names(connection, name))
    ):
        raise EtlError(
            f"History needs the name '{name}', which another table in {db} has.",
            "Rename that table, or turn history off.",
        )


def why_not_continued(
    store: HistoryStore, stored: StoredSchema, schemas: Mapping[str, TaskSchema]
) -> str | None:
    """Say why history needs every record, if it does."""
    if store.latest is None or store.latest.ended_at:
        return "history was turned on"
    last = store.sources(store.latest)
    before, now = (
        {number: source.columns for number, source in each.items()}
        for each in (last, sources_of(stored, schemas, last))
    )
    return None if before == now else "the columns that history follows changed"
