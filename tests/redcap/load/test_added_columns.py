"""Indexes and columns that users add to a loaded table stay, or stop the load by name."""

import pytest
import sqlalchemy as sa

from tests.support.kills import kill_before
from tests.support.loads import load, refused, said
from tests.support.projects import field
from tests.support.tidy import load_project

pytestmark = pytest.mark.every_database


def indexes(database, table):
    return {index["name"] for index in sa.inspect(database.engine).get_indexes(table)}


def test_an_index_and_a_root_tables_column_stay(study, database, configure):
    load(config := configure(study, database))
    database.execute(
        "CREATE INDEX by_link ON visit (main_id, visit_id)",
        "ALTER TABLE main ADD reviewed INT",
        "UPDATE main SET reviewed = 7 WHERE record_id = '3'",
    )
    study.delete_record("1")
    study.save("3", {"name": "new"})

    assert "refilled in place" in said(load(config))
    assert "by_link" in indexes(database, "visit")
    assert database.rows("SELECT name FROM main WHERE reviewed = 7") == [("new",)]


@pytest.mark.parametrize("incremental", [False, True])
def test_values_in_a_child_table_stop_the_load(study, database, configure, incremental):
    load(config := configure(study, database, settings={"incremental": incremental}))
    database.execute("ALTER TABLE visit ADD reviewed INT DEFAULT 0")
    load(config)
    database.execute("UPDATE visit SET reviewed = 1")
    study.save("3", {"name": "new"})

    assert "column 'reviewed' on 'visit' would be lost" in refused(config)
    assert database.rows("SELECT MIN(reviewed) FROM visit") == [(1,)]


def test_what_post_sql_adds_is_told_from_what_it_does_not(study, database, configure):
    name = " by_link" * (database.kind != "postgresql")
    sql = f"ALTER TABLE main ADD months INT; CREATE INDEX{name} ON visit (main_id, visit_id)"
    load(config := configure(study, database, post_processing_sql=sql))
    messages = said(load(config))
    assert "refilled" not in messages
    assert "old table" not in messages

    database.execute("CREATE INDEX by_months ON main (months)")
    assert "index 'by_months' on 'main' would be lost" in refused(config)


def test_what_a_routine_may_have_added_is_dropped_by_name(study, postgres, configure):
    body = "BEGIN CREATE INDEX by_age ON main (age); END"
    postgres.execute(f"CREATE FUNCTION tune() RETURNS void LANGUAGE plpgsql AS '{body}'")
    load(config := configure(study, postgres, post_processing_sql="SELECT tune()"))

    assert "went with the old table: index 'by_age' on 'main'" in said(load(config))
    assert "by_age" in indexes(postgres, "main")


def test_a_tidy_tables_column_keeps_its_values(study, database):
    load_project(study, database)
    database.execute("ALTER TABLE visit ADD reviewed INT", "UPDATE visit SET reviewed = 1")
    study.save("3", {"weight": 5}, instance=1)

    for full in (False, True):
        load_project(study, database, full=full)
        assert database.rows("SELECT DISTINCT reviewed FROM visit") == [(1,)]
    assert database.rows("SELECT record_id FROM visit WHERE weight = 5") == [("3",)]


@pytest.mark.parametrize("default", ["null", "'current_smoker'", "'a dose(mg)'", "'dose(mg)'"])
def test_a_constant_default_hides_no_values(study, database, configure, default):
    load(config := configure(study, database))
    database.execute(f"ALTER TABLE visit ADD note VARCHAR(20) DEFAULT {default}")
    load(config)
    database.execute("UPDATE visit SET note = 'seen'")

    assert "column 'note' on 'visit' would be lost" in refused(config)


def test_a_json_column_is_compared_with_its_default(study, postgres, configure):
    load(config := configure(study, postgres))
    postgres.execute("ALTER TABLE visit ADD notes JSON DEFAULT '{}'")
    load(config)
    postgres.execute("UPDATE visit SET notes = '[1]'")

    assert "column 'notes' on 'visit' would be lost" in refused(config)


def test_a_trigger_accounts_only_for_the_column_that_it_names(study, database, configure):
    load(config := configure(study, database))
    trigger = {
        "sqlite": [
            "CREATE TRIGGER stamp AFTER INSERT ON visit"
            " BEGIN UPDATE visit SET stamped = 1 WHERE visit_id = NEW.visit_id; END"
        ],
        "mysql": ["CREATE TRIGGER stamp BEFORE INSERT ON visit FOR EACH ROW SET NEW.stamped = 1"],
        "postgresql": [
            "CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql"
            " AS 'BEGIN NEW.stamped = 1; RETURN NEW; END'",
            "CREATE TRIGGER stamp BEFORE INSERT ON visit FOR EACH ROW EXECUTE FUNCTION stamp()",
        ],
    }.get(database.kind) or pytest.skip("This test has no trigger for that database.")
    database.execute(
        "ALTER TABLE visit ADD stamped INT", "ALTER TABLE visit ADD reviewed INT", *trigger
    )
    load(config)
    load(config)
    assert database.rows("SELECT DISTINCT stamped FROM visit") == [(1,)]

    database.execute("UPDATE visit SET reviewed = 1")
    assert "column 'reviewed' on 'visit' would be lost" in refused(config)


def test_post_sql_that_renames_a_column_accounts_for_no_other(study, sqlite, configure):
    sql = "ALTER TABLE visit RENAME COLUMN weight TO kg"
    load(config := configure(study, sqlite, post_processing_sql=sql))
    load(config)
    sqlite.execute("ALTER TABLE visit ADD reviewed INT", "UPDATE visit SET reviewed = 1")

    assert "column 'reviewed' on 'visit' would be lost" in refused(config)


def test_a_formula_as_default_fills_a_text_column_again(study, mariadb, configure):
    load(config := configure(study, mariadb))
    mariadb.execute("ALTER TABLE visit ADD tag VARCHAR(40) DEFAULT uuid()")
    load(config)
    assert mariadb.rows("SELECT MIN(LENGTH(tag)) FROM visit") == [(36,)]


def test_post_sql_that_fills_another_tables_column_accounts_for_none(study, sqlite, configure):
    sqlite.execute("CREATE TABLE own (reviewed INT)")
    sql = "UPDATE own SET reviewed = 0; UPDATE visit SET weight = weight"
    settings = {"sql_is_repeatable": True}
    load(config := configure(study, sqlite, post_processing_sql=sql, settings=settings))
    sqlite.execute("ALTER TABLE visit ADD reviewed INT", "UPDATE visit SET reviewed = 1")

    assert "values in the column 'reviewed' on 'visit' would be lost" in refused(config)


def test_a_column_from_a_killed_load_is_not_taken_for_a_users(study, mariadb, configure):
    load(config := configure(study, mariadb))
    study.set_field(field("brief", form="visit"))
    study.save("3", {"brief": "x"}, instance=1)
    kill_before(config, "INSERT INTO _etl_records")  # after the switch, which MySQL has committed
    assert "brief" in mariadb.columns("visit")
    study.delete_field("brief")

    load(config)
    assert "brief" not in mariadb.columns("visit")

    mariadb.execute("ALTER TABLE visit ADD brief INT", "UPDATE visit SET brief = 1")
    assert "column 'brief' on 'visit' would be lost" in refused(config)
