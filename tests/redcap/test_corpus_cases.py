"""REDCap-ETL's own test configurations give the tables that it gives, key for key."""

import csv
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import pytest

from airflow_redcap_etl import cli
from tests.support.configs import write_task
from tests.support.loads import load
from tests.support.standin import standin
from tests.support.sweeps import ALL_DATABASES

# In repeating-events-extended, REDCap-ETL leaves out the columns that tell instances apart.
# pure/test_corpus.py compares the rest of these two tables.
DIFFERENCES = [
    "weight_2_suffixes: columns missing [], unexpected ['redcap_repeat_instance']",
    "weight_all_suffixes: columns missing [], unexpected"
    " ['redcap_repeat_instrument', 'redcap_repeat_instance']",
]


@pytest.mark.every_database
def test_the_original_tools_cases(shared, database, monkeypatch, capsys):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # that folder is not ours
    monkeypatch.syspath_prepend(shared / "tools")
    import run_redcap_cases

    def in_this_interpreter(command, config, url, timeout):
        with redirect_stdout(StringIO()) as output, redirect_stderr(output):
            return cli.main([command, str(config)]), output.getvalue()

    cases = sorted(path.parent.name for path in shared.glob("corpus/redcap-etl/cases/*/case.json"))
    cases.remove("multiple-choice")
    if not ALL_DATABASES:  # each database takes a third
        cases = cases[["sqlite", "postgresql", "mysql"].index(database.kind) :: 3]
    destination = "sqlite" if database.kind == "sqlite" else database.url
    options = ["--any-error", "--command", "run", "--destination", destination]
    monkeypatch.setattr(sys, "argv", ["run_redcap_cases", *options, *cases])
    monkeypatch.setattr(run_redcap_cases, "execute", in_this_interpreter)
    run_redcap_cases.main()
    report = capsys.readouterr().out
    failed = cases.count("repeating-events-extended")
    summary = f"\n{len(cases) - failed} passed, {failed} failed\n"
    assert report.endswith(summary), report
    differences = [line.strip() for line in report.splitlines() if line[:1] == " "]
    assert differences == DIFFERENCES * failed


def test_codes_that_only_begin_like_integers_stay_text(shared, database, tmp_path):
    """In the case multiple-choice, REDCap-ETL stores the codes 0-1 and 1.2 as 0 and 1."""
    corpus = shared / "corpus" / "redcap-etl"
    with (corpus / "cases/multiple-choice/expected/demographics.csv").open(newline="") as file:
        original = list(csv.DictReader(file))
    xml = corpus / "projects" / "MultipleChoice.REDCap.xml"
    with standin(shared / "tools", f"--xml=study={xml}") as study:
        load(write_task(tmp_path / "study.ini", study, database, label_views=True))

    right_code = {"0": "0-1", "1": "1.2"}
    assert [
        {name: str(value) for name, value in row.items()} for row in database.table("demographics")
    ] == [row | {"sex": right_code[row["sex"]]} for row in original]
    labels = [row["sex"] for row in database.table("demographics_label_view")]
    assert labels == [row["sex_label"] for row in original]
    assert set(labels) == {"Female", "Male"}
