"""The setting ``observations``: a project's answers in the table of RADAR-base's dashboard.

The table is shared. A process knows its own rows by their topic, ``redcap:<id>[:<task>]``.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from zoneinfo import ZoneInfo

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.observations import (
    FIELDS,
    OBSERVATION,
    create_observations,
    find_observations,
)
from airflow_redcap_etl.databases.reflection import create_like
from airflow_redcap_etl.databases.rows import write_rows
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.formats.redcap.load.connections import Context
from airflow_redcap_etl.formats.redcap.load.plan import ObservationPlan, Question, SourcePlan
from airflow_redcap_etl.formats.redcap.load.records import GONE
from airflow_redcap_etl.formats.redcap.load.snapshot import ProjectSnapshot
from airflow_redcap_etl.formats.redcap.load.staged_load import StagedLoad
from airflow_redcap_etl.formats.redcap.project import CHOICE_TYPES, EVENT, INSTANCE, Field
from airflow_redcap_etl.formats.redcap.transform import Page
from airflow_redcap_etl.formats.redcap.transform.export import BLANKS, Export

_STAGED = "own: observations"
_WHOLE = (*CHOICE_TYPES, "yesno", "truefalse", "slider")


def plan_for(context: Context, snapshot: ProjectSnapshot, db: Adapter) -> ObservationPlan | None:
    """Return what goes to the table. A field that the rules leave out stays out of it too."""
    settings, project, schema = context.job.settings, snapshot.project, snapshot.schema
    if not settings.observations:
        return None
    if not db.capabilities.has_sql or any(
        db.normalise(plan.name) == OBSERVATION for plan in schema.plans
    ):
        fix = "Load into a database, and give no other table that name."
        raise EtlError(f"The table '{OBSERVATION}' cannot be kept in {db}.", fix)
    loaded = {each.name for plan in schema.plans for c in plan.columns for each in c.sources}
    questions = [
        Question(f"{form}_timestamp", form, "timestamp")
        for form in project.forms
        if project.has_surveys
    ]
    questions += [
        Question(column, field.form, _kind(field))
        for field in project.fields.values()
        for column in field.columns
        if column != project.record_id
    ]
    return ObservationPlan(
        project=settings.observation_project or project.title,
        topic=_topic(context.job.id, snapshot.task.name),
        zone=settings.redcap_timezone or settings.timezone,
        questions=tuple(question for question in questions if question.column in loaded),
    )


def _topic(process: str, task: str) -> str:
    return ":".join(filter(None, ("redcap", process, task)))


def _kind(field: Field) -> str:
    if field.type == "checkbox":
        return "box"
    if field.type in _WHOLE or field.validation == "integer":
        return "integer"
    if field.type == "calc" or field.validation.startswith("number"):
        return "comma number" if "comma" in field.validation else "number"
    return "date" if field.validation.startswith("date") and not field.is_identifier else "text"


def rows_of(source: SourcePlan, pages: Sequence[Page]) -> pl.DataFrame | None:
    """Return a row for each answer that is not blank, and for each ticked box."""
    if not (answers := source.answers) or not answers.questions:
        return None
    export, record_id = Export(source.schema, pages), source.schema.record_id
    numbers = export.rows["row"]
    questions = pl.DataFrame(answers.questions, Question._fields, orient="row")
    cells = export.read([*questions["column"], record_id, EVENT, INSTANCE], numbers)
    stacked = pl.concat([cells[name] for name in questions["column"]], rechunk=True)
    filled = (stacked != "").arg_true()
    row = filled % len(numbers)
    given = questions[filled // len(numbers)].with_columns(
        row=row,
        text=stacked[filled],
        record=cells[record_id][row],
        event=cells[EVENT][row],
        instance=cells[INSTANCE][row],
    )
    kind, text = pl.col("kind"), pl.col("text").str.strip_chars(BLANKS)
    given = given.filter(text != "", (kind != "box") | (text != "0"))
    spelled = pl.when(kind == "comma number").then(text.str.replace(",", ".")).otherwise(text)
    parsed = pl.when(~kind.is_in(["text", "date"])).then(spelled.cast(pl.Float64, strict=False))
    coded = {
        each.name: each.missing_codes
        for plan in source.schema.plans
        for column in plan.columns
        for each in column.sources
        if each.missing_codes
    }
    if coded:  # a code is kept as text, so that it is never taken for a measurement
        codes = [*{code for some in coded.values() for code in some}]
        parsed = pl.when(~(pl.col("column").is_in([*coded]) & text.is_in(codes))).then(parsed)
    given = given.with_columns(
        number=pl.when(parsed.is_finite()).then(parsed), time=_time(given, answers.zone)
    )
    number, event, instance = pl.col("number"), pl.col("event"), pl.col("instance")
    is_whole = kind.is_in(["integer", "box"]) & (number == number.floor())
    return given.filter(kind != "timestamp").select(
        PROJECT=pl.lit(answers.project),
        SUBJECT="record",
        SOURCE=event.replace("", "redcap") + ("#" + instance).replace("#", ""),
        TOPIC_NAME=pl.lit(answers.topic),
        CATEGORY="form",
        VARIABLE="column",
        OBSERVATION_TIME="time",
        TYPE=pl.when(number.is_null())
        .then(pl.lit("STRING"))
        .when(is_whole)
        .then(pl.lit("INTEGER"))
        .otherwise(pl.lit("DOUBLE")),
        VALUE_NUMERIC=number,
        VALUE_TEXTUAL=pl.when(number.is_null()).then(
            pl.col("text").str.replace_all("\0", r"\0", literal=True)
        ),
    )


def _time(given: pl.DataFrame, zone: str) -> pl.Series:
    """Return each answer's time, which is its survey's or else the first date on its form."""
    text = pl.col("text").str.strip_chars(BLANKS)
    whole = text + pl.lit("0000-00-00 00:00:00").str.slice(text.str.len_chars())
    local = whole.str.to_datetime("%Y-%m-%d %H:%M:%S", strict=False)

    def in_utc(moment: pl.Expr) -> pl.Expr:
        zoned = moment.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        return zoned.dt.convert_time_zone("UTC")

    moment = pl.coalesce(in_utc(local), in_utc(local.dt.offset_by("1h")))  # past a skipped hour
    times = (
        given.filter(pl.col("kind").is_in(["timestamp", "date"]))
        .select("row", "form", time=pl.when(local.dt.year().is_between(2, 9998)).then(moment))
        .drop_nulls()
        .unique(["row", "form"], keep="first")
        .with_columns(pl.col("time").dt.to_string("%Y-%m-%d %H:%M:%S"))
    )
    return given.join(times, ["row", "form"], "left", maintain_order="left")["time"]


def _is_on(load: StagedLoad) -> bool:
    return any(source.answers for source in load.plan.sources.values())


def create_tables(connection: sa.Connection, load: StagedLoad) -> None:
    if _is_on(load):
        if not find_observations(load.db, connection):
            create_observations(load.db, connection)
        staged = TableName(load.staging.name(_STAGED))
        create_like(load.db, connection, TableSchema(staged, FIELDS))


def stage(connection: sa.Connection, load: StagedLoad, rows: pl.DataFrame | None) -> None:
    if rows is not None:
        staged = TableSchema(TableName(load.staging.name(_STAGED)), FIELDS)
        write_rows(load.db, connection, staged, rows)


def _column(db: Adapter, table: TableSchema, name: str) -> str:
    spelled = field.name if (field := table.field(name)) else name
    return f"{db.quote(OBSERVATION)}.{db.quote(spelled)}"


def _delete(
    connection: sa.Connection, load: StagedLoad, table: TableSchema, only_gone: bool
) -> int:
    """Delete the rows of the records that this run removes and, unless ``only_gone``, reloads."""
    db, process, deleted = load.db, load.context.job.id, 0
    topic, subject = (db.exact_text(_column(db, table, n)) for n in ("TOPIC_NAME", "SUBJECT"))
    for task, source in load.plan.sources.items():
        sql = (
            f"DELETE FROM {db.quote(OBSERVATION)}"
            f" WHERE {topic} = {db.literal(_topic(process, task))} AND EXISTS (SELECT 1"
            f" FROM {load.records.table.name} r WHERE r.source = {source.schema.number}"
            f" AND r.record_id = {subject}{f' AND r.batch = {GONE}' if only_gone else ''})"
        )
        deleted += db.execute(connection, sql).rowcount
    return deleted


def _is_own(db: Adapter, process: str, table: TableSchema) -> str:
    """Return a condition for the process's rows, also of tasks that it no longer has."""
    own = _topic(process, "")
    start = db.exact_text(f"SUBSTRING({_column(db, table, 'TOPIC_NAME')}, 1, {len(own) + 1})")
    return f"{start} IN ({db.literal(own)}, {db.literal(own + ':')})"


