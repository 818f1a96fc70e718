"""``create-table`` jobs."""

from dataclasses import replace
from functools import partial

from airflow_redcap_etl.databases.base import Database
from airflow_redcap_etl.databases.reflection import create_like
from airflow_redcap_etl.databases.replacing import staged_name
from airflow_redcap_etl.databases.schema import TableInfo
from airflow_redcap_etl.formats.petl.leaves import CreateTable
from airflow_redcap_etl.formats.petl.work.definitions import Definition, stored_name, table_name
from airflow_redcap_etl.formats.petl.work.session import Session
from airflow_redcap_etl.formats.petl.work.tables import (
    Finishing,
    have_same_columns,
    look_up,
    publish,
    staged,
    table_lock,
)


def create_table(job: CreateTable, session: Session) -> None:
    db = session.open(job.target)
    name = table_name(db, job.table)
    if session.run.options.dry_run:
        session.say(f"Would create {name}, if need be.")
        return
    db.create()
    with table_lock(db, name):
        existing = look_up(db, name)
        if existing and job.if_exists == "keep":
            session.say(f"Kept {name}, which exists.")
            return
        create: Finishing
        if job.sql_file:
            with job.sql_file.at_line():
                definition = Definition(db, job.sql_file.read(), is_tsql=False)
            create = partial(db.execute, sql=definition.create(staged_name(name)))
        else:
            model = _model(job, session, db)
            create = partial(create_like, db, table=model, name=staged_name(name), keys=False)
        with staged(db, staged_name(name), create) as table:
            if job.if_exists == "dropIfChanged" and have_same_columns(existing, table):
                session.say(f"Kept {name}, whose columns are unchanged.")
                return
            publish(db, table, name, definition.following if job.sql_file else ())
    session.say(f"Created {name}.")


def _model(job: CreateTable, session: Session, target: Database) -> TableInfo:
    assert job.source
    source = session.open(job.source)
    if (model := look_up(source, table_name(source, job.source_table))) is None:
        cause = f"{source} has no table '{job.source_table}'."
        raise job.configuration.section("source").error("tableName", cause, "Correct the name.")
    if model.dialect == target.sql_dialect:
        return model
    fields = (replace(field, name=stored_name(target, field.name)) for field in model.fields)
    return replace(model, fields=tuple(fields))
