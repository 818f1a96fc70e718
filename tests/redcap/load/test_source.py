"""Filters, stray bytes, lacking replies, and what each of REDCap's failures is blamed on."""

import json
import ssl
from datetime import timedelta

import pytest

from airflow_redcap_etl.core.connections import RedcapEndpoint
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.redcap import extraction
from airflow_redcap_etl.formats.redcap.client import RedcapClient
from airflow_redcap_etl.formats.redcap.settings import RedcapSettings
from tests.support.compare import contents
from tests.support.loads import clinic, load, mode, names, refused, said
from tests.support.projects import field, project
from tests.support.redcap import Reply, asks_for_records

AGES = "TABLE,people,people_id,ROOT\nFIELD,age,int"
FATAL = b"<b>Fatal error</b>: Allowed memory size of 1024 bytes exhausted near PLANTED"


def error(text, status):
    return Reply.json({"error": text}, status)


def is_page(request):
    return "4" in request.array("records") and request.flag("exportSurveyFields")


@pytest.mark.parametrize(
    "logic", ["arm = '1'", "'arm' = '1'", "[amr] = '1'", "[arm] = 'Coaching'", "# [arm] = '1'"]
)
def test_a_mistyped_filter_stops_the_run_before_any_sql(study, sqlite, configure, command, logic):
    sql = "CREATE TABLE touched (a int)"
    config = configure(study, sqlite, extract_filter_logic=logic, pre_processing_sql=sql)
    assert "extract_filter_logic" in refused(config)
    assert not {"main", "touched"} & set(sqlite.tables())
    status, output = command("check", config)
    assert status != 0
    assert output.count("extract_filter_logic") == 1


def test_a_filter_must_name_one_of_the_projects_groups(study, sqlite, configure):
    study.save("2", {}, group="north")
    misspelled = configure(study, sqlite, extract_filter_logic="[record-dag-name] <> 'nort'")
    assert "no data access group 'nort'. Did you mean 'north'?" in refused(misspelled)
    load(configure(study, sqlite, extract_filter_logic="[record-dag-name] = 'north'"))
    assert list(names(sqlite)) == ["2"]


def test_a_filter_is_sent_as_written_and_fails_once_its_field_goes(
    redcap, study, sqlite, configure
):
    logic = "// adults\n[age] > 2 AND starts_with([name], 'N')"
    load(config := configure(study, sqlite, extract_filter_logic=logic))
    assert sorted(names(sqlite)) == ["3", "4"]
    assert logic in [request.params.get("filterLogic") for request in redcap.requests]
    study.delete_field("age")
    assert "no field 'age'" in refused(config, allow_shrink=True)
    assert sorted(names(sqlite)) == ["3", "4"]


def test_a_filter_pasted_with_no_break_spaces_is_sent_with_plain_ones(
    redcap, study, sqlite, configure
):
    logic = "[age]\xa0>\u202f2\xa0and [name] <> 'a\xa0b'"
    load(configure(study, sqlite, extract_filter_logic=logic))
    sent = {request.params.get("filterLogic") for request in redcap.requests}
    assert sent == {None, "[age] > 2 and [name] <> 'a\xa0b'"}
    assert sorted(names(sqlite)) == ["3", "4"]


@pytest.mark.parametrize("is_long", [False, True])
def test_bytes_that_are_not_utf8_are_replaced_and_counted(
    redcap, study, database, configure, monkeypatch, is_long
):
    def spoiled(request):
        body = redcap.true_reply(request).body.replace(b"PLANTED", b"PLANTED\xa0\xe9!")
        if request.content == "record" and not asks_for_records(request):  # the listing
            body = body.replace(b'group":""', b'group":"\xe9"')
        return Reply(body.replace(b"Usual care", b"Usual\xa0care").replace(b'"Study', b'"\xc9'))

    monkeypatch.setattr(extraction, "CELLS_WORTH_A_PROCESS", 0 if is_long else 10**9)
    study.save("1", {"name": "PLANTED"})
    study.save("2", {"name": "\ufffd was typed"})
    redcap.hook = spoiled
    log = said(load(configure(study, database)))
    assert names(database)["1"] == "PLANTED\ufffd\ufffd!"
    assert database.table("main")[0]["arm_label"] == "Usual\ufffdcare"
    assert "2 bytes in the records" in log
    assert "in: name (2)." in log
    assert "in: arm (1), project_title (1)." in log
    assert "PLANTED" not in log


