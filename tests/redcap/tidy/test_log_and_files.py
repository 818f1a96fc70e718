"""redcap_log and redcap_files, and the copies of uploaded files."""

import hashlib
import json
import random
import tracemalloc
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import fsspec
import pytest

from airflow_redcap_etl.cli.common import inquiry
from airflow_redcap_etl.core.connections import RedcapEndpoint
from airflow_redcap_etl.core.errors import ConfigError, EtlError
from airflow_redcap_etl.demo.project import LogLine
from airflow_redcap_etl.formats.redcap.client import RedcapClient
from airflow_redcap_etl.formats.redcap.file_store import FileStore
from airflow_redcap_etl.formats.redcap.load import publishing
from airflow_redcap_etl.formats.redcap.tidy import log
from tests.support.loads import mode, said
from tests.support.projects import CREATED, field, project
from tests.support.redcap import Cut, Reply
from tests.support.sweeps import EXHAUSTIVE
from tests.support.tidy import contents, load_project, project_process

LOG = {"include": "log"}
REFUSED = Reply.json({"error": "You do not have the right privileges"}, 403)
NAMES = ["scan.PDF", "../../up.php", 'a "b"; é.txt', "[document]", "/etc/passwd", "=1+1"]


@pytest.fixture
def study(redcap):
    made = project(
        field("age", validation="integer", limits=(0, 50), identifier=True),
        field("consent", "file"),
        field("scan", "file", form="visit") | {"branching_logic": "[age] > 30"},
        repeating_forms=["visit"],
        missing_codes="UNK, Unknown",
        timezone=ZoneInfo("Pacific/Honolulu"),
        records=[{"record_id": name, "age": 40} for name in ("1", "a", "A", "../x")],
    )
    made.upload("1", "consent", "consent.pdf", b"yes", at=CREATED)
    made.upload("../x", "scan", "../../up.php", b'{"error": "no file"}', instance=2, at=CREATED)
    made.save("a", {"consent": "UNK"}, at=CREATED)
    return redcap.serve(made)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "files"


def to(store):
    return {"files": {"to": str(store)}, "redcap_timezone": "Pacific/Honolulu"}


def on_disk(store):
    files = (path for path in store.rglob("*") if path.is_file() and path.name != ".owner")
    return {str(path.relative_to(store)): path.read_bytes() for path in files}


def listed(database, store):
    """Return each file's name and content, having checked the rest of its row."""
    found = {}
    for record, _, instance, name, file_name, path, size, sha256 in database.rows(
        "SELECT * FROM redcap_files"
    ):
        content = path and (store / path).read_bytes()
        assert not path or (size, sha256) == (len(content), hashlib.sha256(content).hexdigest())
        found[record, instance, name] = file_name, content
    return found


def in_redcap(study):
    return {
        (record_id, place.instance or 1, name): (record.rows[place][name], content)
        for record_id, record in study.records.items()
        for (place, name), content in record.files.items()
        if record.rows.get(place, {}).get(name)
    }


def logged(database):
    query = "SELECT record_id, action, details FROM redcap_log"
    return sorted(
        (record, action, details or "") for record, action, details in database.rows(query)
    )


def lines_of(study, records=None):
    lines = (x for x in study.log if records is None or x.record in ("", *records))
    return sorted((line.record, line.action, line.details) for line in lines)


def asked(redcap, content):
    return [request.params for request in redcap.requests if request.content == content]


def edit(study, rng):
    record, instance = rng.choice([*study.records, str(rng.randrange(9))]), rng.choice([1, 2])
    name = rng.choice(["consent", "scan"])
    match rng.randrange(7):
        case 0 | 1 | 2:
            content = rng.choice([b"", b"same", rng.randbytes(9)])
            study.upload(record, name, rng.choice(NAMES), content, instance=instance)
        case 3:
            study.save(record, {name: ""}, instance=instance)
        case 4 if record in study.records and len(study.records) > 3:
            study.delete_record(record)
        case 5:
            study.log += [LogLine(datetime.now(UTC), "Manage/Design", "Export")] * 2
        case _:
            for _ in range(2):
                study.save(record, {"age": rng.choice([20, 40, 60])})


