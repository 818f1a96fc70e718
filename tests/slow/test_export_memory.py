import pytest

from tests.exports.studies import KEY
from tests.support.command import redcap_etl
from tests.support.configs import write_task
from tests.support.memory import peak_megabytes
from tests.support.projects import field, project
from tests.support.standin import standin


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_100_000_records_stay_under_600_megabytes(
    shared, new_database, tmp_path, monkeypatch, kind
):
    monkeypatch.setenv("REDCAP_ETL_KEY", KEY)
    database = new_database(kind)
    with standin(shared / "tools", "--synthetic=study=longitudinal:10000") as study:
        redcap_etl("run", config := write_task(tmp_path / "study.ini", study, database))
    for (table,) in database.rows("SELECT table_name FROM _etl_tables"):  # ten copies of each row
        key, *others = (f'"{name}"' for name in database.columns(table))
        copies = " UNION ".join(f"SELECT {number} AS copy" for number in range(1, 10))
        others = ["record_id || '-' || copy" if name == '"record_id"' else name for name in others]
        values = ", ".join([f"{key} + copy * 10000000", *others])
        database.execute(f'INSERT INTO "{table}" SELECT {values} FROM "{table}", ({copies}) copies')

    for options in (["parquet"], ["duckdb"], ["parquet", "--deidentify"]):
        peak = peak_megabytes(
            "export", config, "--to", tmp_path / "".join(options), "--format", *options
        )
        print(f"{' '.join(options)}: {peak:.0f} MB")
        assert peak < 600


def test_a_table_of_1900_labelled_columns_stays_under_600_megabytes(redcap, sqlite, tmp_path):
    fields = [field(f"q{n}", validation="integer", label=f"Question {n}") for n in range(1900)]
    study = redcap.serve(project(*fields, records=[{"record_id": "1", "q0": 1}]))
    redcap_etl("run", config := write_task(tmp_path / "study.ini", study, sqlite))
    assert len(sqlite.columns("main")) > 1900
    peak = peak_megabytes("export", config, "--to", tmp_path / "study.duckdb")
    print(f"1900 columns: {peak:.0f} MB")
    assert peak < 600
