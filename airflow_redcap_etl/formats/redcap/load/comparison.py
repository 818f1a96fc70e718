"""Staged tables against the live ones, record by record, whatever their keys are."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sqlalchemy as sa

from airflow_redcap_etl.core.tables import Table
from airflow_redcap_etl.databases.staging import Staging
from airflow_redcap_etl.formats.redcap.load.plan import Plan
from airflow_redcap_etl.formats.redcap.load.workspace import GONE, Workspace
from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT
from airflow_redcap_etl.formats.redcap.schema.model import DATA_SOURCE, SUFFIX

Record = tuple[str, str]  # data source and id


class _Side:
    """Reduces tables, parents first, to one number per record."""

    def __init__(self, id_columns: Mapping[str, str]) -> None:
        self._id_columns = id_columns  # by data source
        self._identities: dict[str, dict[Any, int]] = {}  # parent table -> key -> which row it is

    def digests(
        self, table: Table, rows: Iterable[tuple[Any, ...]], is_parent: bool
    ) -> dict[Record, int]:
        place = {name: index for index, name in enumerate(table.names)}
        source_at = place[DATA_SOURCE]
        id_at = {source: place[name] for source, name in self._id_columns.items() if name in place}
        naming = [place[name] for name in (EVENT, INSTRUMENT, INSTANCE, SUFFIX) if name in place]
        parents = self._identities.get(table.parent or "", {})
        identities = self._identities[table.name] = {}
        sums: Counter[Record] = Counter()
        for row in rows:
            source = str(row[source_at])
            record = source, str(row[id_at[source]]).rstrip() if source in id_at else ""
            sums[record] += hash(repr((parents.get(row[1]), row[source_at:])))
            if is_parent:
                identities[row[0]] = hash((record, *(row[index] for index in naming)))
        return sums


def differing_records(
    connection: sa.Connection, staging: Staging, plan: Plan, tables: Iterable[Table]
) -> Iterator[tuple[str, dict[str, set[Record]]]]:
    """For each table, the records that are missing, extra or different in the live one."""
    id_columns = {str(s.schema.number): s.schema.record_id for s in plan.sources.values()}
    parents = {table.parent for table in plan.layout.tables}
    old_side, new_side = _Side(id_columns), _Side(id_columns)
    for table in tables:
        old = old_side.digests(table, staging.db.read(connection, table), table.name in parents)
        new = new_side.digests(table, staging.read(connection, table), table.name in parents)
        different = {record for record in old.keys() & new.keys() if old[record] != new[record]}
        missing, extra = new.keys() - old.keys(), old.keys() - new.keys()
        yield table.name, {"missing": missing, "no longer in REDCap": extra, "different": different}


def describe(table: str, groups: Mapping[str, set[Record]]) -> str | None:
    counts = [f"{len(records)} {what}" for what, records in groups.items() if records]
    return f"records in '{table}': {', '.join(counts)}" if counts else None


def describe_drift(connection: sa.Connection, workspace: Workspace) -> list[str]:
    """Differences that an incremental load would have left in place."""
    column, plan = workspace.records.c, workspace.plan
    query = sa.select(column.source, column.record_id).where(
        (column.is_due == 1) | (column.batch == GONE)
    )
    expected = {(str(source), record) for source, record in connection.execute(query)}
    found = differing_records(connection, workspace.staging, plan, plan.layout.tables)
    lines = (describe(name, {k: v - expected for k, v in groups.items()}) for name, groups in found)
    return list(filter(None, lines))