@pytest.mark.parametrize("seed", range(10 if EXHAUSTIVE else 1))
def test_incremental_equals_full_under_random_edits(study, database, tmp_path, store, seed):
    logic = "[age] <> 60" if (database.kind == "sqlite") == seed % 2 else ""
    settings = LOG | {"allow_shrink": True} | ({"filter": logic} if logic else {})
    rng = random.Random(seed)
    study.save("A", {"age": 60}, at=CREATED)
    load_project(study, database, settings | to(store))
    study.save("A", {"age": 55})  # which brings its old lines in through the filter
    for turn in range(3):
        study.save(f"new{turn}", {"age": 70})
        for _ in range(8):
            edit(study, rng)
        study.save(f"new{turn}", {"age": 55})
        assert mode(load_project(study, database, settings | to(store))) == "incremental"
        records = [record for (record,) in database.rows("SELECT record_id FROM redcap_records")]
        assert logged(database) == lines_of(study, records if logic else None)
        expected = {key: file for key, file in in_redcap(study).items() if key[0] in records}
        assert listed(database, store) == expected
    tables, files = contents(database), on_disk(store)
    assert set(files) == {path for (path,) in database.rows("SELECT path FROM redcap_files")}
    assert files
    assert tables["redcap_issues"]
    database.execute("DROP TABLE redcap_log")
    load_project(study, database, settings | to(tmp_path / "again"), full=True)
    assert (contents(database), on_disk(tmp_path / "again")) == (tables, files)


def test_only_changed_records_files_are_fetched_and_all_are_private(redcap, study, sqlite, store):
    load_project(study, sqlite, to(store))
    assert listed(sqlite, store) == in_redcap(study)
    assert {path.stat().st_mode & 0o077 for path in (store, *store.rglob("*"))} == {0}
    assert sorted(path.partition(".")[2] for path in on_disk(store)) == ["", "pdf"]
    (store / "study/notes.txt").write_text("mine")

    def fetched(expected_mode, **options):
        redcap.reset_counters()
        assert mode(load_project(study, sqlite, to(store), **options)) == expected_mode
        assert listed(sqlite, store) == in_redcap(study)
        return sorted(params["record"] for params in asked(redcap, "file"))

    assert fetched("incremental") == []
    study.upload("1", "consent", "consent.pdf", b"no!")
    assert fetched("incremental") == ["1"]
    study.set_field(field("new"))
    assert fetched("full") == ["1"]
    assert fetched("full", full=True) == ["../x", "1"]
    assert sorted(on_disk(store).values()) == [b"mine", b"no!", b'{"error": "no file"}']

    assert FileStore(str(store), "study").remove_record("../x") == 1
    assert sorted(on_disk(store).values()) == [b"mine", b"no!"]
    study.set_field(field("newer"))
    assert fetched("full") == ["../x", "1"]
    with pytest.raises(EtlError, match="belong to another database's load"):
        load_project(study, f"sqlite:///{store}.db", to(store))
    assert len(on_disk(store)) == 3


