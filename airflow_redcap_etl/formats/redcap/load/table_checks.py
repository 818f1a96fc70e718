"""Checks whether the live tables allow a merge or a refill in place."""

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.engine.writers.live import LiveTables
from airflow_redcap_etl.formats.redcap.load.records import RECORDS

RECREATE_FIX = "Drop it in pre-processing SQL and create it again in post-processing SQL."


def why_not_intact(live: LiveTables, counts: dict[str, int]) -> str | None:
    """Say how the tables differ from what the last load left, if they do."""
    db, connection, ownership = live.db, live.connection, live.snapshot.ownership
    for name in (*live.wanted, RECORDS.name):
        if not live.has(name):
            return f"'{name}' is missing"
    owned = ownership.owned()
    for table in live.layout.tables:
        if ownership.key(table.local_name) not in owned:
            return f"another process has loaded '{table.local_name}'"
        if set(table.names) - set(db.column_names(connection, table.local_name)):
            return f"'{table.local_name}' lacks a column"
        if db.count(connection, table.local_name) != counts.get(table.local_name):
            return f"rows of '{table.local_name}' were added or deleted by someone else"
    return None


def refuse_refill(live: LiveTables, sql_is_repeatable: bool) -> None:
    """Fail if users' objects call for a refill in place, but a refill would not be safe."""
    normalise, objects = live.db.normalise, live.dependent_objects
    children = {normalise(table.local_name) for table in live.layout.tables if table.parent}
    for each in objects:
        if each.target and normalise(each.target) in children:
            cause = f"The {each} points at '{each.target}', whose keys do not last."
            raise EtlError(cause, RECREATE_FIX)
    if live.target.later_sql and not sql_is_repeatable:
        raise EtlError(
            f"The {objects[0]} would be lost with its table, and the post-processing SQL"
            " expects new tables. Set sql_is_repeatable if that SQL can run twice. Otherwise:",
            RECREATE_FIX,
        )
