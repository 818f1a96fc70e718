"""The delete_source step. It runs last, as parents must stay for as long as children are read."""

from functools import partial

import polars as pl

from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.databases.rows import fetch
from airflow_redcap_etl.databases.schema import TableInfo
from airflow_redcap_etl.formats.epts.job import Pass
from airflow_redcap_etl.formats.epts.load.history import History
from airflow_redcap_etl.formats.epts.load.session import Session
from airflow_redcap_etl.formats.epts.load.table import delete_rows
from airflow_redcap_etl.formats.epts.load.tally import ABSENT, REJECTED
from airflow_redcap_etl.formats.epts.load.verifying import pages_of
from airflow_redcap_etl.formats.epts.plan.keys import ID, OUTCOME, Key
from airflow_redcap_etl.formats.epts.plan.lookup import FOUND, Lookup
from airflow_redcap_etl.formats.epts.plan.relations import same_table
from airflow_redcap_etl.formats.epts.plan.routes import Unit


def delete_source(session: Session, of: Pass) -> Result:
    if session.lease is None:
        return {}
    plan = session.plan(of)
    units = [unit for group in plan.schedule().values() for unit in group if unit.table_routes]
    tables = {route.extraction.table.name: route.extraction.table for route in plan.routes}
    deleted = 0
    while True:  # a row may be free once its children are gone
        counts = [_purge(session, History(session, of), u, [*tables.values()]) for u in units[::-1]]
        gone, held = (sum(count[place] for count in counts) for place in (0, 1))
        deleted += gone
        if not (gone and held):
            break
    session.say(f"Deleted {deleted:,} rows from the source.")
    if held:
        session.say(f"{held:,} rows stay in the source, as others there refer to them.", "warning")
    return {"deleted": deleted}


def _purge(
    session: Session, history: History, unit: Unit, tables: list[TableInfo]
) -> tuple[int, int]:
    """How many rows were deleted, and how many are still referred to."""
    gone = held = 0
    for entries in pages_of(history, unit.table_routes[0], "AND occurrence = 1"):
        ids = entries[ID]
        with history.db.reading() as connection:
            for route in unit.table_routes:  # every destination must have taken it
                outcomes = history.of(connection, route, ids)
                refused = outcomes.filter(pl.col(OUTCOME).is_in([REJECTED, ABSENT]))[ID]
                ids = ids.filter(~ids.is_in(refused.implode()))
        counts = _delete_unreferenced(session, unit, ids, tables)
        gone, held = gone + counts[0], held + counts[1]
    return gone, held


def _delete_unreferenced(
    session: Session, unit: Unit, ids: pl.Series, tables: list[TableInfo]
) -> tuple[int, int]:
    """A rejected child must not go with its parent, as a cascading key would have it."""
    db, table, key = session.source.db, unit.extraction.table, unit.extraction.key
    links = [
        (child, link)
        for child in tables
        for link in child.foreign_keys
        if same_table(link.parent, table.name)
    ]
    referred = (name for _, link in links for name in Key.of(table, link.parent_columns).names)
    names = list(dict.fromkeys([*key.names, *referred]))
    with db.transaction() as connection:
        read = partial(fetch, db, connection)
        rows = Lookup.by_columns(db, table.name, key.names, names).first_rows(key.values(ids), read)
        rows = free = rows.filter(FOUND)
        for child, link in links:
            is_own = child.name == table.name and len(link.columns) == 1
            other = f"{db.quote(link.columns[0])} <> {db.quote(link.parent_columns[0])}"
            lookup = Lookup.by_columns(
                db, child.name, link.columns, link.columns, [other] if is_own else []
            )
            values = free.select(Key.of(table, link.parent_columns).names)
            free = free.filter(~lookup.first_rows(values, read)[FOUND])
        delete_rows(db, connection, table, free.select(key.names))
    return free.height, rows.height - free.height
