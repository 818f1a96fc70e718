"""The DAGs that configs become, parsed in this interpreter."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest

from airflow_redcap_etl.catalog.formats import FORMATS
from tests.airflow_side.harness import ROOT
from tests.airflow_side.toy import TOY, Toy

STEPS = ("start start", "load a.load start", "sql x.y.sql a.load", "finish finish x.y.sql")


@pytest.fixture
def load(tmp_path):
    """Writes toy configs and their settings, and gives the DAGs by id."""

    def load(*names, settings="", steps=STEPS, **arguments):
        from airflow_redcap_etl import load_dags

        for name in names:
            Toy(tmp_path / "configs" / f"{name}.toy").write(*steps)
        (tmp_path / "configs" / "redcap-etl.yaml").write_text(settings)
        namespace = {"__file__": str(tmp_path / "dags" / "etl.py")}
        (tmp_path / "dags").mkdir(exist_ok=True)
        load_dags("../configs", namespace, **arguments)
        return {dag.dag_id: dag for name, dag in namespace.items() if name != "__file__"}

    FORMATS.append(TOY)
    yield load
    FORMATS.remove(TOY)


def test_steps_become_tasks_in_nested_groups(load):
    dag = load("studies/visits")["studies.visits"]

    assert {task.task_id: task.upstream_task_ids for task in dag.tasks} == {
        "start": set(),
        "a.load": {"start"},
        "x.y.sql": {"a.load"},
        "finish": {"start", "a.load", "x.y.sql"},
    }
    assert set(dag.task_group_dict) == {"a", "x", "x.y"}
    assert [task.task_id for task in dag.tasks if task.is_teardown] == ["finish"]
    assert list(dag.params) == ["full", "from", "to", "records"]


def test_a_second_step_with_batches_lists_them_while_the_first_works(load):
    steps = ("start start", "load a.load start", "load b.load a.load", "finish finish b.load")
    dag = load("study", steps=steps)["study"]

    assert dag.get_task("b.load_plan").upstream_task_ids == {"start"}
    assert dag.get_task("b.load").upstream_task_ids == {"start", "a.load", "b.load_plan"}


def test_step_ids_that_airflow_would_refuse_are_respelled(load):
    dag = load("study", steps=["start start", "plain R&D/Zoë.sql"])["study"]

    assert dag.task_ids == ["start", "R_D_Zoë.sql"]


def test_settings_reach_the_dag_and_win_over_default_args(load):
    settings = """defaults: {schedule: "@daily", timezone: Asia/Tokyo, start_date: 2026-01-01,
        tags: [nightly], owner: registry, pool: redcap, queue: etl, retries: 4, timeout: 2h}"""
    default_args = {"owner": "other", "retries": 9, "priority_weight": 7}
    dag = load("study", settings=settings, default_args=default_args)["study"]

    assert (dag.timetable.expression, dag.timetable.timezone) == ("0 0 * * *", "Asia/Tokyo")
    assert dag.start_date == datetime(2025, 12, 31, 15, tzinfo=UTC)
    assert dag.tags == {"toy", "nightly"}
    assert {
        (task.owner, task.pool, task.queue, task.execution_timeout, task.priority_weight)
        for task in dag.tasks
    } == {("registry", "redcap", "etl", timedelta(hours=2), 7)}
    assert [task.retries for task in dag.tasks] == [4, 4, 0, 4]


@pytest.mark.parametrize(
    ("given", "default_args", "retries"),
    [("", None, 2), ("", {"retries": 9}, 9), ("retries: 2", {"retries": 9}, 2)],
)
def test_default_args_win_only_over_our_defaults(load, given, default_args, retries):
    dag = load("study", settings=f"defaults: {{{given}}}", default_args=default_args)["study"]

    assert [task.retries for task in dag.tasks] == [retries, retries, 0, retries]


def test_a_task_builds_only_its_own_dag(load, monkeypatch):
    monkeypatch.setenv("_AIRFLOW_PARSING_CONTEXT_DAG_ID", "two")

    assert list(load("one", "two")) == ["two"]


def test_a_dag_that_airflow_refuses_counts_as_a_broken_config(load):
    dags = load("good", "bad", settings=f"processes: {{bad.toy: {{tags: [{'x' * 101}]}}}}")

    good, stand_in = dags.values()
    assert good.dag_id == "good"
    assert stand_in.dag_display_name == "Broken config: ../configs/bad.toy"
    assert "bad.toy: Airflow cannot make a DAG of it: tag cannot be longer" in stand_in.doc_md


def test_the_shipped_dag_files_report_a_broken_config_beside_a_good_one(tmp_path):
    from airflow.dag_processing.dagbag import DagBag

    shutil.copytree(ROOT / "dags", tmp_path / "dags")
    (tmp_path / "configs").mkdir()
    task = "redcap_api_url = airflow://redcap\ntransform_rules_source = 3\n"
    (tmp_path / "configs" / "good.ini").write_text(task + "db_connection = SQLite:good.db\n")
    (tmp_path / "configs" / "bad.ini").write_text(task + "db_connection = Oracle:bad\n")

    bag = DagBag(tmp_path / "dags")

    assert [name for name in bag.dags if not name.startswith("broken_config.bad")] == ["good"]
    [(file, error)] = bag.import_errors.items()
    assert file.endswith("etl_errors.py")
    assert "bad.ini:3: db_connection" in error
