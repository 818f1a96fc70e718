"""Values that REDCap-ETL loses, or fails on, arrive whole in every database."""

import datetime

from tests.support.loads import load, said
from tests.support.projects import field, project

REJECTS = "SELECT table_name, record_id, field_name, value FROM _etl_rejects"


def second_form(redcap, *fields, rows, **layout):
    fields = [each | {"form_name": "visit"} for each in fields]
    records = [{"record_id": number, **row} for number, row in enumerate(rows, 1)]
    return redcap.serve(project(*fields, records=records, **layout))


def test_what_does_not_fit_is_null_and_kept_among_the_rejects(redcap, database, configure):
    study = second_form(
        redcap,
        field("age", validation="integer", limits=(0, 99)),
        field("smokes", "yesno"),
        field("seen", validation="date_ymd"),
        rows=[
            {"age": "5", "smokes": "1", "seen": "2024-02-29"},
            {"age": "UNK", "smokes": "UNK", "seen": "UNK"},
            {"seen": "see note"},
        ],
        missing_codes="UNK, Unknown",
    )
    result = load(configure(study, database))

    day = "2024-02-29" if database.kind == "sqlite" else datetime.date(2024, 2, 29)
    assert database.rows("SELECT age, smokes, seen FROM visit ORDER BY visit_id") == [
        (5, 1, day),
        (None, None, None),
        (None, None, None),
    ]
    assert sorted(database.rows(REJECTS)) == [
        ("visit", "2", "age", "UNK"),
        ("visit", "2", "seen", "UNK"),
        ("visit", "2", "smokes", "UNK"),
        ("visit", "3", "seen", "see note"),
    ]
    assert "1 value does not fit" in said(result)
    assert "see note" not in said(result)


def test_numbers_are_exact(redcap, database, configure):
    texts = ["1234567.123456789", ".5", "1e3", "-0.1", "2.2250738585072014e-308"]
    study = second_form(
        redcap,
        field("dot", validation="number"),
        field("comma", validation="number_comma_decimal"),
        rows=[{"dot": text, "comma": "1,5"} for text in texts],
    )
    load(configure(study, database))

    found = database.rows("SELECT dot, comma FROM visit ORDER BY visit_id")
    assert found == [(float(text), 1.5) for text in texts]


def test_codes_and_labels_come_from_the_dictionary(redcap, database, configure):
    study = second_form(
        redcap,
        field("side", "radio", choices="1a, Left | 1b, Right | 1A, 100% 'sure' \\ 🙂"),
        field("bar", "radio", choices="1, A |or| B | 2, C"),
        field("title", "dropdown", choices="Mr. | Dr."),
        field("box", "checkbox", choices="-99, Refused | x___y, Other | 0, None"),
        rows=[
            {"side": "1a", "bar": "1", "title": "Dr.", "box": ["-99", "0"]},
            {"side": "1b", "box": ["x___y"]},
            {"side": "1A"},
        ],
    )
    load(configure(study, database, label_views=1))

    assert database.rows(
        "SELECT side, side_label, bar_label, title FROM visit ORDER BY 1 + visit_id"
    ) == [
        ("1a", "Left", "A |or| B", "Dr."),
        ("1b", "Right", "", ""),
        ("1A", "100% 'sure' \\ 🙂", "", ""),
    ]
    boxes = "SELECT box____99, box___x___y, box___0 FROM {} ORDER BY visit_id"
    assert database.rows(boxes.format("visit")) == [(1, 0, 1), (0, 1, 0), (0, 0, 0)]
    assert database.rows(boxes.format("visit_label_view"))[0] == ("Refused", "0", "None")
    shown = [row["side"] for row in database.table("visit_label_view")]
    assert shown == ["Left", "Right", "100% 'sure' \\ 🙂"]


def test_rows_of_a_repeating_form_survive_a_blank_first_form(redcap, database, configure):
    study = second_form(redcap, field("note"), rows=[{"note": "kept"}], repeating_forms=["visit"])
    study.set_field(field("name"))
    load(configure(study, database))

    joined = "SELECT m.record_id, m.name, v.note FROM main m JOIN visit v ON v.main_id = m.main_id"
    assert database.rows(joined) == [("1", "", "kept")]


def test_ids_and_notes_are_exact(redcap, database, configure):
    notes = ["\\N", "NULL", '\\"', "a\r\nb", "🙂", "x\n\\.\ny", "'),('", "50%s :a ?", " pad ", "\\"]
    ids = ["1017", "001017", "ab1", "AB1", "áb1", "a'b", "a,b", "0", "%", "\\"]
    records = [{"record_id": i, "note": note} for i, note in zip(ids, notes, strict=True)]
    study = redcap.serve(project(field("note", "notes"), records=records))
    load(configure(study, database))

    assert dict(database.rows("SELECT record_id, note FROM main")) == dict(
        zip(ids, notes, strict=True)
    )


def test_a_nul_character_is_stored_or_rejected_but_never_fatal(redcap, database, configure):
    study = second_form(redcap, field("note", "notes"), rows=[{"note": "a\0b"}])
    load(configure(study, database))

    if database.kind == "postgresql":
        assert database.rows(REJECTS) == [("visit", "1", "note", "a\\0b")]
    else:
        assert database.rows("SELECT note FROM visit") == [("a\0b",)]
