"""Turns a chunk's own row numbers into the keys that the tables get."""

from contextlib import nullcontext

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.redcap.load.plan import Plan, SourcePlan
from airflow_redcap_etl.formats.redcap.load.staged_load import StagedLoad
from airflow_redcap_etl.formats.redcap.schema import TaskSchema
from airflow_redcap_etl.formats.redcap.transform import Transformed

NEXT_KEYS = "next keys"  # the checkpoint that holds each table's first unused key
# A record can have several rows in a table; the nth new one takes the nth old one's key.
NTH = pl.int_range(pl.len()).over("record").alias("nth")


def start_keys(transaction: Transaction, plan: Plan) -> None:
    """Store each table's first key for this run, which follows the keys of the rows that stay."""
    db, connection = transaction.db, transaction.connection
    keys = dict.fromkeys((table.name for table in plan.layout.tables), 1)
    live = db.relations(connection) if plan.in_place else {}
    for table in (table for table in plan.layout.tables if not table.natural_key):
        if db.normalise(table.name) in live and not (table.parent and plan.replaces_all):
            sql = f"SELECT MAX({db.quote(table.key)}) FROM {db.quote(table.name)}"
            keys[table.name] += db.execute(connection, sql).scalar() or 0
    transaction.checkpoints.put(NEXT_KEYS, keys)


def reserve_keys(batch: Transaction, load: StagedLoad, chunk: Transformed) -> dict[str, int]:
    """Return the first of as many fresh keys as each of the chunk's tables needs."""
    if all(table.natural_key for table in load.plan.layout.tables):
        return {}
    # Apart from the batch's long transaction, so that parallel batches do not wait for it.
    with (
        nullcontext(batch)
        if load.db.capabilities.has_one_writer
        else load.destination.transaction() as own
    ):
        keys = own.checkpoints.get(NEXT_KEYS, dict[str, int], lock=True)
        if keys is None:
            raise EtlError("The state was reset during this run.", "Start a new run.")
        taken = {name: keys[name] + frame.height for name, frame in chunk.tables.items()}
        own.checkpoints.put(NEXT_KEYS, keys | taken)
    return keys


def live_keys(
    connection: sa.Connection, load: StagedLoad, source: SourcePlan, batch: int
) -> dict[str, pl.DataFrame]:
    """Return the live keys that a batch's rows must keep.

    Users may refer to root rows. With history, a merge also keeps the keys of child rows, so that
    reloading an unchanged record changes nothing.
    """
    if not load.plan.in_place or source.schema.is_tidy:
        return {}
    db, kept = load.db, {}
    keeps_children = load.plan.keeps_history and not load.plan.replaces_all
    live, record_id = db.relations(connection), source.schema.id_column
    for plan in source.schema.plans:
        if (
            (plan.parent and not keeps_children)
            or plan.continues
            or db.normalise(plan.name) not in live
        ):
            continue
        if record_id in db.column_names(connection, plan.name):
            in_batch = load.records.condition(plan.name, source.schema, batch)
            sql = (
                f"SELECT {db.exact_text(db.quote(record_id))}, {db.quote(plan.key)}"
                f" FROM {db.quote(plan.name)} WHERE {in_batch}"
                " ORDER BY 2"
            )
            rows = [tuple(row) for row in db.execute(connection, sql)]
            frame = pl.DataFrame(rows, {"record": pl.String, "key": pl.Int64}, orient="row")
            kept[plan.name] = frame.with_columns(NTH)
    return kept


def assign_keys(
    chunk: Transformed, schema: TaskSchema, first: dict[str, int], kept: dict[str, pl.DataFrame]
) -> dict[str, pl.DataFrame]:
    """Return the chunk's tables. Rows that keep no key get new ones, from ``first`` on."""
    keys = {}
    for name, records in chunk.records.items():
        new = chunk.tables[name].to_series() + first[name]
        keys[name] = known_keys(records, kept[name]).fill_null(new) if name in kept else new
    return with_keys(chunk, schema, keys)


def known_keys(records: pl.Series, known: pl.DataFrame) -> pl.Series:
    """Look up the key of each row by its record, and by its place among that record's rows."""
    rows = records.to_frame("record").with_columns(NTH)
    return rows.join(known, ["record", "nth"], "left", maintain_order="left")["key"]


def with_keys(
    chunk: Transformed, schema: TaskSchema, keys: dict[str, pl.Series]
) -> dict[str, pl.DataFrame]:
    """Return the chunk's tables with these keys, and with links to match."""
    if schema.is_tidy:  # its keys are natural, and so already there
        return chunk.tables
    frames = {}
    for plan in schema.plans:
        frames[plan.name] = frame = chunk.tables[plan.name].clone()
        frame.replace_column(0, keys[plan.continues or plan.name].alias(plan.key))
        if plan.parent and plan.link:
            links = frames[plan.parent].to_series().gather(frame[plan.link])
            frame.replace_column(1, links.alias(plan.link))
    return frames
