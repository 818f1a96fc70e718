import json
import socket
import threading
import time

import pytest

from airflow_redcap_etl.formats.redcap import cells, extraction
from tests.support.compare import contents
from tests.support.configs import task, write_workflow
from tests.support.loads import clinic, load, names, refused, said
from tests.support.redcap import Cut, Dropped, Reply

BAN = Reply(b"<html>Your IP address has been banned due to suspected abuse.</html>", status=403)
FAULTS = {
    "500": Reply(b"<html>Oops</html>", status=500),
    "429": Reply(b"", status=429, headers={"Retry-After": "0"}),
    "login page": Reply(b"<html>Log in</html>"),
    "empty": Reply(b""),
    "no rows": Reply(b"[]"),
    "error under 200": Reply(b'{"error": "out of memory near PLANTED"}'),
    "half a body": Reply(b'[{"record_id": "1", "name": "PLANTED'),
    "cut": Cut(b'[{"record_id": "1", "name": "PLANTED"}]'),
    "dropped": Dropped(b""),
}


def is_page(request):
    """The last record is never the one that a run probes the columns with."""
    return "4" in request.array("records") and request.flag("exportSurveyFields")


def pages(redcap):
    asked = (request.array("records") for request in redcap.requests)
    return [ids for ids in asked if ids][1:]  # the first is that probe


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_survived_or_leaves_the_last_load(redcap, study, sqlite, configure, fault):
    config = configure(study, sqlite, settings={"request_attempts": 1})
    redcap.fail(FAULTS[fault], when=is_page)
    assert "PLANTED" not in said(load(config))
    before = contents(sqlite)
    assert len(before["main"]) == 4

    study.save("1", {"name": "new"})
    redcap.fail(FAULTS[fault], times=None, when=is_page)
    assert "PLANTED" not in refused(config)
    assert contents(sqlite) == before


def test_a_reply_that_lacks_records_is_asked_for_again(redcap, study, sqlite, configure):
    def lacking(request):
        if is_page(request) and faults:
            faults.pop()
            rows = json.loads(redcap.true_reply(request).body)
            return Reply.json([row for row in rows if row["record_id"] != "4"])
        return None

    redcap.hook, faults = lacking, [1]
    load(config := configure(study, sqlite))
    assert len(names(sqlite)) == 4

    faults += [1] * 100
    assert "lacks 1 of" in refused(config)
    assert len(names(sqlite)) == 4

    result = load(configure(study, sqlite, extracted_record_count_check=0))
    assert "1 record was not delivered" in said(result)


def test_a_record_deleted_during_the_run_is_no_error(redcap, study, sqlite, configure):
    redcap.hook = lambda request: (
        study.records.pop("4", None) and None if is_page(request) else None
    )
    assert "1 record was deleted during the run" in said(load(configure(study, sqlite)))
    assert sorted(names(sqlite)) == ["1", "2", "3"]


def test_a_cut_listing_is_not_taken_for_deletions(redcap, study, sqlite, configure):
    def cut(request):
        if request.content == "record" and not request.array("records"):
            return Reply.json(json.loads(redcap.true_reply(request).body)[:-3])
        return None

    load(config := configure(study, sqlite))
    redcap.hook = cut
    assert "list of records lacked" in refused(config)
    assert len(names(sqlite)) == 4


def test_records_of_another_case_are_not_loaded_twice(redcap, study, sqlite, configure):
    def generous(request):
        if request.array("records"):
            rows = json.loads(redcap.true_reply(request).body)
            return Reply.json([*rows, rows[0] | {"record_id": "stray"}])
        return None

    redcap.hook = generous
    load(configure(study, sqlite, batch_size=2))
    assert sorted(names(sqlite)) == ["1", "2", "3", "4"]


def test_pages_shrink_until_the_server_copes(redcap, sqlite, configure):
    study = redcap.serve(clinic(60))
    redcap.fail(FAULTS["500"], times=None, when=lambda request: len(request.array("records")) > 5)
    load(configure(study, sqlite))

    assert [row["record_id"] for row in sqlite.table("main")] == [str(n) for n in range(1, 61)]
    assert sum(len(ids) > 5 for ids in pages(redcap)) <= 5


