"""The help and the status read as whole sentences."""

import pytest

from airflow_redcap_etl import run
from airflow_redcap_etl.cli import main
from tests.support.configs import write_task
from tests.support.loads import clinic


@pytest.mark.parametrize("group", [[], ["state"]])
def test_the_list_of_commands_cuts_no_description_short(group, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main([*group, "--help"]) == 0
    lines = capsys.readouterr().out.partition("Commands:\n")[2].splitlines()
    assert lines
    assert [line for line in lines if line.endswith("...")] == []


def test_status_says_why_a_run_that_succeeded_was_of_its_kind(redcap, sqlite, tmp_path, capsys):
    config = write_task(tmp_path / "study.ini", redcap.serve(clinic()), sqlite)
    for expected in (
        "The last run was a full load, because no earlier load is on record.\n",
        "The last run was an incremental load: changes since 2",
    ):
        assert run(config, settings={"incremental": True}).succeeded
        assert main(["status", str(config)]) == 0
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "setting", "place"),
    [
        ("heart", "retries=0", "redcap-etl.yaml:5: "),
        ("heart", "post_sql=SELEC 1", "error: --set post_sql:1: "),
        ("heart", "filter=[nothing] = 1", "--set:1: filter: "),
        ("a.ini", "overrides.post_processing_sql=\nSELEC 1", " overrides.post_processing_sql:"),
    ],
)
def test_a_mistake_is_placed_where_it_was_written(
    name, setting, place, redcap, sqlite, tmp_path, monkeypatch, capsys
):
    config = write_task(tmp_path / "a.ini", project := redcap.serve(clinic()), sqlite)
    entry = f"{{redcap: '{project.url}', token_env: TOKEN, to: 'sqlite:///data'}}"
    sql = "defaults:\n  post_sql: |\n    SELECT 1;\n    SELEC 2;\n"
    config.with_name("redcap-etl.yaml").write_text(f"projects: {{heart: {entry}}}\n{sql}")
    monkeypatch.setenv("TOKEN", project.token)
    assert main(["run", str(tmp_path / name), "--set", setting]) == 2
    assert place in capsys.readouterr().err