def count_own(db: Adapter, connection: sa.Connection, process: str) -> int:
    if not (table := find_observations(db, connection)):
        return 0
    sql = f"SELECT COUNT(*) FROM {db.quote(OBSERVATION)} WHERE {_is_own(db, process, table)}"
    return int(db.execute(connection, sql).scalar_one())


def rows_about(
    db: Adapter, connection: sa.Connection, process: str, tasks: Sequence[str] | None, record: str
) -> str | None:
    """Return the FROM and WHERE of a record's rows from these tasks, or from any of the process."""
    table = find_observations(db, connection, needed=()) if db.capabilities.has_sql else None
    # A form's table may have the same name.
    if not (table and table.field("TOPIC_NAME") and table.field("SUBJECT")):
        return None
    topic, subject = (db.exact_text(_column(db, table, n)) for n in ("TOPIC_NAME", "SUBJECT"))
    topics = ", ".join(db.literal(_topic(process, task)) for task in tasks or ())
    is_own = f"{topic} IN ({topics})" if topics else _is_own(db, process, table)
    return f"FROM {db.quote(OBSERVATION)} WHERE {is_own} AND {subject} = {db.literal(record)}"


def why_not_intact(left: int | None, found: int | None) -> str | None:
    """Say if the count differs from the one that the last load left, which older state lacks."""
    if found is None or found == left or (left is None and found):
        return None
    return f"rows of '{OBSERVATION}' were added or deleted by someone else"


