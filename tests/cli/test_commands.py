import json
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import airflow_redcap_etl
from airflow_redcap_etl.catalog import formats
from airflow_redcap_etl.cli import main
from airflow_redcap_etl.core.errors import EtlError, Problem
from airflow_redcap_etl.core.format import Format
from airflow_redcap_etl.core.run import Message, RunOptions
from airflow_redcap_etl.core.settings import Settings
from airflow_redcap_etl.core.status import RejectCount, RunRecord, Status
from tests.cli.toy import Do, Each, Finish, Toy, raising, toy
from tests.support.command import redcap_etl

NOON = datetime(2026, 1, 31, 12, tzinfo=UTC)


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Makes NAME.toy, in the working directory, compile to these steps and methods."""
    monkeypatch.chdir(tmp_path)
    processes = {}

    def define(*steps, name="a", **methods):
        (tmp_path / f"{name}.toy").touch()
        processes[name] = toy(*steps, kind=type("Custom", (Toy,), methods))

    def compile(path, id, settings):
        return replace(processes[path.stem], id=id, path=path, settings=settings)

    toys = Format(
        name="toy",
        files="a .toy file",
        settings=Settings,
        recognises=lambda path: path.suffix == ".toy",
        compile=compile,
    )
    monkeypatch.setattr(formats, "FORMATS", [toys, *formats.FORMATS])
    return define


@pytest.fixture
def command(capsys):
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_run_prints_plain_lines_and_a_table(define, command):
    long = "[bold]word[/] " * 30

    def talk(run):
        run.log(Message(long, task="visits"))
        run.log(Message("hidden", quiet=True))
        run.log(Message("hidden", "debug"))
        run.log(Message("Odd\x1b[2J.", "warning"))

    define(Do(id="a", action=talk), Finish(id="z", action=lambda run: {"rows": {"[red]t": 1234}}))
    status, out, err = command("run -c a.toy")
    assert (status, err) == (0, "Warning: Odd?[2J.\n")
    assert out.splitlines()[0] == f"[visits] {long}"
    assert out.splitlines()[-1].split() == ["[red]t", "1,234"]
    assert "hidden" not in out


def test_flags_reach_the_steps(define, command):
    define(step := Do(id="a"))
    times = "--from 2026-01-31T06:00 --to 2026-01-31T13:00Z --set timezone=America/Chicago"
    assert command(f"run a.toy {times} --records 1,02 --records 1 --only a --dry-run")[0] == 0
    assert command("run a.toy --full --allow-shrink --accept-schema-change")[0] == 0
    assert [run.options for run in step.runs] == [
        RunOptions(
            start=NOON, end=NOON.replace(hour=13), records=("1", "02"), only=("a",), dry_run=True
        ),
        RunOptions(full=True, allow_shrink=True, accept_schema_change=True),
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("nonsense", "No such command"),
        ("run", "Name one config"),
        ("run a.toy --nope", "No such option"),
        ("run a.toy --set retries", "KEY=VALUE"),
        ("run a.toy --from yesterday", "not a date"),
        ("run a.toy --from 2026-02-01 --to 2026-01-01", "earlier than"),
        ("run a.toy --full --records 1", "cannot be combined"),
        ("run a.toy --records=", "names no record"),
        ("run a.toy --adopt", "--adopt does not apply to toy"),
        ("state set a.toy 2999-01-01", "future"),
        ("rules a.toy -t a,b", "letters, digits"),
    ],
)
def test_wrong_usage_exits_1_and_runs_nothing(define, command, line, said):
    define(step := Do(id="a"))
    status, _, err = command(line)
    assert (status, step.runs) == (1, [])
    assert said in err


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run gone.ini", "does not exist"),
        ("run a.toy --set retrys=1", "Did you mean 'retries'?"),
        ("verify a.toy", "does not apply"),
        ("rules a.toy", "does not apply"),
    ],
)
def test_a_failure_exits_2_with_one_line(define, command, line, said):
    define()
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert said in err


def test_a_quiet_configs_failure_still_reaches_stderr_once(define, command):
    def action(run):
        run.log(Message("No rights.", "error", quiet=True))
        raise EtlError("No rights.")

    define(Do(id="a", action=action))
    assert command("run a.toy") == (2, "", "No rights.\n")


@pytest.mark.parametrize("name", ["run", "verify"])
def test_an_unforeseen_error_shows_frames_but_not_its_text(define, command, name):
    action = raising(KeyError("a patient"))
    define(Do(id="a", action=action), verify=lambda self, run: action(run))
    status, out, err = command(f"{name} a.toy")
    assert status == 2
    assert err.startswith("Unexpected KeyError.")
    assert "in action" in err
    assert "a patient" not in out + err


def test_check_reports_on_every_config(define, command, tmp_path):
    define(check_files=lambda self: [Problem("Odd rule.", is_warning=True)])
    define(name="b", check_services=lambda self, run: raising(EtlError("No route."))(run))
    assert command("check . --offline")[:2] == (
        0,
        "warning: Odd rule.\nok: a\nok: b\n0 errors, 1 warning.\n",
    )
    (tmp_path / "c.ini").write_text(
        "db_connection = SQLite:a\npre_processing_sql = x\nbatch_size = 0"
    )
    status, out, _ = command("check .")
    assert status == 2
    assert "c.ini:3: batch_size" in out
    assert out.endswith("b.toy: No route.\n2 errors, 1 warning.\n")


def test_checking_a_folder_without_configs_fails(define, command):
    assert command("check .")[0] == 2


def test_plan(define, command):
    define(Do(id="start"), Each(id="visits.load", planned_by="start", after=("start",)))
    assert json.loads(command("plan a.toy --json")[1]) == {
        "id": "a",
        "format": "toy",
        "steps": [
            {"id": "start", "kind": "do", "after": []},
            {"id": "visits.load", "kind": "do", "after": ["start"]},
        ],
    }
    tree = ["a (toy)", "├── start", "└── visits", "    └── load[batch]  after start"]
    assert command("plan a.toy")[1].splitlines() == tree


def test_rules_prints_nothing_else(define, command):
    def generate_rules(self, run, **autogen):
        run.log(Message("Found 3 fields."))
        return json.dumps(autogen)

    define(generate_rules=generate_rules)
    assert json.loads(command("rules -c -n -t base a.toy")[1]) == {
        "include_complete_fields": True,
        "remove_notes_fields": True,
        "non_repeating_fields_table": "base",
    }


def test_status_survives_an_unreachable_destination(define, command):
    record = RunRecord(
        run_id="r",
        trigger="command",
        outcome="failed",
        started_at=NOON,
        new_cutoff=NOON,
        version="1",
        error="No rights.",
    )
    rejects = [RejectCount("visit", "weight", "not a number", 2)]
    stored = Status(
        destination="db", cutoff=NOON, rows={"visit": 7}, rejects=rejects, runs=[record]
    )
    define(status=lambda self, run: raising(EtlError("No route."))(run))
    define(name="b", status=lambda self, run: [stored])
    status, out, err = command("status .")
    assert (status, err) == (2, "a: No route.\n")
    assert [line.split()[0] for line in out.splitlines()] == ["a", "b"]
    assert "7 rows, 2 rejects" in out
    out = command("status b --set timezone=Asia/Tokyo")[1]
    for text in ("Cutoff: 2026-01-31 21:00:00+09:00", "failed", "No rights.", "not a number"):
        assert text in out
    first, second = json.loads(command("status . --json")[1])
    assert (first["error"], second["destinations"][0]["rows"]) == ("No route.", {"visit": 7})


def test_state(define, command):
    cutoffs = []
    define(
        set_cutoff=lambda self, run, cutoff: cutoffs.append(cutoff),
        reset_state=lambda self, run: cutoffs.append(None),
        status=lambda self, run: [Status(destination="db", cutoff=cutoffs[-1])],
    )
    command("state set a.toy 2026-01-31T21:00 --set timezone=Asia/Tokyo")
    assert "Cutoff: 2026-01-31 12:00:00+00:00" in command("state show a.toy")[1]
    command("state reset a.toy")
    assert "Cutoff: none" in command("state show a.toy")[1]


def test_verify_fails_on_differences(define, command):
    define(verify=lambda self, run: ["visit: 1 row is missing."])
    define(name="b", verify=lambda self, run: [])
    assert command("verify a.toy")[:2] == (2, "visit: 1 row is missing.\n")
    assert command("verify b.toy")[0] == 0


def test_as_a_library(define):
    define(step := Do(id="a", action=lambda run: run.log(Message("Hello."))))
    heard = []
    result = airflow_redcap_etl.run("a.toy", on_log=heard.append, start=NOON, records=[101])
    assert result.succeeded
    assert [message.text for message in heard] == ["Hello."]
    assert result.messages == heard
    assert (step.runs[0].options.start, step.runs[0].options.records) == (NOON, ("101",))


@pytest.mark.parametrize(
    ("name", "unwanted"),
    [
        ("run", {"airflow", "pydantic"}),
        ("plan", {"airflow", "polars", "sqlalchemy", "httpx", "sqlglot"}),
    ],
)
def test_commands_import_no_more_than_they_need(tmp_path, name, unwanted):
    config = tmp_path / "a.ini"
    config.write_text("db_connection = SQLite:a.db\npost_processing_sql = 'CREATE TABLE t (a INT)'")
    line = [sys.executable, "-X", "importtime", "-m", "airflow_redcap_etl", name, config]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & unwanted


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
def test_the_output_is_utf_8_in_every_locale(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("PYTHONIOENCODING", encoding)
    config = tmp_path / "é研究.ini"
    config.write_text("db_connection = SQLite:a.db\npost_processing_sql = 'CREATE TABLE t (a INT)'")
    assert "é研究" in redcap_etl("plan", config, encoding="utf-8")
