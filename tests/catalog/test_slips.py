"""Slips in redcap-etl.yaml that would otherwise be passed over in silence."""

import pytest

from airflow_redcap_etl.catalog import discover, load_process
from airflow_redcap_etl.cli import main
from airflow_redcap_etl.core.errors import ConfigError

PROJECTS = """\
defaults: {redcap: "airflow://a", to: "sqlite:///data"}
projects:
  sleep:
  heart:
    retries: 1
"""


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ('  filter: "[age] > 50"', ":6: filter: This setting stands beside the project 'heart'"),
        ("  overrides: {autogen_remove_identifier_fields: 1}", ":6: overrides: This setting"),
        ("    collapse: true", ":6: collapse: Only PETL's jobs have groups"),
        ('processes:\n  heart: {filter: "[age] > 50"}', ":7: heart: This is a project"),
        (
            "    exports:\n      share:\n        to: a.xlsx\n        deidentify:\n# keep: a",
            ":9: exports.share.deidentify: This has no value",
        ),
    ],
)
def test_a_setting_that_would_be_passed_over_stops_only_its_project(slip, message, folder):
    root = folder(settings=PROJECTS + slip)
    with pytest.raises(ConfigError, match=message):
        load_process(root / "redcap-etl.yaml#heart")
    assert [each.id for each in discover(root).processes] == ["sleep"]


def test_a_project_may_be_named_like_a_setting_or_a_folder_of_configs(folder):
    more = "  history: {retries: 3}\n  files:\nprocesses:\n  heart: {retries: 5}"
    catalog = discover(folder("heart/a.ini", settings=PROJECTS + more))
    assert [each.id for each in catalog.processes] == [
        "sleep",
        "heart",
        "history",
        "files",
        "heart.a",
    ]


def test_after_that_names_no_process_is_warned_of(folder):
    catalog = discover(folder(settings=f"{PROJECTS}    after: slep\n  third: {{after: heart}}"))
    assert [(each.line, each.fix) for each in catalog.warnings] == [(6, "Did you mean 'sleep'?")]


def test_a_file_that_notepad_has_named_is_pointed_out(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder(files={"redcap-etl.yaml.txt": PROJECTS}))
    assert main(["run", "heart"]) == 2
    assert "ends in .yaml.txt. Name it redcap-etl.yaml." in capsys.readouterr().err


def test_a_group_to_collapse_may_be_a_default_only_beside_petl_jobs(folder):
    root = folder("a.ini", settings="defaults: {collapse: sites}")
    assert "Only PETL's jobs" in str(discover(root).broken[root / "a.ini"])
    folder(files={"application.yml": "petl: {}", "job.yml": "type: sql-execution"})
    assert [each.id for each in discover(root).processes] == ["a"]
