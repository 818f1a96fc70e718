"""Runs that overlap, processes that share a database, and readers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_redcap_etl import run
from airflow_redcap_etl.formats.redcap.load.prefetch import Prefetcher
from tests.support.loads import clinic, load, names, refused, said, staging_tables
from tests.support.redcap import Reply


@pytest.fixture(autouse=True)
def quick_polling(monkeypatch):
    monkeypatch.setattr("airflow_redcap_etl.core.execution.POLL_SECONDS", 0.1)


class Pause:
    """Holds the first export of record 4, which is in mid-batch."""

    def __init__(self):
        self.reached, self.resume = threading.Event(), threading.Event()

    def __call__(self, request):
        if "4" in request.array("records") and not self.reached.is_set():
            self.reached.set()
            self.resume.wait(30)


@pytest.fixture
def pause(redcap, monkeypatch):
    """Without prefetching, as that would ask for the record during an earlier step."""
    monkeypatch.setattr(Prefetcher, "starter", lambda *arguments: lambda: None)
    redcap.hook = Pause()
    return redcap.hook


def outcomes(database):
    return [row[0] for row in database.rows("SELECT outcome FROM _etl_runs ORDER BY run_number")]


def test_a_second_run_waits_its_turn(pause, study, database, configure):
    config, waiting = configure(study, database), threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(load, config)
        assert pause.reached.wait(30)
        second = pool.submit(load, config, on_log=lambda m: "Waiting" in m.text and waiting.set())
        assert waiting.wait(30)
        pause.resume.set()
        first.result(), second.result()
    assert outcomes(database) == ["success", "success"]


def test_a_run_that_was_overtaken_can_commit_nothing(pause, study, database, configure):
    config = configure(study, database)
    with ThreadPoolExecutor() as pool:
        stalled = pool.submit(run, config)
        assert pause.reached.wait(30)
        database.execute("UPDATE _etl_leases SET expires = 0")
        study.save("1", {"name": "later"})
        load(config)
        study.save("1", {"name": "never"})
        pause.resume.set()
        assert "superseded" in stalled.result().error
    assert names(database)["1"] == "later"
    assert outcomes(database) == ["superseded", "success"]
    assert staging_tables(database) == []


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_frozen_runs_open_transaction_does_not_block_the_next(
    redcap, study, new_database, configure, kind
):
    config = configure(study, database := new_database(kind))
    redcap.fail(Reply(b"", status=400), when=lambda request: "4" in request.array("records"))
    refused(config)
    with database.engine.connect() as frozen:
        frozen.exec_driver_sql("BEGIN")
        frozen.exec_driver_sql(f"DELETE FROM {staging_tables(database)[0]}")
        load(config)
    assert len(names(database)) == 4
    load(config)
    assert staging_tables(database) == []


def test_ten_backfills_at_once_each_get_their_turn(redcap, database, configure):
    study = redcap.serve(clinic(10))
    load(config := configure(study, database))
    for day in range(1, 11):
        study.save(str(day), {"name": f"day {day}"}, at=f"2024-03-{day:02} 12:00")
    with ThreadPoolExecutor(10) as pool:
        days = [(f"2024-03-{day:02}", f"2024-03-{day + 1:02}") for day in range(1, 11)]
        list(pool.map(lambda span: load(config, start=span[0], end=span[1]), days))

    assert names(database) == {str(day): f"day {day}" for day in range(1, 11)}
    assert len(database.table("visit")) == 20


def test_a_resumed_run_fetches_only_what_is_missing(redcap, study, database, configure):
    config = configure(study, database, batch_size=1, settings={"pages_per_batch": 1})
    redcap.fail(Reply(b"", status=400), when=lambda request: request.array("records") == ["3"])
    refused(config)
    assert "main" not in database.tables()
    redcap.reset_counters()

    load(config, resume=True)
    assert [request.array("records") for request in redcap.requests] == [["3"], ["4"]]
    assert [row["visit_id"] for row in database.table("visit")] == list(range(1, 9))
    assert outcomes(database) == ["success"]
    assert staging_tables(database) == []


def test_two_processes_share_a_database_and_its_system_tables(redcap, database, configure):
    configs = [
        configure(
            redcap.serve(clinic(project_id=n)),
            database,
            name=name,
            table_prefix=f"{name}_",
            create_lookup_table=1,
        )
        for n, name in enumerate("ab", 1)
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(load, configs))
    metadata = database.rows("SELECT * FROM redcap_metadata")
    load(configs[0])

    assert sorted(database.rows("SELECT project_id FROM redcap_project_info")) == [(1,), (2,)]
    assert sorted(database.rows("SELECT * FROM redcap_metadata")) == sorted(metadata)
    assert {row[1] for row in metadata} == {"a_main", "a_visit", "b_main", "b_visit"}
    assert (
        sorted(database.rows("SELECT table_name FROM etl_lookup"))
        == [("a_main",)] * 2 + [("b_main",)] * 2
    )


def test_another_processs_tables_need_adopting(study, database, configure):
    first, second = (configure(study, database, name=name) for name in ("first", "second"))
    load(first)
    assert "loaded by the process 'first'" in refused(second)

    load(second, adopt=True)
    assert "loaded by the process 'second'" in refused(first)
    assert len(database.table("redcap_project_info")) == 1


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_publishing_waits_for_a_reader_without_hurting_it(study, new_database, configure, kind):
    database, waiting = new_database(kind), threading.Event()
    load(config := configure(study, database))
    study.save("1", {"name": "new"})
    with ThreadPoolExecutor() as pool, database.engine.connect() as reader:
        reader.exec_driver_sql("BEGIN")
        reader.exec_driver_sql("SELECT * FROM visit").all()
        loading = pool.submit(load, config, on_log=lambda m: "readers" in m.text and waiting.set())
        assert waiting.wait(60)
        assert reader.exec_driver_sql("SELECT MIN(name) FROM main").scalar() == "n1"
        reader.exec_driver_sql("COMMIT")
        assert "Processing complete." in said(loading.result())
    assert names(database)["1"] == "new"


def test_a_load_spares_namesakes_further_along_the_search_path(study, postgres, configure):
    postgres.execute(
        "CREATE TABLE public.visit AS SELECT 1 AS own",
        "CREATE VIEW public.main_label_view AS SELECT 2 AS own",
        "CREATE SCHEMA AUTHORIZATION CURRENT_USER",  # which comes first by default
    )

    def config(url):
        settings = {"overrides": {"db_connection": url}}
        return configure(study, postgres, label_views=True, settings=settings)

    assert "is in the schema 'public'" in refused(config(postgres.url))
    assert "no option 'currentSchema'" in refused(config(f"{postgres.url}?currentSchema=a"))
    load(config(f"{postgres.url}?schema={postgres.server.user}"))
    assert postgres.rows("SELECT * FROM public.visit, public.main_label_view") == [(1, 2)]