@pytest.mark.parametrize("most", [1, 4])
def test_batch_size_and_max_requests_are_limits_for_a_whole_workflow(
    redcap, sqlite, tmp_path, most
):
    tasks = {name: task(redcap.serve(clinic(24)), table_prefix=name) for name in "ab"}
    at_limit = threading.Event()

    def linger(request):
        if redcap.peak_concurrency >= most:
            at_limit.set()
        if request.flag("exportSurveyFields") and len(request.array("records")) == 3:
            at_limit.wait(2)  # for the other pages, however slow the machine is
        time.sleep(0.03)

    redcap.hook = linger
    load(
        write_workflow(
            tmp_path / "w.ini", tasks, sqlite, batch_size=3, settings={"max_requests": most}
        )
    )

    assert redcap.peak_concurrency == most
    assert max(map(len, pages(redcap))) == 3


def test_only_the_fields_that_the_rules_need_are_exported(redcap, study, sqlite, configure):
    load(configure(study, sqlite, rules="TABLE,people,people_id,ROOT\nFIELD,age,int"))
    assert [request.array("fields") for request in redcap.requests][-1] == ["record_id", "age"]


def test_retry_after_is_honoured(redcap, study, sqlite, configure):
    times = []

    def busy(request):
        times.append(time.monotonic())
        return Reply(b"", status=429, headers={"Retry-After": "1"}) if len(times) == 1 else None

    redcap.hook = busy
    load(configure(study, sqlite))
    assert times[1] - times[0] >= 1


def test_a_ban_stops_the_run_at_once(redcap, study, sqlite, configure):
    redcap.hook = lambda request: BAN
    assert "banned" in refused(configure(study, sqlite, settings={"retries": 2}))
    assert len(redcap.requests) == 1


def test_a_projects_title_is_not_taken_for_a_ban(study, sqlite, configure):
    study.title = "IP dosing and banned substances"
    load(configure(study, sqlite))
    assert sqlite.rows("SELECT project_title FROM redcap_project_info") == [(study.title,)]


def test_each_way_of_not_getting_in_has_its_own_message(
    redcap, redcap_tls, study, sqlite, configure
):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{unused.getsockname()[1]}/api/"
        assert "Cannot reach REDCap" in refused(configure(study, sqlite, redcap_api_url=nowhere))
    assert "refused the API token" in refused(
        configure(study, sqlite, data_source_api_token="A" * 32)
    )

    secure = redcap_tls.serve(clinic())
    trusted = {"ca_cert_file": redcap_tls.certificates.ca_file}
    by_address = secure.url.replace("localhost", "127.0.0.1")
    assert "is not trusted" in refused(configure(secure, sqlite))
    assert "mismatch" in refused(configure(secure, sqlite, redcap_api_url=by_address, **trusted))
    assert redcap_tls.requests == []
    load(configure(secure, sqlite, **trusted))
    load(configure(secure, sqlite, ssl_verify=0))


def test_a_redirect_is_not_followed(redcap, redcap_tls, study, sqlite, configure):
    redcap.hook = lambda request: Reply(b"", status=307, headers={"Location": redcap_tls.url})
    assert f"redirects to {redcap_tls.url}" in refused(configure(study, sqlite, ssl_verify=0))
    assert redcap_tls.requests == []


def test_a_long_load_decodes_in_a_second_process_and_survives_a_bad_reply(
    redcap, study, sqlite, configure, monkeypatch
):
    load(config := configure(study, sqlite, batch_size=1))
    expected = contents(sqlite)
    monkeypatch.setattr(extraction, "CELLS_WORTH_A_PROCESS", 0)
    monkeypatch.setattr(extraction.os, "cpu_count", lambda: 2)
    monkeypatch.setattr(cells.Reader, "_cells", None)  # so that this process cannot do it
    redcap.fail(FAULTS["half a body"], when=is_page)
    log = said(load(config))
    assert "Trying again" in log
    assert "PLANTED" not in log
    assert contents(sqlite) == expected
