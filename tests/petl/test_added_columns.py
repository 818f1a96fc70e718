"""A schema file defines its whole table, so the log names what else goes with the old one."""

from tests.petl.trees import import_job
from tests.support.loads import load, said


def test_what_the_schema_file_lacks_is_named(tree, database):
    tree.connect(source=database, target=database)
    table = "create table people (id int primary key, age int); create index by_age on people (age)"
    tree.sql(query="select 1, 2", table=table)
    load(job := tree.job(import_job()))
    assert "old table" not in said(load(job))

    database.execute("ALTER TABLE people ADD note INT", "CREATE INDEX mine ON people (id, age)")
    gone = "column 'note' on 'people', index 'mine' on 'people'."
    assert f"went with the old table: {gone}" in said(load(job))
