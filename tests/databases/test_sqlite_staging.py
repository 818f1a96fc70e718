"""A table is the same whether it was renamed or copied into place."""

import polars as pl
import pytest

from airflow_redcap_etl.databases.schema import Field, TableName, TableSchema, standard_type
from airflow_redcap_etl.databases.staging import Layout, open_staging


@pytest.mark.parametrize(("rows", "is_renamed"), [(3, False), (3000, True)])
def test_a_small_table_is_copied_and_a_large_one_renamed(sqlite, adapter, rows, is_renamed):
    fields = (Field("id", standard_type("key", 9)), Field("n", standard_type("int")))
    table = TableSchema(TableName("people"), fields, ("id",))
    frame = pl.DataFrame({"id": [f"p{n:04}" for n in range(rows)], "n": range(rows)})
    db, layout = adapter(url=sqlite.url), Layout((table,), primary_keys=True, natural_keys=True)
    staging, page = open_staging(db, "owner", 1, "", layout), "SELECT rootpage FROM sqlite_master"
    with db.transaction() as connection:
        staging.create(connection)
        staging.write(connection, [(table, frame)], "all")
        staged_page = db.execute(connection, page).scalar()
        staging.switch(connection, (), ())

    assert (sqlite.rows(page)[0] == (staged_page,)) == is_renamed
    assert sqlite.tables() == ["people"]
    assert sqlite.rows("SELECT * FROM people") == frame.rows()
    assert sqlite.rows("SELECT name FROM pragma_table_info('people') WHERE pk") == [("id",)]
