"""REDCap's whole life cycle on SQL Server, and what only some destinations can do."""

from datetime import date, datetime

import polars as pl
import pytest
import sqlalchemy as sa

from airflow_redcap_etl.cli import main
from tests.support.configs import write_task
from tests.support.loads import clinic, load, mode, names, staging_tables
from tests.support.projects import field
from tests.support.tsql import assert_parses, recorded_sqlserver

SETTINGS = {"retries": 0, "redcap_timezone": "UTC", "incremental": True}


def live_through(redcap, database, folder):
    """A first load, a merge, a swap, a refill in place with new columns, and the commands."""
    study = redcap.serve(clinic())
    options = {"label_views": 1, "create_lookup_table": 1, "db_ssl": 0, "batch_size": 3}
    config = write_task(folder / "study.ini", study, database, settings=SETTINGS, **options)
    assert main(["check", str(config)]) == 0
    load(config)
    assert names(database) == {"1": "n1", "2": "n2", "3": "n3", "4": "n4"}

    study.save("1", {"name": "Zoë 😀\\\nit's", "age": "UNK"})
    study.save("a", {"name": "lower"})
    study.save("A", {"name": "upper"})
    study.delete_record("2")
    assert mode(load(config)) == "incremental"
    expected = {"1": "Zoë 😀\\\nit's", "3": "n3", "4": "n4", "a": "lower", "A": "upper"}
    assert names(database) == expected
    assert database.rows("SELECT record_id, value FROM _etl_rejects") == [("1", "UNK")]

    load(config, full=True)
    assert database.rows("SELECT arm FROM main_label_view WHERE name = 'n3'") == [("Usual care",)]

    database.execute("CREATE TABLE flags (id INT CONSTRAINT mine REFERENCES main (main_id))")
    study.set_field(field("seen", form="diary", validation="datetime_ymd"))
    study.set_field(field("note"))
    study.save("3", {"seen": "1700-01-02 03:04", "note": "new"})
    load(config, full=True)
    assert names(database) == expected
    assert database.rows("SELECT note FROM main WHERE name = 'n3'") == [("new",)]
    assert "1700-01-02 03:04" in str(database.rows("SELECT MAX(seen) FROM diary")[0][0])

    assert main(["verify", str(config)]) == main(["status", str(config)]) == 0
    assert staging_tables(database) == []


def test_on_sql_server(redcap, sqlserver, tmp_path):
    live_through(redcap, sqlserver, tmp_path)


def test_every_statement_for_sql_server_parses(redcap, tmp_path):
    with recorded_sqlserver(tmp_path) as (database, statements):
        live_through(redcap, database, tmp_path)
    for wanted in ("sp_getapplock", "sp_rename", "UPDLOCK", "IDENTITY_INSERT", "CREATE VIEW"):
        assert any(wanted in sql for sql in statements), wanted
    assert_parses(*statements)


@pytest.mark.parametrize("kind", ["postgresql", "mysql", "sqlserver"])
def test_labels_become_comments(redcap, new_database, tmp_path, kind):
    database, study = new_database(kind), redcap.serve(clinic())
    config = write_task(tmp_path / "study.ini", study, database, settings=SETTINGS, db_ssl=0)

    def comment_after_load(label):
        study.set_field(field("name", label=label))
        load(config, full=True)
        columns = sa.inspect(database.engine).get_columns("main")
        return next(column["comment"] for column in columns if column["name"] == "name")

    assert comment_after_load("Zoë's 100% \\ name") == "Zoë's 100% \\ name"
    database.execute("CREATE TABLE flags (id INT, FOREIGN KEY (id) REFERENCES main (main_id))")
    assert comment_after_load("Refilled in place") == "Refilled in place"


def test_parquet_files_are_typed(redcap, tmp_path):
    study = redcap.serve(clinic())
    study.set_field(field("born", validation="date_ymd"))
    study.set_field(field("seen", validation="datetime_ymd"))
    study.save(
        "1", {"name": "=1+1", "age": "UNK", "born": "0999-12-31", "seen": "2020-01-02 03:04"}
    )
    folder = tmp_path / "out [1]"
    options = {"db_connection": f"Parquet:{folder}", "label_views": 1, "batch_size": 1}
    config = write_task(tmp_path / "study.ini", study, settings=SETTINGS, **options)

    def read(name):
        return pl.read_parquet(folder / f"{name}.parquet", glob=False)

    for _ in range(2):
        load(config)
        assert read("main").select("name", "age", "born", "seen").rows()[:2] == [
            ("=1+1", None, date(999, 12, 31), datetime(2020, 1, 2, 3, 4)),
            ("n2", 2, None, None),
        ]
    assert read("main_label_view")["arm"].to_list() == ["Usual care"] * 4
    assert read("visit")["weight"].to_list() == [61.0, 62.0] * 4
    assert read("_etl_rejects")["value"].to_list() == ["UNK"]
    assert {path.stat().st_mode & 0o77 for path in folder.iterdir()} == {0}
    assert main(["verify", str(config)]) == 0
    study.delete_record("2")
    assert main(["verify", str(config)]) == 2
