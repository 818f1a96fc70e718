"""What users have built on the tables survives a full load, or stops it by name."""

import secrets

import pytest

from tests.support.compare import assert_same_tables
from tests.support.loads import load, names, refused, said, staging_tables
from tests.support.projects import field

REFERRING = "CREATE TABLE flags (id INT, CONSTRAINT mine FOREIGN KEY (id) REFERENCES {0} ({0}_id))"
TRIGGERS = {
    "sqlite": "CREATE TRIGGER audit AFTER INSERT ON visit BEGIN INSERT INTO seen VALUES (1); END",
    "mysql": "CREATE TRIGGER audit AFTER INSERT ON visit FOR EACH ROW INSERT INTO seen VALUES (1)",
    "postgresql": """CREATE OR REPLACE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO seen VALUES (1); RETURN NULL; END';
        CREATE TRIGGER audit AFTER INSERT ON visit FOR EACH ROW EXECUTE FUNCTION note()""",
}


@pytest.fixture
def role(postgres):
    name = f"reader_{secrets.token_hex(4)}"
    postgres.execute(f"CREATE ROLE {name}")
    yield name
    postgres.execute(f"DROP OWNED BY {name} CASCADE", f"DROP ROLE {name}")


@pytest.mark.parametrize("base", ["main", "main_label_view"])
def test_a_view_shows_the_new_rows(study, database, new_database, configure, base):
    options = {"label_views": 1, "create_lookup_table": 1}
    load(config := configure(study, database, **options))
    database.execute(f"CREATE VIEW mine AS SELECT record_id, name FROM {base}")
    study.save("1", {"name": "new"})
    study.delete_record("2")
    load(config)

    assert names(database, "mine") == {"1": "new", "3": "n3", "4": "n4"}
    load(configure(study, fresh := new_database(database.kind), **options))
    assert_same_tables(database, fresh, ignore=["mine"])
    assert staging_tables(database) == []


def test_columns_that_a_view_does_not_use_may_change(study, postgres, configure):
    load(config := configure(study, postgres, label_views=1))
    postgres.execute("CREATE VIEW mine AS SELECT record_id, name FROM main")
    study.set_field(field("arm", "radio", choices="1, Usual care | 2, A much longer label"))
    study.set_field(field("note", form="diary"))
    study.delete_field("age")
    study.save("1", {"arm": "2", "note": "new"})
    load(config)

    assert postgres.table("main")[0]["arm_label"] == "A much longer label"
    assert postgres.table("main_label_view")[0]["arm"] == "A much longer label"
    assert "age" not in postgres.columns("main")
    assert postgres.table("diary")[0]["note"] == "new"

    study.delete_field("name")
    assert "view 'mine'" in refused(config)
    assert names(postgres, "mine")["1"] == "n1"


def test_a_foreign_key_keeps_pointing_at_its_record(study, database, configure):
    load(config := configure(study, database))
    database.execute(REFERRING.format("main"), "INSERT INTO flags VALUES (3)")
    study.delete_record("1")
    study.save("3", {"name": "new"})
    study.set_field(field("extra"))

    assert "refilled in place" in said(load(config))
    joined = "SELECT record_id, name, extra FROM flags JOIN main ON main_id = id"
    assert database.rows(joined) == [("3", "new", "")]
    assert len(database.table("visit")) == 6


def test_a_foreign_key_to_a_child_table_stops_the_load(study, database, configure):
    load(config := configure(study, database))
    database.execute(REFERRING.format("visit"))
    assert "on 'flags' points at 'visit'" in refused(config)


def test_a_trigger_stays(study, database, configure):
    load(config := configure(study, database))
    database.execute("CREATE TABLE seen (a INT)", TRIGGERS[database.kind])
    load(config)
    load(config)
    assert len(database.table("seen")) == 16


def test_what_post_sql_makes_is_made_again(study, database, configure, tmp_path):
    database.execute("CREATE TABLE seen (a INT)")
    (tmp_path / "post.sql").write_text(TRIGGERS[database.kind])
    load(config := configure(study, database, post_processing_sql_file="post.sql"))
    assert "refilled" not in said(load(config))


def test_post_sql_that_needs_new_tables_cannot_go_with_a_view(study, postgres, configure):
    load(config := configure(study, postgres, post_processing_sql="CREATE INDEX i ON main (age)"))
    postgres.execute("CREATE VIEW mine AS SELECT name FROM main")
    error = refused(config)
    assert "view 'mine'" in error
    assert "sql_is_repeatable" in error


def test_grants_are_carried_over_exactly(study, postgres, configure, role):
    load(config := configure(study, postgres, label_views=1))
    postgres.execute(
        f"GRANT SELECT ON main_label_view TO {role}",
        f"GRANT SELECT (age) ON main TO {role}",
        f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {role}",
    )
    assert "refilled" not in said(load(config))

    may = f"""SELECT has_table_privilege('{role}', 'main_label_view', 'SELECT'),
                     has_column_privilege('{role}', 'main', 'age', 'SELECT'),
                     has_column_privilege('{role}', 'main', 'name', 'SELECT')"""
    assert postgres.rows(may) == [(True, True, False)]


def test_a_row_policy_stays(study, postgres, configure, role):
    load(config := configure(study, postgres))
    postgres.execute(
        f"GRANT SELECT ON main TO {role}",
        "ALTER TABLE main ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY young ON main USING (age < 3)",
    )
    study.save("4", {"age": "1"})
    load(config)
    with postgres.engine.connect() as connection:
        connection.exec_driver_sql(f"SET ROLE {role}")
        seen = connection.exec_driver_sql("SELECT record_id FROM main").scalars()
        assert sorted(seen) == ["1", "2", "4"]


def test_a_table_that_left_the_rules_stays(study, database, configure):
    load(config := configure(study, database))
    study.delete_field("weight")
    study.repeating_forms = ()
    for record in study.records.values():
        record.rows = {place: row for place, row in record.rows.items() if not place.instance}

    assert "refilled" not in said(load(config))
    assert len(database.table("visit")) == 8


def test_redcap_etls_own_tables_are_taken_over(study, database, configure):
    database.execute(
        "CREATE TABLE main (main_id INT PRIMARY KEY, arm INT)",
        "CREATE TABLE visit (visit_id INT, main_id INT,"
        " FOREIGN KEY (main_id) REFERENCES main (main_id))",
        "CREATE VIEW main_label_view AS SELECT * FROM main",
        "INSERT INTO main VALUES (99, 1)",
    )
    assert "refilled" not in said(load(configure(study, database)))
    assert [row["main_id"] for row in database.table("main")] == [1, 2, 3, 4]
    assert database.views() == []
