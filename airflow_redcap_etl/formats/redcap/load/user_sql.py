"""The pre_sql and post_sql steps."""

from typing import TYPE_CHECKING

from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.load.connections import (
    Context,
    LoadDatabase,
    loaded_databases,
)
from airflow_redcap_etl.formats.redcap.load.run_log import logged_under
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema

if TYPE_CHECKING:
    from airflow_redcap_etl.engine.sql_script import SqlScript


def _scripts(task: TaskConfig, after_load: bool) -> "dict[str, SqlScript]":
    """Return the task's scripts by the properties that hold or name them."""
    if not (sources := task.post_sql if after_load else task.pre_sql):
        return {}
    from airflow_redcap_etl.engine.sql_script import SqlScript  # sqlglot is slow to import

    title = "Post-processing SQL" if after_load else "Pre-processing SQL"
    return {s.key: SqlScript(s.read(), s.file, s.first_line, title) for s in sources}


def refuse_unsplittable(database: LoadDatabase) -> None:
    for task in database.tasks:
        for script in (_scripts(task, False) | _scripts(task, True)).values():
            script.statements(database.db)


def run_sql(context: Context, after_load: bool) -> Result:
    count = 0
    for task in context.job.tasks:
        if not (scripts := _scripts(task, after_load)):
            continue
        db = context.destination(task.destination).db
        with logged_under(task):
            for key, script in scripts.items():
                count += script.run(context, db, f"{task.name} {key}")
        if not context.is_dry or context.options.commit:
            context.log(f"{script.title} done.", task=task.name)
    if after_load and context.job.settings.sql_is_repeatable and not context.is_dry:
        _recount(context)
    return {"statements": count}


def _recount(context: Context) -> None:
    """Store the tables' row counts anew, or the next merge would take the SQL for tampering."""
    for database in loaded_databases(context):
        with database.destination.transaction() as transaction:
            if stored := transaction.state().details_as(StoredSchema):
                transaction.save_table_rows(stored.live_rows(transaction))
