"""REDCap's answers beside RADAR-base's, in one observation table."""

from collections import Counter

from tests.radar.studies import RESPONSES, export, response, stored, write_process
from tests.support.configs import task, write_task, write_workflow
from tests.support.loads import load, mode, refused
from tests.support.projects import editable, field, project

ON = {"observations": True, "redcap_timezone": "Europe/Berlin"}


def scores(**by_record):
    records = [{"record_id": id, "score": score} for id, score in by_record.items()]
    return project(field("score", validation="integer"), records=records)


def test_answers_are_typed_and_dated(redcap, database, tmp_path):
    study = project(
        field("zip"),
        field("age", validation="integer"),
        field("arm", "radio", choices="1, Usual | x, Other"),
        field("had", "checkbox", choices="1, Flu | 2, Cold"),
        field("unloaded"),
        field("seen", form="visit", validation="datetime_ymd"),
        field("kg", form="visit", validation="number_comma_decimal"),
        repeating_forms=["visit"],
        records=[
            {
                "record_id": "a",
                "zip": "007",
                "age": "UNK",
                "arm": "1",
                "had___2": "1",
                "unloaded": "x",
            },
            {
                "record_id": "a",
                "redcap_repeat_instance": 2,
                "seen": "2026-03-29 02:30",
                "kg": "7,5",
            },
            {"record_id": "b", "age": "41", "arm": "x"},
        ],
    )
    rules = """
        TABLE, main, main_id, ROOT
        FIELD, zip, string
        FIELD, age, int
        FIELD, arm, radio
        FIELD, had, checkbox
        TABLE, visit, main, REPEATING_INSTRUMENTS
        FIELD, seen, datetime
        FIELD, kg, float"""
    settings = ON | {"observation_project": "sleep"}
    config = write_task(
        tmp_path / "s.ini", redcap.serve(study), database, rules=rules, settings=settings
    )
    assert load(config).rows["observation"] == 8
    assert stored(database, "PROJECT", "TOPIC_NAME") == {("sleep", "redcap:s"): 8}
    columns = "SUBJECT SOURCE CATEGORY VARIABLE OBSERVATION_TIME TYPE VALUE_NUMERIC VALUE_TEXTUAL"
    seen = "2026-03-29 01:30:00.000"
    assert set(stored(database, *columns.split())) == {
        ("a", "redcap", "main", "zip", None, "STRING", None, "007"),
        ("a", "redcap", "main", "age", None, "STRING", None, "UNK"),
        ("a", "redcap", "main", "arm", None, "INTEGER", 1, None),
        ("a", "redcap", "main", "had___2", None, "INTEGER", 1, None),
        ("a", "redcap#2", "visit", "seen", seen, "STRING", None, "2026-03-29 02:30"),
        ("a", "redcap#2", "visit", "kg", seen, "DOUBLE", 7.5, None),
        ("b", "redcap", "main", "age", None, "INTEGER", 41, None),
        ("b", "redcap", "main", "arm", None, "STRING", None, "x"),
    }


def test_every_kind_of_reload_replaces_only_its_own_rows(redcap, database, tmp_path):
    export(tmp_path, RESPONSES, response(9, user="a"))
    load(write_process(tmp_path, database))
    load(
        write_task(
            tmp_path / "other" / "S.ini",
            redcap.serve(scores(a=8)),
            database,
            table_prefix="o_",
            settings=ON,
        )
    )
    others = Counter({(RESPONSES, "a", 9): 1, ("redcap:S", "a", 8): 1})

    def own():
        rows = stored(database, "TOPIC_NAME", "SUBJECT", "VALUE_NUMERIC")
        assert rows >= others
        return sorted((subject, value) for _, subject, value in (rows - others).elements())

    study = editable(scores(a=1, A=2, b=3, c=4))
    config = write_task(
        tmp_path / "own" / "s.ini", redcap.serve(study), database, settings={"incremental": True}
    )
    load(config)
    assert (mode(load(config, settings=ON)), own()) == (
        "full",
        [("A", 2), ("a", 1), ("b", 3), ("c", 4)],
    )

    study.save("a", {"score": "5"})
    study.delete_record("b")
    result = load(config, settings=ON)
    assert (mode(result), own()) == ("incremental", [("A", 2), ("a", 5), ("c", 4)])

    study.save("c", {"score": ""})
    result = load(config, settings=ON, start="2000-01-01")
    assert (mode(result), own()) == ("backfill", [("A", 2), ("a", 5)])

    study.delete_record("A")
    load(config, settings=ON, full=True)
    assert own() == [("a", 5)]


def test_each_task_of_a_workflow_has_its_topic(redcap, sqlite, tmp_path):
    tasks = {name: task(redcap.serve(scores(a=1))) for name in ("north", "south")}
    load(write_workflow(tmp_path / "w.ini", tasks, sqlite, settings=ON))
    assert set(stored(sqlite, "TOPIC_NAME")) == {("redcap:w:north",), ("redcap:w:south",)}
    load(write_workflow(tmp_path / "w.ini", {"north": tasks["north"]}, sqlite))
    assert stored(sqlite, "TOPIC_NAME") == {("redcap:w:north",): 1}


def test_files_cannot_share_a_table(redcap, tmp_path):
    config = write_task(
        tmp_path / "s.ini", redcap.serve(scores(a=1)), db_connection=f"CSV:{tmp_path}", settings=ON
    )
    assert "Load into a database" in refused(config)