def test_a_run_that_dies_leaves_every_listed_file(study, sqlite, store, monkeypatch):
    load_project(study, sqlite, to(store))
    before = in_redcap(study)
    study.upload("1", "consent", "consent.pdf", b"second")
    with monkeypatch.context() as patch:
        patch.setattr(publishing.Publication, "check", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            load_project(study, sqlite, to(store))
    assert listed(sqlite, store) == before
    (store / min(on_disk(store))).with_name(f"{'0' * 64}.part").write_bytes(b"half")
    study.upload("1", "consent", "consent.pdf", b"third")
    load_project(study, sqlite, to(store))
    assert sorted(on_disk(store).values()) == [b"third", b'{"error": "no file"}']


def test_a_missing_right_costs_only_its_part(redcap, study, sqlite, store):
    settings = LOG | to(store)
    load_project(study, sqlite, settings)
    files, lines = in_redcap(study), lines_of(study)
    study.upload("A", "consent", "new.pdf", b"new", at=CREATED)
    redcap.fail(REFUSED, times=None, when=lambda request: request.content in ("log", "file"))
    messages = said(load_project(study, sqlite, settings, full=True))
    assert "the right 'Logging'" in messages
    assert "the right 'Data Export: Full Data Set'" in messages
    assert logged(sqlite) == lines
    assert listed(sqlite, store) == files | {("A", 1, "consent"): ("new.pdf", None)}

    redcap.hook = None
    assert mode(load_project(study, sqlite, settings)) == "incremental"
    assert (listed(sqlite, store), logged(sqlite)) == (in_redcap(study), lines_of(study))


@pytest.mark.parametrize("content", ["log", "file"])
def test_a_ban_is_not_taken_for_a_missing_right(redcap, study, sqlite, store, content):
    ban = Reply(b"<html>Your IP address has been banned.</html>", status=403)
    redcap.fail(ban, times=None, when=lambda request: request.content == content)
    with pytest.raises(EtlError, match="has banned"):
        load_project(study, sqlite, LOG if content == "log" else to(store))


def test_files_go_to_a_url_and_come_with_a_folder_of_tables(study, tmp_path):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    load_project(study, f"csv:///{tmp_path}/out", to(url))
    study.save("1", {"consent": ""})
    study.records["../x"].files.clear()  # which shows that it is not fetched again
    load_project(study, f"csv:///{tmp_path}/out", to(url))
    _, copy = memory.find(url)
    assert memory.cat_file(copy) == b'{"error": "no file"}'
    assert (
        copy.removeprefix(f"/{tmp_path.name}/") in (tmp_path / "out/redcap_files.csv").read_text()
    )
    memory.rm(url, recursive=True)


def test_a_file_is_streamed_and_survives_bad_replies(redcap, study, tmp_path):
    content = bytes(32 << 20)
    study.upload("1", "consent", NAMES[2], content)

    class CutFile(Cut):
        def send(self, handler):
            headers = {"Content-Type": 'x/y; name="a"', "Content-Length": "99"}
            Reply(b"half", headers=headers).send(handler)
            handler.close_connection = True

    replies = [CutFile(), Reply(b"<html>Sign in</html>")]
    redcap.hook = lambda request: replies.pop() if replies else None
    endpoint = RedcapEndpoint(study.url, study.token)
    with RedcapClient(endpoint) as client, (tmp_path / "copy").open("wb") as file:
        tracemalloc.start()
        found = client.export_file("1", "consent", file)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert client.export_file("A", "consent", file) is None
    assert found == (NAMES[2], len(content), hashlib.sha256(content).hexdigest())
    assert (tmp_path / "copy").read_bytes() == content
    assert peak < len(content) / 4


def test_a_long_log_is_read_in_spans_and_later_only_its_end(redcap, study, sqlite, monkeypatch):
    monkeypatch.setattr(log, "BYTES_PER_REPLY", 4000)
    start = datetime(2023, 12, 31, tzinfo=study.timezone)
    for n in range(60):  # identical lines on both sides of every minute's edge
        study.log += [LogLine(start + timedelta(seconds=30 * n + 29), "Page view")] * 2
    load_project(study, sqlite, LOG)
    assert logged(sqlite) == lines_of(study)
    query = "SELECT line FROM redcap_log WHERE timestamp = '2023-12-31 00:05:00' ORDER BY 1"
    assert sqlite.rows(query) == [(1,), (2,), (3,), (4,)]

    redcap.reset_counters()
    study.save("1", {"age": 1})
    assert load_project(study, sqlite, LOG).rows["redcap_log"] == 1
    assert load_project(study, sqlite, LOG).rows["redcap_log"] == 0
    assert [params["beginTime"] > "2025" for params in asked(redcap, "log")] == [True, True]


def test_the_log_stays_the_processes_own_through_a_partial_run(study, sqlite):
    load_project(study, sqlite, LOG)
    load_project(study, sqlite, LOG, records=["a"])
    assert ("redcap_log",) in sqlite.rows("SELECT table_name FROM _etl_tables")


def test_the_log_does_not_bring_back_what_is_left_out(study, sqlite, tmp_path):
    study.log.append(LogLine(datetime.now(UTC), "Manage/Design", "Create project"))
    load_project(study, sqlite, LOG)
    study.log = [line for line in study.log if line.record != "a"]  # as REDCap can, with a record
    load_project(study, sqlite, LOG | {"overrides": {"autogen_remove_identifier_fields": "true"}})
    assert logged(sqlite) == sorted((r, a, "" if r else d) for r, a, d in lines_of(study))
    with pytest.raises(ConfigError, match="cannot keep the log"):
        project_process(study, f"csv:///{tmp_path}", **LOG)


@pytest.mark.parametrize(
    ("files", "cause"),
    [({"to": "~/files"}, "nothing expands"), ({"to": "nowhere://u:pw@b/x"}, "to nowhere://b/x.")],
)
def test_a_place_that_cannot_hold_files_is_found_by_a_check(study, sqlite, files, cause):
    try:
        with inquiry() as run:
            problems = list(project_process(study, sqlite, files=files).check_services(run))
    except ConfigError as error:
        problems = error.problems
    assert [cause in str(problem) for problem in problems] == [True]


def test_older_versions_name_the_record_only_in_the_action():
    actions = ["Update record (API) 7 b", "Created Response 8", "Manage/Design"]
    reply = Reply.json([{"timestamp": "2024-01-01 09:00", "action": each} for each in actions])
    assert log.parse_log(reply.body)["record_id"].to_list() == ["", "8", "7 b"]


def test_the_hook_saves_a_file_whole_or_not_at_all(study, tmp_path, monkeypatch):
    from airflow_redcap_etl.hooks.redcap import RedcapHook

    connection = {"conn_type": "redcap", "host": study.url, "password": study.token}
    monkeypatch.setenv("AIRFLOW_CONN_C", json.dumps(connection))
    (folder := tmp_path / "saved").mkdir()
    found = RedcapHook("c").export_file("../x", "scan", folder / "copy", instance=2)
    with pytest.raises(EtlError, match="no file in the field 'scan'"):
        RedcapHook("c").export_file("../x", "scan", folder / "copy")
    assert found.name == "../../up.php"
    assert on_disk(folder) == {"copy": b'{"error": "no file"}'}
    assert (folder / "copy").stat().st_mode & 0o077 == 0
