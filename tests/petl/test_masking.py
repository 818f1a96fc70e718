"""A secret is hidden where it was put, and nowhere that would let a reader work it out."""

import pytest

from tests.petl.trees import import_job, pipeline, sql_job
from tests.support.loads import said


@pytest.mark.parametrize("password", ["atient", "patient_summary", "a", "rows", "1"])
def test_a_short_password_leaves_no_gaps(tree, sqlite, new_database, password):
    tree.connect(source=new_database("sqlite"), target=sqlite)
    tree.properties(db={"password": password})
    tree.sql(query="select 1 as a where '${key}' > ''", table="create table t (a int)")
    tree.sql(wrong="select 1 as a from ${name}_gone where '${key}' > ''")
    parameters = {"key": "${db.password}", "name": "patient_summary"}
    job = pipeline(import_job(table="${name}"), sql_job("wrong"), parameters=parameters)
    text = said(tree.attempt(job)) + said(tree.run(job, dry_run=True))
    assert "Loaded 1 row into patient_summary." in text
    assert "no such table: patient_summary_gone" in text
    assert "select 1 as a from patient_summary_gone" in text
    assert "***" not in text


@pytest.mark.parametrize(
    ("value", "sql", "shown"),
    [
        ("${db.password}", "select ${key}", 'column "***" does not exist'),
        ("${db.password}", "select user_${key}", 'column "***" does not exist'),
        ("${db.login}", "select ${key}", 'column "***" does not exist'),
        ("${db.password}", "select ${key}(1)", "a.sql:1: The job failed. The cause is left out"),
    ],
)
def test_a_short_password_stays_secret(tree, postgres, value, sql, shown):
    tree.connect(target=postgres)
    tree.properties(db={"password": "Zq", "login": "u_${db.password}"})
    tree.sql(a=sql)
    job = sql_job("a", parameters={"key": value})
    text = said(tree.attempt(job)) + said(tree.run(job, dry_run=True))
    assert shown in text
    assert "zq" not in text.lower()
