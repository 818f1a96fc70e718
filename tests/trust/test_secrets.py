"""No secret and no record's value is printed, logged, recorded or sent, however a run ends."""

import logging
import os
import socket

import pytest

from airflow_redcap_etl import cli, run, runner
from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.core.urls import parse_database_url, without_secrets
from airflow_redcap_etl.databases import open_database
from airflow_redcap_etl.databases.placeholders import without_texts
from tests.epts import helpers as epts
from tests.radar.studies import RESPONSES, export
from tests.support.redcap import Reply
from tests.support.sweeps import EXHAUSTIVE
from tests.trust.sites import FORMATS, MARKER, NAMES, SQL_FORMATS, add_people, logged_in, markers_in

# Each driver's messages have a test of their own, so one database shows what the formats add.
SERVERS = ["postgresql", "mysql"] if EXHAUSTIVE else ["postgresql"]
KINDS = ["sqlite", *SERVERS] if EXHAUSTIVE else ["sqlite"]
RECORDS = ("_etl_runs", "_etl_state", "etl_log", "etl_event_log", "post_etl_sync_status")


@pytest.fixture
def command(capfd, caplog, mailbox, webhook):
    """Runs the command, looks for the marker wherever people look, and gives what it printed."""
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.WARNING, "mail.log")  # the tests' own mail server
    notify = f"notify=team@example.org,{webhook.url}/{MARKER}"
    alerts = ["--set", notify, "--set", f"smtp={mailbox.url}"]

    def run_command(database, config, *options, fails=False, verb="run"):
        told = len(webhook.posts), len(mailbox.messages)
        status = cli.main([verb, str(config), *options, *(alerts if verb == "run" else ())])
        printed = "".join(capfd.readouterr())
        assert status == (cli.FAILED if fails else cli.DONE), printed
        assert "Unexpected" not in printed
        if fails and verb == "run":
            assert (len(webhook.posts), len(mailbox.messages)) == (told[0] + 1, told[1] + 1)
        places = {
            "output": printed,
            "libraries' logs": caplog.text,
            "webhook": [body for _, body in webhook.posts],
            "mail": [(m.items(), m.get_content()) for m in mailbox.messages],
            "log file": [path.read_text() for path in config.parent.glob("*.log")],
            **{name: database.table(name) for name in database.tables() if name in RECORDS},
        }
        assert {name: markers_in(text) for name, text in places.items() if markers_in(text)} == {}
        return printed

    return run_command


@pytest.mark.parametrize("format", FORMATS)
def test_a_load_and_what_is_said_of_it(site, sqlite, command, format, tmp_path, request):
    usual = os.umask(0)
    request.addfinalizer(lambda: os.umask(usual))
    config = (made := site(sqlite)).write(format)
    before = set(tmp_path.rglob("*"))
    command(sqlite, config)
    assert made.loaded(format) == list(NAMES)
    for verb in ("check", "plan", "status"):
        command(sqlite, config, verb=verb)
    written = set(tmp_path.rglob("*")) - before
    assert [path for path in written if path.stat().st_mode & 0o77 and path.is_file()] == []


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", SERVERS)
def test_a_wrong_password_and_a_server_that_is_down(site, new_database, command, kind, format):
    made = site(database := new_database(kind))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for login, words in (({}, "password"), ({"port": closed.getsockname()[1]}, "reached")):
            made.database = logged_in(database, password=MARKER, **login)
            config = made.write(format)
            assert words in command(database, config, fails=True)
            assert words in command(database, config, verb="check", fails=True)
    process = load_process(config, {"smtp": f"smtp://me:{MARKER}@localhost"})
    assert not markers_in((process, process.steps, process.settings, run(config)))


@pytest.mark.parametrize("format", SQL_FORMATS)
@pytest.mark.parametrize("kind", SERVERS)
def test_a_value_that_does_not_fit(site, new_database, command, kind, format):
    database = new_database(kind)
    rejects = format in ("redcap", "epts")
    command(database, site(database, column="INT").write(format), fails=not rejects)
    if rejects:
        assert sorted(row["value"] for row in database.table("_etl_rejects")) == list(NAMES)


@pytest.mark.parametrize("format", ["epts", "petl", "avni"])
@pytest.mark.parametrize("kind", SERVERS)
def test_a_row_that_breaks_a_constraint(site, new_database, command, kind, format):
    made = site(database := new_database(kind), column="VARCHAR(200) CHECK (name LIKE '%Ada')")
    command(database, made.write(format), fails=format != "epts")
    if format == "epts":
        assert len(database.table("_etl_rejects")) == 1


