"""Runs users' scripts: the destination's schema, the startup scripts and the finalizer."""

from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.databases.creation import creating_database
from airflow_redcap_etl.engine.sql_script import SqlScript
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.epts.classes import find_class, is_sql_finalizer
from airflow_redcap_etl.formats.epts.config.placeholders import filled
from airflow_redcap_etl.formats.epts.job import TIME_PARAMETERS
from airflow_redcap_etl.formats.epts.load.planning import (
    Context,
    forget_plans,
    log,
    parameters_of,
    scope_of,
    source_of,
)
from airflow_redcap_etl.formats.epts.plan.sql import bind


def _only_previews(context: Context) -> bool:
    return context.is_dry and not context.options.commit


def create_destination(context: Context) -> None:
    """Make the destination by its script. If a statement fails, the database is dropped again."""
    connection, db = context.job.destination, context.home.db
    assert connection
    file = context.job.path(connection.database_schema_path)
    with creating_database(db):
        SqlScript(read_text(file), file).run_unrecorded(db)
    log(context, f"Created {db} from {file.name}.")


def run_startup_scripts(context: Context) -> Result:
    """Run the scripts. Only times are filled in, as another ``@name`` may be MySQL's variable."""
    db, scripts = source_of(context).db, context.job.startup_scripts
    times = {name: v for name, v in parameters_of(context).items() if name in TIME_PARAMETERS}
    properties = context.job.config.placeholders
    for number, file in enumerate(scripts):
        name = f"{sum(s.name == file.name for s in scripts[:number])} {file.name}"  # names recur
        SqlScript(bind(filled(read_text(file), properties), db, times), file).run(context, db, name)
        if not _only_previews(context):
            log(context, f"Startup script {file.name} done.")
    forget_plans(context)
    return {"scripts": len(scripts)}


def finalizer_sql(context: Context) -> str | None:
    conf = context.job.config.finalizer
    if not conf or not conf.sql_finalizer_query.strip():
        return None
    scope = scope_of(context).on(conf.connection_to_use)
    return scope.sql(conf, "sqlFinalizerQuery", conf.sql_finalizer_query)


def run_finalizer(context: Context) -> None:
    if not (conf := context.job.config.finalizer):
        return
    if (name := conf.finalizer_full_class_name) and not is_sql_finalizer(name):
        if _only_previews(context):
            log(context, f"Finalizer, not run:\n{name}")
        else:
            key, classes = "finalizerFullClassName", context.job.settings.classes
            find_class(conf, key, name, classes)(parameters_of(context))
    # A preview leaves the parameters as they are, as a dynamic row's values are private.
    elif sql := conf.sql_finalizer_query if _only_previews(context) else finalizer_sql(context):
        line = conf.at.lines.get("sqlFinalizerQuery") or 1
        script = SqlScript(sql, conf.at.file, line, title="Finalizer")
        script.run(context, scope_of(context).on(conf.connection_to_use).source.db, "finalizer")
