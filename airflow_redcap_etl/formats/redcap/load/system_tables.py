"""The unprefixed tables that processes in one database share. Each replaces only its own rows."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from airflow_redcap_etl.databases.schema import TableSchema
from airflow_redcap_etl.engine.writers.live import LiveTables
from airflow_redcap_etl.formats.redcap.declared import Table
from airflow_redcap_etl.formats.redcap.load.plan import Plan
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema

Row = tuple[Any, ...]


def shared_rows(plan: Plan, live: LiveTables) -> Iterator[tuple[TableSchema, pl.DataFrame]]:
    """Yield each system table as it must become: others' rows, and then this load's."""
    db, snapshot, connection = live.db, live.snapshot, live.connection
    last = snapshot.state().details_as(StoredSchema)
    my_tables = snapshot.ownership.owned()
    my_tables |= {db.normalise(table.name) for table in plan.layout.tables}
    others = snapshot.others_details(StoredSchema)
    my_projects = set(map(_project, last.project_rows if last and not last.was_reset else ()))
    my_projects -= {_project(row) for other in others for row in other.project_rows}
    my_projects |= set(map(_project, plan.stored.project_rows))

    for number, system in enumerate(plan.system_tables):
        table = system.table
        found = db.read(connection, table.schema) if live.has(table.name) else ()
        if number == 0:
            rows = [row for row in found if _project(row) not in my_projects]
        else:  # the metadata and the lookup both name the table in their second column
            rows = [row for row in found if db.normalise(row[1] or "") not in my_tables]
        rows += map(tuple, system.rows)
        if table.columns[0].type == "auto":
            rows = [(key, *row[1:]) for key, row in enumerate(rows, 1)]
        frame = _frame(table, rows)
        if db.capabilities.storage.enforces_sizes:  # a project's title may be too long
            sized = (column for column in table.columns if column.type == "varchar")
            frame = frame.with_columns(pl.col(c.name).str.head(c.size or 0) for c in sized)
        yield table.schema, frame


def _project(row: Row | list[Any]) -> tuple[str, ...]:
    """Return the data source, address and project id as text, since files give nothing else."""
    return tuple(map(str, row[:3]))


def _frame(table: Table, rows: list[Row]) -> pl.DataFrame:
    texts = [[None if cell is None else str(cell) for cell in row] for row in rows]
    frame = pl.DataFrame(texts, dict.fromkeys(table.names, pl.String), orient="row")
    numbers = [column.name for column in table.columns if column.type in ("int", "auto")]
    return frame.cast(dict.fromkeys(numbers, pl.Int64), strict=False)
