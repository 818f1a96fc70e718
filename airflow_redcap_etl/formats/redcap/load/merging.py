"""Staged rows moved into the live tables, within the caller's transaction."""

import sqlalchemy as sa

from airflow_redcap_etl.core.tables import Table
from airflow_redcap_etl.databases.schema import TableName
from airflow_redcap_etl.formats.redcap.load.workspace import IDS_AT_ONCE, Workspace

# Without an index on a link, each parent row that goes costs a scan of the child table.
SCANS_WORTH_AN_INDEX = 20


def merge_rows(connection: sa.Connection, workspace: Workspace) -> None:
    """Child rows are replaced. Root rows are updated, so that their keys stay valid throughout."""
    db, tables = workspace.db, workspace.plan.layout.tables
    gone = {t.name: _gone_roots(connection, workspace, t) for t in tables if not t.parent}
    for table in reversed(tables):
        if table.parent:
            is_cheap = table.parent in gone and len(gone[table.parent]) < SCANS_WORTH_AN_INDEX
            if workspace.plan.layout.foreign_keys and not is_cheap:
                db.index_link(connection, table)
            sql = f"DELETE FROM {db.quote(table.name)} WHERE {_scope(workspace, table)}"
            db.execute(connection, sql)
    for table in tables:
        if table.parent:
            copy_rows(connection, workspace, table)
        else:
            _merge_roots(connection, workspace, table, gone[table.name])


def copy_rows(connection: sa.Connection, workspace: Workspace, table: Table) -> None:
    access, staged = workspace.db.access, TableName(workspace.staging.name(table.name))
    access.copy_rows(connection, staged, TableName(table.name), access.fields(connection, staged))


def _scope(workspace: Workspace, table: Table) -> str:
    if workspace.plan.replaces_all:
        return "1 = 1"
    return " OR ".join(f"({workspace.in_run(table.name, s)})" for s in workspace.sources_of(table))


def _gone_roots(connection: sa.Connection, workspace: Workspace, table: Table) -> list[int]:
    db = workspace.db
    live, key = db.quote(table.name), db.quote(table.key)
    sql = (
        f"SELECT {live}.{key} FROM {live} LEFT JOIN {workspace.staging.name(table.name)} s"
        f" ON s.{key} = {live}.{key} WHERE s.{key} IS NULL AND ({_scope(workspace, table)})"
    )
    return list(db.execute(connection, sql).scalars())


def _merge_roots(
    connection: sa.Connection, workspace: Workspace, table: Table, gone: list[int]
) -> None:
    def described(name: str) -> sa.TableClause:
        columns = (sa.quoted_name(column, True) for column in table.names)
        return sa.table(sa.quoted_name(name, True), *map(sa.column, columns))

    live, staged = described(table.name), described(workspace.staging.name(table.name))
    key, same = live.c[table.key], live.c[table.key] == staged.c[table.key]
    for start in range(0, len(gone), IDS_AT_ONCE):
        connection.execute(live.delete().where(key.in_(gone[start : start + IDS_AT_ONCE])))
    values = {live.c[name]: staged.c[name] for name in table.names[1:]}
    connection.execute(live.update().where(same).values(values))
    new = sa.select(staged).select_from(staged.outerjoin(live, same)).where(key.is_(None))
    connection.execute(live.insert().from_select(list(live.c), new))
