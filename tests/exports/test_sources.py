"""Exports read every kind of destination and process, and always one load's tables."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest
import yaml

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.cli.common import inquiry
from airflow_redcap_etl.core.background import in_background
from airflow_redcap_etl.core.errors import BusyError, EtlError
from tests.exports.readers import FORMATS, comparable, read_export
from tests.exports.studies import EVERY_FIELD, command, heart, loaded
from tests.redcap.test_corpus_projects import PROJECT_FILES, RECORDED_REPLIES, read_csv, rebuilt
from tests.support.configs import write_task
from tests.support.databases import Database
from tests.support.loads import clinic, load, refused
from tests.support.redcap import asks_for_records
from tests.support.standin import standin
from tests.support.sweeps import EXHAUSTIVE, only_exhaustive


def configs(study, url, folder, monkeypatch, **entry):
    """A config of each layout. Their tables have different names."""
    monkeypatch.setenv("STUDY_TOKEN", study.token)
    entry |= {"redcap": study.url, "token_env": "STUDY_TOKEN", "to": url, "schema": ""}
    (folder / "redcap-etl.yaml").write_text(yaml.safe_dump({"projects": {"tidy": entry}}))
    properties = EVERY_FIELD | {"db_connection": url, "table_prefix": "r_", "db_ssl": False}
    return write_task(folder / "rules.ini", study, **properties), folder / "redcap-etl.yaml#tidy"


def parquet(config, folder, *options):
    command("export", config, "--to", folder, "--format", "parquet", "--force", *options)
    return read_export(folder)


@pytest.mark.parametrize("kind", ["postgresql", "csv", *["mysql", "parquet"] * EXHAUSTIVE])
def test_every_destination_gives_the_same_export(
    layouts, redcap, new_database, tmp_path, monkeypatch, kind
):
    url = new_database(kind).url if kind.endswith("sql") else f"{kind}:///{tmp_path}/tables"
    if kind == "postgresql":
        monkeypatch.setenv("PGTZ", "Asia/Kolkata")
    both = configs(redcap.serve(heart()), url, tmp_path, monkeypatch, csv_exact=True)
    for config, usual in zip(both, layouts.values(), strict=True):
        load(config, settings={"csv_exact": True})
        for options in ((), ("--deidentify",)):
            expected = parquet(usual.config, tmp_path / "expected", *options)
            for name, rows in parquet(config, tmp_path / "found", *options).items():
                wanted = expected[name.removeprefix("r_")]
                wanted = [{k: v for k, v in row.items() if k != "added"} for row in wanted]
                found = [{k.removeprefix("r_"): v for k, v in row.items()} for row in rows]
                assert sorted(map(repr, found)) == sorted(map(repr, wanted)), name


def weights(dataset):
    return {w for frame in dataset.tables[1].read(["weight"]) for w in frame["weight"]}


@pytest.mark.parametrize("kind", ["postgresql", "mysql", "csv"])
def test_a_load_meanwhile_does_not_show(redcap, new_database, tmp_path, kind):
    url = new_database(kind).db_connection if kind != "csv" else f"csv:///{tmp_path}/tables"
    study, settings = redcap.serve(clinic()), {"incremental": True, "redcap_timezone": "UTC"}
    config = write_task(tmp_path / "a.ini", study, db_connection=url, settings=settings)
    first, process = load(config), load_process(config)
    study.save("1", {"weight": "99"}, instance=1)

    with inquiry() as run, process.dataset(run) as dataset:
        in_background(load, config).result(timeout=120)
        assert (weights(dataset), dataset.load.run_id) == ({61, 62}, first.run_id)
    with inquiry() as run, process.dataset(run) as dataset:
        assert weights(dataset) == {61, 62, 99}


def test_a_run_under_way_is_waited_for_and_one_half_done_is_refused(redcap, sqlite, tmp_path):
    script = "UPDATE main SET name = NULL; DELETE FROM missing"
    config = write_task(
        tmp_path / "a.ini", redcap.serve(clinic()), sqlite, post_processing_sql=script
    )
    process, errors = load_process(config), []

    def try_to_open(request):
        if asks_for_records(request):
            with inquiry() as run, pytest.raises(BusyError) as busy, process.dataset(run):
                pass
            errors.append(str(busy.value))

    redcap.hook = try_to_open
    refused(config)

    assert set(errors) == {"A run of 'a' is under way."}
    with inquiry() as run, pytest.raises(EtlError, match="did not finish"), process.dataset(run):
        pass


def test_columns_that_sql_added_get_a_type_that_holds_their_values(redcap, database, tmp_path):
    added = {
        "price": ("DECIMAL(6, 2)", "1.5", Decimal("1.50")),
        "day": ("DATE", "'2020-02-29'", date(2020, 2, 29)),
    } | {
        "sqlite": {
            "n": ("", "2", 2),
            "mixed": ("", "record_id", "1"),
            "odd": ("DATE", "'?'", "?"),
            "short": ("DATE", "'02-01-20'", "02-01-20"),
            "whole": ("INT", "3", 3),
            "unknown": ("INT", "'n/a'", "n/a"),
            "flag": ("BOOLEAN", "2", "2"),
        },
        "mysql": {
            "n": ("BIGINT UNSIGNED", 2**64 - 1, 2**64 - 1),
            "odd": ("TIME", "'25:00'", "25:00:00"),
        },
        "postgresql": {
            "n": ("NUMERIC", "0.125", Decimal("0.125")),
            "odd": ("DATE", "'infinity'", "infinity"),
            "at": ("TIMESTAMPTZ", "'2020-01-01 05:30+05:30'", datetime(2020, 1, 1, tzinfo=UTC)),
        },
    }[database.kind]
    script = ";".join(
        f"ALTER TABLE main ADD {name} {type_}; UPDATE main SET {name} = {sql}"
        for name, (type_, sql, _) in added.items()
    )
    config = write_task(
        tmp_path / "a.ini", redcap.serve(clinic(1)), database, post_processing_sql=script
    )
    load(config)
    (row,) = parquet(config, tmp_path / "out")["main"]
    assert {name: row[name] for name in added} == {name: each[2] for name, each in added.items()}
    assert pl.read_parquet_schema(tmp_path / "out" / "main.parquet")["price"] == pl.Decimal(6, 2)


@pytest.mark.parametrize(
    ("example", "config", "home"),
    [
        ("petl", "jobs/refresh-warehouse.yml", "warehouse.db"),
        ("avni", "post-etl/reports", "study.db"),
        ("radar", "ksql", "dashboard.db"),
        ("epts", "merge_clinic.json", "central.db"),
    ],
)
def test_other_formats_tables(pytestconfig, tmp_path, example, config, home):
    folder = shutil.copytree(pytestconfig.rootpath / "configs" / example, tmp_path / example)
    for seed in folder.glob("*.seed.sql"):
        with closing(sqlite3.connect(str(seed).replace(".seed.sql", ".db"))) as connection:
            connection.executescript(seed.read_text())
    result, database = load(folder / config), Database(str(folder / home))

    tables = parquet(folder / config, tmp_path / "out")

    assert tables.keys() >= result.rows.keys()
    assert any(tables.values())
    for name, rows in tables.items():
        assert comparable(rows) == comparable(loaded(database, name))
    for option, cause in (
        ("--deidentify", "Only the tables of a REDCap"),
        ("--labels", "no labels"),
    ):
        assert cause in command(
            "export", folder / config, "--to", tmp_path / "a.xlsx", option, status=2
        )


def test_dbt_sources_have_descriptions_keys_and_freshness(rules):
    output = command("dbt-sources", rules.config, "--stale-after", "90m")
    (source,) = yaml.safe_load(output)["sources"]
    assert source["config"]["freshness"]["warn_after"] == {"count": 90, "period": "minute"}
    assert rules.database.rows(source["config"]["loaded_at_query"])[0][0]
    main, visit = ({c["name"]: c for c in table["columns"]} for table in source["tables"])
    assert main["main_id"]["data_tests"] == ["not_null", "unique"]
    assert main["age"]["description"] == "Age in {{ '{' }}{ years }}"
    link = visit["main_id"]["data_tests"][0]["relationships"]["arguments"]
    assert link == {"to": "source('heart', 'main')", "field": '"main_id"'}


@only_exhaustive
class TestCorpus:
    @pytest.fixture
    def check(self, sqlite, tmp_path, monkeypatch):
        def check(study):
            for config in configs(study, sqlite.url, tmp_path, monkeypatch):
                load(config)
                for format in FORMATS:
                    out = tmp_path / config.name[-4:] / format
                    command("export", config, "--to", out, "--format", format, "--csv-exact")
                    for name, rows in read_export(out).items():
                        assert comparable(rows) == comparable(loaded(sqlite, name)), (format, name)
                assert parquet(config, tmp_path / "shared", "--deidentify")

        return check

    @pytest.mark.parametrize("name", PROJECT_FILES)
    def test_project_files(self, shared, check, name):
        file = shared / "corpus" / "redcap-projects" / name / "project.xml"
        with standin(shared / "tools", f"--xml=study={file}") as study:
            check(study)

    @pytest.mark.parametrize("name", RECORDED_REPLIES)
    def test_recorded_replies(self, shared, redcap, check, name):
        folder = shared / "corpus" / "redcap-projects" / name
        check(redcap.serve(rebuilt(folder, read_csv(folder / "records.csv"))))

    @pytest.mark.parametrize("number", range(7))
    def test_projects_of_redcap_etl(self, shared, check, number):
        files = sorted(shared.glob("corpus/redcap-etl/projects/*.xml"))
        assert len(files) == 7
        with standin(shared / "tools", f"--xml=study={files[number]}") as study:
            check(study)
