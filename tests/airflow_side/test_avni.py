"""A report table that follows a REDCap load, under a real scheduler."""

from datetime import datetime

from tests.airflow_side.harness import connection_to, eventually
from tests.avni.organisations import write_organisation
from tests.support.configs import write_task
from tests.support.loads import clinic


def test_a_load_triggers_its_report_with_its_cutoff(airflow, redcap, new_database, tmp_path):
    loaded, reported = new_database("postgresql"), new_database("postgresql")
    write_task(tmp_path / "followed.ini", redcap.serve(clinic()), loaded)
    # In another database, the cutoff can only have come through Airflow.
    write_organisation(
        tmp_path / "follower",
        reported,
        {
            "ddl": [{"table": "seen", "sql": "create.sql"}],
            "dml": [{"table": "seen", "sqls": [{"insert-sql": "insert.sql"}]}],
        },
        {
            "create.sql": "CREATE TABLE seen (cutoff timestamptz)",
            "insert.sql": "INSERT INTO seen VALUES (:newCutoffDateTime)",
        },
        after="followed",
        connection=airflow.add_connection("follower", **connection_to(reported)),
    )
    airflow.deploy(tmp_path, "followed", "follower")
    airflow.set_paused("follower", False)
    load = airflow.trigger("followed")
    assert load.wait() == "success"
    eventually(lambda: airflow.runs("follower", "asset_triggered"), "the report's run")
    (report,) = airflow.runs("follower", "asset_triggered")
    assert report.wait() == "success", report.logs()
    cutoff = datetime.fromisoformat(load.xcom("finish")["cutoff"])
    assert reported.rows("SELECT cutoff FROM seen") == [(cutoff,)]
    assert reported.rows("SELECT cutoff_datetime FROM post_etl_sync_status") == [(cutoff,)]

    reported.execute("INSERT INTO seen VALUES (NULL)")
    marks = "UPDATE _etl_state SET process = 'followed'"  # as if it had loaded this database
    reported.execute(marks)
    assert airflow.trigger("follower", {"rebuild": "seen"}).wait() == "success"
    assert reported.rows("SELECT cutoff FROM seen") == [(cutoff,)]
