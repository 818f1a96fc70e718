"""``sql-execution`` jobs."""

from airflow_redcap_etl.databases.base import Database
from airflow_redcap_etl.formats.petl.config.sections import JobFile
from airflow_redcap_etl.formats.petl.leaves import SqlExecution
from airflow_redcap_etl.formats.petl.splitter import split
from airflow_redcap_etl.formats.petl.work.session import Session


def run_scripts(job: SqlExecution, session: Session) -> None:
    scripts = [(file, file.read()) for file in job.scripts]  # all, before any is run
    options = session.run.options
    for file, text in scripts:
        if options.dry_run and not options.commit:
            session.say(f"Would run {file.name}:\n{text}")
        else:
            _run_script(session.open(job.target), file, text, job.delimiter, session)
            session.say(f"Ran {file.name}.")


def _run_script(db: Database, file: JobFile, text: str, delimiter: str, session: Session) -> None:
    db.create()
    with db.script_session() as cursor:
        statements = split(text, delimiter, db.sql_dialect) if delimiter else [(text, None)]
        for sql, line in statements if text.strip() else ():
            session.run.progress(0, 1)
            with file.at_line(line), db.explained():
                if hasattr(cursor, "executescript"):  # its execute() takes one statement only
                    cursor.executescript(sql)
                else:
                    db.run_statement(cursor, sql)
