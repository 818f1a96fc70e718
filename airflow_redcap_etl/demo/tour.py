"""``redcap-etl demo``: loads the sample study, then shows what arrived and what to try next."""

import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.demo.own_airflow import AirflowError, temporary_airflow
from airflow_redcap_etl.demo.project import Project
from airflow_redcap_etl.demo.server import RedcapServer
from airflow_redcap_etl.demo.study import TOKEN, amend, study
from airflow_redcap_etl.demo.ui import show_ui
from airflow_redcap_etl.demo.workspace import DAG_ID, PROJECT_ID, TOKEN_VARIABLE, Workspace

TABLES = r"""
    SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '\_etl\_%' ESCAPE '\'
    ORDER BY name LIKE 'redcap%', name
"""
TIDY_SAMPLES = {
    "Forms join on the record id, and each has a view that shows labels for codes": """
        SELECT treatment, vitals.redcap_event_name AS event,
               count(*) AS visits, round(avg(systolic), 1) AS mean_systolic
        FROM vitals JOIN enrollment_label_view USING (record_id)
        GROUP BY 1, 2 ORDER BY 1, 2
    """,
    "A repeating form has a row per instance": """
        SELECT record_id, redcap_repeat_instance AS instance, onset, severity
        FROM adverse_event_label_view ORDER BY 1, 2 LIMIT 4
    """,
    "The codebook is in redcap_fields and redcap_choices": """
        SELECT field_name, form_name, code, redcap_choices.label
        FROM redcap_fields JOIN redcap_choices USING (field_name)
        WHERE field_name IN ('treatment', 'history') ORDER BY 1, 3
    """,
    "redcap_missing says why a NULL is NULL": """
        SELECT record_id, redcap_event_name AS event, field_name, code
        FROM redcap_missing ORDER BY 1, 2 LIMIT 3
    """,
}
CONFIG_SAMPLES = {
    "There, a missing data code or a value that does not fit is kept in _etl_rejects": """
        SELECT table_name, record_id, field_name, value, reason
        FROM _etl_rejects ORDER BY record_id LIMIT 3
    """,
}


def run_demo(folder: Path | None, ui: bool = False) -> None:
    """Run the demo in ``folder`` or in a new temporary one."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    workspace = Workspace(folder or Path(tempfile.mkdtemp(prefix="redcap-etl-demo-")))
    project = study()
    with RedcapServer(project) as server:
        try:
            if workspace.holds_other_files():
                raise EtlError(f"{folder} holds other files.", "Name a new folder.")
            workspace.write(server.url, project.token)
        except OSError as error:
            raise EtlError(f"Cannot write to {folder}: {error.strerror}.") from None
        console.print(f"Serving an invented study of {len(project.records)} people at {server.url}")
        try:
            if ui:
                show_ui(console, workspace, project)
            else:
                _load_once(console, workspace, project, server.server_port)
        except AirflowError as error:
            raise EtlError(f"{error} Airflow's output is in {workspace.log}") from None


def _load_once(console: Console, workspace: Workspace, project: Project, port: int) -> None:
    console.print(f"Running the DAGs '{PROJECT_ID}' and '{DAG_ID}', from {workspace.config.parent}")
    with (
        console.status("Airflow is setting itself up and running the tasks"),
        temporary_airflow(workspace.dag_file.parent, workspace.log) as airflow,
    ):
        airflow.run_commands(f"dags test {PROJECT_ID}", f"dags test {DAG_ID}")
    console.print(f"The runs succeeded. Airflow's output is in {workspace.log}")
    _show_tables(console, "A URL and a token gave these", workspace.tidy_database, TIDY_SAMPLES)
    _show_tables(console, "REDCap-ETL's config gave its own", workspace.database, CONFIG_SAMPLES)
    _show_history(console, workspace, project)
    _show_next_steps(console, workspace, port)


def _show_history(console: Console, workspace: Workspace, project: Project) -> None:
    def command(name: str, *options: str, is_shown: bool = True) -> None:
        console.print(f"$ {shlex.join(['redcap-etl', name, PROJECT_ID, *options])}", style="cyan")
        done = subprocess.run(
            [sys.executable, "-m", "airflow_redcap_etl", name, workspace.project, *options],
            env=os.environ | {TOKEN_VARIABLE: TOKEN},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise EtlError(f"'redcap-etl {name}' failed: {done.stderr}")
        if is_shown:
            console.print(done.stdout.rstrip())

    console.print("\nWith history on, a cut freezes the data as it is now", style="bold")
    command("cut", "paper1")
    console.print("\nThen two records are corrected in REDCap, and loaded", style="bold")
    amend(project)
    command("run", is_shown=False)
    command("diff", "--from", "paper1")


def _show_tables(console: Console, title: str, database: Path, samples: dict[str, str]) -> None:
    with closing(sqlite3.connect(database)) as connection:
        counts = " UNION ALL ".join(
            f"""SELECT '{name}' AS "table", count(*) AS "rows" FROM "{name}" """
            for (name,) in connection.execute(TABLES)
        )
        for heading, query in {f"{title} tables, in {database}": counts, **samples}.items():
            cursor = connection.execute(query)
            table = Table(*(column[0] for column in cursor.description), box=box.ROUNDED)
            for row in cursor:
                table.add_row(*map(str, row))
            console.print(f"\n{heading}", style="bold")
            console.print(table)


def _show_next_steps(console: Console, workspace: Workspace, port: int) -> None:
    command = "redcap-etl" if shutil.which("redcap-etl") else shlex.quote(sys.argv[0])
    python, config = shlex.quote(sys.executable), shlex.quote(str(workspace.config))
    folder = shlex.quote(str(workspace.config.parent))
    steps = {
        "See the DAG's steps": [f"{command} plan {config}"],
        "See how each process is doing": [f"{command} status {folder}"],
        "Serve the study again (in a second terminal), then edit the config and run it yourself": [
            f"{python} -m airflow_redcap_etl.demo {port}",
            f"{command} rules {config}",
            f"{command} run {config}",
        ],
        "Pull it into a SQLite file, as you would a project of your own": [
            f"{TOKEN_VARIABLE}={TOKEN} {command} pull http://127.0.0.1:{port}/api/"
        ],
    }
    console.print("\nTry next", style="bold")
    for purpose, lines in steps.items():
        console.print(f"  {purpose}:")
        console.print("\n".join(f"    {line}" for line in lines), style="cyan")
    console.print(f"  To see it in Airflow's web UI, run: {command} demo --ui")
    console.print(f"  For your own Airflow, {workspace.dag_file} is the whole DAG file.")