@pytest.mark.parametrize("times", [1, None])
def test_an_edit_outlasts_replies_that_lack_its_record(redcap, study, database, configure, times):
    settings = {"incremental": True}
    config = configure(study, database, extracted_record_count_check=0, settings=settings)
    load(config)
    study.save("4", {"name": "edited"})
    redcap.fail(Reply(b"[]"), times=times, when=is_page)
    load(config)
    assert names(database)["4"] == ("edited" if times else "n4")

    redcap.hook = None
    study.records["4"].changes.pop()  # as if the cutoff had since passed the edit
    assert mode(load(config)) == "incremental"
    assert names(database)["4"] == "edited"


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (error("REDCap ran out of server memory.", 200), "ran out of memory"),
        (Reply(FATAL), "ran out of memory"),
        (Reply(FATAL, status=500), "ran out of memory"),
        (Reply(b'[{"name": "PLANTED"},' + FATAL), "ran out of memory"),
        (Reply(b'[{"name": "offline PLANTED'), "cut short"),
        (error("Something about PLANTED", 200), "answered with an error"),
        (error("REDCap is currently offline.", 400), "offline for maintenance"),
        (error("Your privileges have expired for this project.", 403), "have expired"),
        (error("You have 'No Access' data export rights.", 403), "'No Access'"),
        (error("The API is disabled for: PLANTED", 403), "The API is disabled"),
        (Reply(b"<html>Forbidden</html>", status=403), "firewall"),
    ],
)
def test_a_failure_is_blamed_on_its_cause(redcap, study, sqlite, configure, reply, words):
    redcap.fail(reply, times=None, when=is_page)
    text = refused(configure(study, sqlite, settings={"request_attempts": 1}))
    assert words in text
    for blamed in ("API's address", "redcap_api_url", "data_source_api_token", "PLANTED"):
        assert blamed not in text


@pytest.mark.parametrize("properties", [{}, {"rules": AGES}])
def test_a_field_deleted_during_the_run_is_named(redcap, study, sqlite, configure, properties):
    load(config := configure(study, sqlite, settings={"request_attempts": 1}, **properties))
    before = contents(sqlite)
    redcap.hook = lambda request: study.delete_field("age") if is_page(request) else None
    text = refused(config)
    assert "'age'" in text
    assert "deleted or renamed" in text
    assert contents(sqlite) == before


@pytest.mark.parametrize("when", [is_page, lambda request: request.content == "project"])
def test_maintenance_is_waited_out(redcap, study, sqlite, configure, when):
    redcap.fail(error("REDCap is currently offline. Please return later.", 400), when=when)
    assert "Trying again" in said(load(configure(study, sqlite)))
    assert len(names(sqlite)) == 4


def test_an_error_with_status_200_is_not_returned_as_an_export(redcap, study):
    redcap.hook = lambda request: error("REDCap ran out of server memory.", 200)
    endpoint, settings = RedcapEndpoint(study.url, study.token), RedcapSettings(request_attempts=1)
    with RedcapClient(endpoint, settings) as client, pytest.raises(EtlError, match="memory"):
        client.export("record")


def test_a_reply_is_awaited_as_long_as_phpcap_waits():
    assert RedcapSettings().request_timeout == timedelta(seconds=1200)


def test_an_export_is_not_narrowed_where_the_first_form_repeats(redcap, sqlite, configure):
    others = (field(f"f{number}", form="other") for number in range(9))
    records = [{"record_id": "4", "age": "5", "f0": "x"}]
    study = redcap.serve(project(field("age"), *others, repeating_forms=["main"], records=records))
    load(configure(study, sqlite, rules="TABLE,people,people_id,ROOT\nFIELD,f0,string"))
    asked = [r.array("fields") + r.array("forms") for r in redcap.requests if is_page(r)]
    assert asked == [[], []]


def test_ca_cert_file_adds_to_the_systems_authorities(
    redcap_tls, sqlite, configure, tmp_path, monkeypatch
):
    pem = redcap_tls.certificates.ca_file.read_text()
    der = bytearray(ssl.PEM_cert_to_DER_cert(pem))
    name = ssl.create_default_context(cadata=pem).get_ca_certs()[0]["subject"][0][0][1].encode()
    other = tmp_path / "other.pem"
    other.write_text(ssl.DER_cert_to_PEM_cert(der.replace(name, b"x" * len(name))))
    config = configure(redcap_tls.serve(clinic()), sqlite, ca_cert_file=other)
    assert "is not trusted" in refused(config)
    monkeypatch.setenv("SSL_CERT_FILE", str(redcap_tls.certificates.ca_file))
    load(config)
    assert len(names(sqlite)) == 4


def test_a_short_reply_under_a_full_load_loses_no_record(redcap, study, sqlite, configure):
    def lacking(request):
        if is_page(request) and len(request.array("records")) > 1:
            return Reply.json(json.loads(redcap.true_reply(request).body)[:-3])
        return None

    redcap.hook = lacking
    load(configure(study, sqlite, extracted_record_count_check=0))
    assert len(names(sqlite)) == 4