@pytest.mark.parametrize("format", SQL_FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_sql_is_shown_and_fails_without_its_values(site, new_database, command, kind, format):
    database = new_database(kind)
    sql = f"DELETE FROM person WHERE id = 1 '{MARKER}' -- as {MARKER} asked\n"
    config = site(database, sql=sql).write(format)
    database.execute(*["CREATE TABLE copy (id INT PRIMARY KEY, name TEXT)"] * (format == "epts"))
    assert "DELETE FROM person WHERE id = 1 '...'" in command(database, config, "--dry-run")
    assert "syntax" in command(database, config, fails=True)


def test_console_rows_go_to_a_file_where_steps_are_tasks(sqlite, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(runner, "Run", lambda **keys: Run(**keys | {"in_one_process": False}))
    item = epts.item("person", [{"tableName": "shown", "dstType": "console"}])
    result = run(epts.write(tmp_path, add_people(sqlite), None, item))
    assert not markers_in((capfd.readouterr(), result.messages))
    assert f"1\t{NAMES[0]}\t" in (tmp_path / "data/site/shown.tsv").read_text()


FAILING = {
    "sqlite": [
        "SELECT CAST(name || x'ff' AS TEXT) FROM person",
        "SELECT json_extract('[]', name) FROM person",
        "SELECT 'PLANTED",
    ],
    "postgresql": [
        "SELECT name::json FROM person",
        "SELECT to_date(name, 'YYYY') FROM person",
        "SELECT name::regclass FROM person",
        "SELECT 'PLANTED",
        "SELECT 1 $$PLANTED$$",
        "DO $$ BEGIN RAISE 'no %', (SELECT MIN(name) FROM person); END $$",
        "DO $$ BEGIN RAISE check_violation USING MESSAGE = (SELECT MIN(name) FROM person); END $$",
        "CREATE UNIQUE INDEX ON person (left(name, 7))",
    ],
    "mysql": [
        "CREATE TABLE t AS SELECT CAST(name AS DATE) AS day FROM person",
        "CREATE UNIQUE INDEX i ON person (name(7))",
        "CREATE USER nobody IDENTIFED BY 'PLANTED'",
        "SELEC 1 -- PLANTED",
        'SELECT 1 FROM "PLANTED"',
        "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'PLANTED'",
        "SIGNAL SQLSTATE '02000' SET MESSAGE_TEXT = 'PLANTED'",
        "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'PLANTED', MYSQL_ERRNO = 1001",
        "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'PLANTED', MYSQL_ERRNO = 30001",
    ],
}


def test_what_a_driver_says(database, tmp_path):
    db = open_database(parse_database_url(add_people(database).url, tmp_path), None)
    said = []
    for sql in FAILING[database.kind]:
        with pytest.raises(EtlError) as caught, db.script_connection() as session:  # noqa: PT012
            db.run_statement(cursor := session.connection.cursor(), sql)
            cursor.fetchall()
        said.append(str(caught.value))
    assert not markers_in(said)
    with pytest.raises(EtlError, match=r"near .FORM\b"), db.script_connection() as session:
        db.run_statement(session.connection.cursor(), "SELECT * FORM person")


@pytest.mark.parametrize(
    ("dialect", "sql", "shown"),
    [
        ("postgres", "DO $$ x('a', E'b') $$ /* c */", "DO $$ x('...', '...') $$"),
        ("postgres", 'SELECT "a", $x$it\'s$x$ -- c\n, 1', "SELECT \"a\", '...' \n, 1"),
        ("mysql", "SET a = \"b\", `c` = x'ff' # d", "SET a = '...', `c` = '...'"),
        ("tsql", "PRINT N'a'", "PRINT '...'"),
        ("sqlite", "SELECT 'open", "(a quote or comment is never closed)"),
    ],
)
def test_sql_is_shown_without_its_strings_and_comments(dialect, sql, shown):
    assert without_texts(sql, dialect) == shown


@pytest.mark.parametrize(
    "reply",
    [
        Reply(b'[{"record_id": "PLANTED0", "name": PLANTED}]'),
        Reply(b'[{"record_id": "PLANTED9", "name": ["PLANTED"]}]'),
        Reply(b"<html>PLANTED</html>", status=500),
        Reply(b'{"error": "The record \\"PLANTED0\\" is locked"}', status=400),
        Reply(b'{"error": "No such records (PLANTED0)"}', status=400),
        Reply(status=302, headers={"Location": "/login;PLANTED?token=PLANTED"}),
    ],
)
def test_a_malformed_reply(site, sqlite, command, redcap, reply):
    config = site(sqlite).write("redcap")
    redcap.fail(reply, times=None)
    command(sqlite, config, fails=True)


def test_a_malformed_export(site, sqlite, command):
    config = (made := site(sqlite)).write("radar")
    lines = b'{"key": PLANTED', b'{"key": {"userId": ["PLANTED"]}, "value": {"time": "PLANTED"}}'
    export(made.folder, RESPONSES, *lines, name="20260302_1300.json", user=MARKER)
    export(made.folder, RESPONSES, name="20260302_1400.json.gz", user=MARKER).write_text(MARKER)
    command(sqlite, config)
    assert len(sqlite.table("_etl_rejects")) == 3


@pytest.mark.parametrize(
    "password", ["PLANTED/x", "x/PLANTED", "PLANTED#x", "PLANTED?x", "a@PLANTED"]
)
def test_a_url_is_shown_without_its_login_whatever_that_holds(password):
    assert without_secrets(f"https://me:{password}@host/api/?key=PLANTED") == "https://host/api/"


@pytest.mark.parametrize("kind", ["SQLite:{}/a.db", "CSV:{}", "Parquet:{}"])
def test_a_new_destination_is_its_owners_alone(site, sqlite, tmp_path, kind, request):
    usual = os.umask(0)
    request.addfinalizer(lambda: os.umask(usual))
    folder = tmp_path / "new" / "inner"
    overrides = {"db_connection": kind.format(folder)}
    assert run(site(sqlite).write("redcap"), settings={"overrides": overrides}).succeeded
    assert {path.stat().st_mode & 0o77 for path in (folder, *folder.rglob("*"))} == {0}