def publish(connection: sa.Connection, load: StagedLoad) -> tuple[dict[str, int], int | None]:
    """Replace this process's rows for the records that were reloaded or are gone.

    Return the rows written to each table, and how many rows the process now has there.
    """
    db, staged = load.db, load.staging.name(_STAGED)
    kept = load.plan.stored.observations or 0
    if not _is_on(load):  # rows from when it was on stay, except those of deleted records
        if kept and (table := find_observations(db, connection)):
            return {}, kept - _delete(connection, load, table, only_gone=True)
        return {}, None
    if not (table := find_observations(db, connection)):
        raise EtlError(f"The table '{OBSERVATION}' was dropped during the run.", "Start a new run.")
    fields = {each.name: table.field(each.name) or each for each in FIELDS}
    if load.plan.replaces_all:
        own, kept = _is_own(db, load.context.job.id, table), 0
        db.execute(connection, f"DELETE FROM {db.quote(OBSERVATION)} WHERE {own}")
    else:
        kept -= _delete(connection, load, table, only_gone=False)
    values = {name: db.quote(name) for name in fields}
    if not (time := fields["OBSERVATION_TIME"]).nullable:
        loaded_at = db.literal(load.context.started_at.replace(tzinfo=None))
        values["OBSERVATION_TIME"] = f"COALESCE({values['OBSERVATION_TIME']}, {loaded_at})"
    into = f"INSERT INTO {db.quote(OBSERVATION)} ({db.quote_all(f.name for f in fields.values())})"
    with (
        db.scripting(connection, "", ZoneInfo("UTC"))
        if time.type.kind == "instant"
        else nullcontext()
    ):
        db.execute(connection, f"{into} SELECT {', '.join(values.values())} FROM {staged}")
    added = db.count(connection, staged)
    return {OBSERVATION: added}, kept + added
