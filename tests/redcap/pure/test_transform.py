import json

import polars as pl
import pytest

from airflow_redcap_etl.databases.capabilities import Storage
from airflow_redcap_etl.formats.redcap.cells import MissingColumnError
from airflow_redcap_etl.formats.redcap.config import Autogen
from airflow_redcap_etl.formats.redcap.declared import Column
from airflow_redcap_etl.formats.redcap.transform import Decoder, transform
from tests.redcap.pure.designs import DATABASE, design, field, load, row, schema_of

ROOT = "TABLE,t,id,ROOT\n"
FILES = Storage(is_text=True, enforces_sizes=False)
STUDY = design(field("name"), field("dose", "yesno", "visit"), repeating=["visit"])


def stored(rule_type, values, storage=DATABASE, **design_of_field):
    """What a column holds for these values, and the reason for each that was rejected."""
    project = design(field("x", **design_of_field), field("y"))
    schema = schema_of(project, f"{ROOT}FIELD,x,{rule_type}\nFIELD,y,string")
    rows = [row(str(number), x=value, y="y") for number, value in enumerate(values)]
    result = load(schema, *rows, storage=storage)
    return result.tables["t"]["x"].to_list(), dict(result.rejects["value", "reason"].rows())


FITTING = {
    "int": {"5": 5, "-007": -7, "+3": 3, " 4\n": 4, "2.00": 2, "2147483647": 2**31 - 1, " ": None},
    "float": {"1234567.123456789": 1234567.123456789, ".5": 0.5, "1e3": 1000, "5.": 5, " 1 ": 1},
    "date": {"2024-02-29": "2024-02-29", " 0001-01-01": "0001-01-01", "": None}
    | {"2024-03-01 00:00": "2024-03-01"},
    "datetime": {text: text for text in ("2024-03-01", "2024-03-01 23:59", "2024-03-01 00:00:59")},
    "varchar(2)": {"é😀": "é😀", "": "", " ": " "},
    "string": {text: text for text in ("\\N", "NULL", '\\"', "a\r\nb\r", " 😀 ", "\0", "")},
}
MISFITTING = {
    "int": ["UNK", "1.9", "10,000", "2147483648", "-", "+", "1 2", "1_0", "0x1", "٣", "1a"],
    "float": ["UNK", "1,5", "inf", "NaN", "1e999", ".", "-", "1e", "1_0", "1.2.3", "5 kg"],
    "date": ["see note", "2023-02-29", "0000-01-01", "2024-1-5", "01/02/2024", "2024-01-01x"],
    "datetime": ["UNK", "2024-03-01 24:00", "2024-03-01 10", "2024-13-01 10:00", "[a note]"],
    "varchar(2)": ["abc"],
}


@pytest.mark.parametrize(("rule_type", "values"), FITTING.items())
def test_values_that_fit_together_and_alone(rule_type, values):
    assert stored(rule_type, values) == (list(values.values()), {})
    for text, value in values.items():
        assert stored(rule_type, [text]) == ([value], {})


@pytest.mark.parametrize(("rule_type", "values"), MISFITTING.items())
def test_values_that_do_not_fit_are_null_and_rejected(rule_type, values):
    found, reasons = stored(rule_type, values)
    assert found == [None] * len(values)
    assert list(reasons) == values


def test_comma_decimals():
    values, validation = ["1,5", "2.5", "1,000,0"], "number_1dp_comma_decimal"
    assert stored("float", values, validation=validation) == (
        [1.5, 2.5, None],
        {"1,000,0": "not a number"},
    )
    assert stored("float", values, FILES, validation=validation)[0] == ["1.5", "2.5", None]


def test_files_get_numbers_as_they_were_spelled():
    assert stored("float", ["1.50", "1e3", ""], FILES) == (["1.50", "1e3", None], {})
    assert stored("float", [" 2"], FILES) == (["2"], {})
    assert stored("int", [" 2"], FILES) == (["2"], {})
    assert stored("int", ["007", "UNK"], FILES) == (["007", None], {"UNK": "not a 32-bit integer"})


def test_a_time_in_a_date_column_is_reported():
    value = "2024-03-01 10:30"
    assert stored("date", [value]) == (["2024-03-01"], {value: "stored without its time of day"})


def test_text_that_the_database_cannot_hold():
    assert stored("string", ["a\0", "éé", "abc"], Storage(holds_nul=False, max_text_bytes=3)) == (
        [None, None, "abc"],
        {"a\0": "holds a NUL character", "éé": "longer than the database allows"},
    )
    assert stored("char(1)", ["abc"], FILES) == (["abc"], {})


def test_checkboxes_have_their_own_columns():
    project = design(field("c", "checkbox", choices="-99, A | x___y, B | 0, C"), missing="UNK, ?")
    schema = schema_of(project)
    rows = [row("1", c____99="1", c___x___y="1", c___0="0"), row("2", c___0="1", c___unk="1")]
    assert [each[3:] for each in load(schema, *rows).tables["main"].rows()] == [
        (1, "A", 1, "B", 0, "", 0, ""),
        (0, "", 0, "", 1, "C", 1, "?"),
    ]
    assert load(schema, *rows, storage=FILES).tables["main"]["c____99"].to_list() == ["1", None]


def test_a_suffix_may_add_checkbox_codes():
    project = design(
        field("c1", "checkbox", choices="1, A"), field("c2", "checkbox", choices="1, B | 2, C")
    )
    schema = schema_of(project, ROOT + "TABLE,u,t,0;1;2\nFIELD,c,checkbox")
    rows = load(schema, row("1", c1___1="1", c2___1="0", c2___2="1")).tables["u"].rows()
    assert [each[4:] for each in rows] == [("1", 1, "A", 0, ""), ("2", 0, "", 1, "C")]


def test_a_blank_first_form_gets_an_empty_parent_and_a_reject_says_where_it_was():
    rows = [
        row("0"),
        row("1017", name="Ann"),
        row("001017"),
        row("001017", "", "visit", 2, dose="UNK"),
    ]
    result = load(schema_of(STUDY, number=3), *rows)
    assert result.tables["main"].rows() == [(0, 3, "1017", "Ann"), (1, 3, "001017", "")]
    assert result.tables["visit"].rows() == [(0, 1, 3, "001017", "visit", 2, None)]
    assert result.rejects.rows() == [
        ("visit", "001017", "dose", "UNK", "not a 32-bit integer", "", "visit", 2)
    ]


def test_a_base_row_stays_out_of_a_repeating_table_and_a_crowded_root_is_reported():
    schema = schema_of(
        STUDY, ROOT + "FIELD,dose,int\nTABLE,u,t,REPEATING_INSTRUMENTS\nFIELD,name,string"
    )
    rows = [
        row("1", name="Ann"),
        row("1", "", "visit", 1, dose="1"),
        row("1", "", "visit", 2, dose="0"),
    ]
    result = load(schema, *rows)
    assert (result.tables["t"]["dose"].to_list(), result.tables["u"].height) == ([1, 0], 0)
    (warning,) = result.warnings
    assert "ROOT table 't'" in warning


@pytest.mark.parametrize(("ignores", "ids"), [(False, ["1", "2", "3"]), (True, ["2", "3"])])
def test_statuses_and_survey_timestamps(ignores, ids):
    autogen = Autogen(include_survey_fields=True, include_complete_fields=True)
    schema = schema_of(
        design(surveys=["main"]), autogen=autogen, ignore_empty_incomplete_forms=ignores
    )
    result = load(
        schema,
        row("0", main_timestamp="[not completed]", redcap_survey_identifier="a"),
        row("1", main_complete="0"),
        row("2", main_complete="1", main_timestamp="[not completed]"),
        row("3", main_complete="0", main_timestamp="2024-03-01 10:30:00"),
    )
    assert result.tables["main"]["record_id"].to_list() == ids
    assert result.tables["main"]["main_timestamp"][-2:].to_list() == [None, "2024-03-01 10:30:00"]
    assert result.rejects.is_empty()


def test_a_root_with_only_a_copy_of_the_id_has_a_row_per_record():
    rules = ROOT + "FIELD,record_id,string,copy"
    schema = schema_of(STUDY, rules, generated_record_id_type=Column("", "int"))
    assert load(schema, row("7"), row("7", "", "visit", 1)).tables["t"].rows() == [(0, 1, 7, "7")]


def test_events_below_suffixes_read_the_suffixed_field():
    schema = schema_of(
        design(field("x1"), field("x2")), ROOT + "TABLE,u,t,1;2\nTABLE,v,u,EVENTS\nFIELD,x,int"
    )
    tables = load(schema, row("1", x1="", x2="5")).tables
    assert (tables["u"]["redcap_suffix"].to_list(), tables["v"]["x"].to_list()) == (["2"], [5])


def test_columns_that_the_token_may_not_export_load_as_blank():
    schema = schema_of(STUDY, ROOT + "FIELD,name,string\nFIELD,dose,int")
    assert load(schema, {"record_id": "1", "dose": "1"}).tables["t"].rows() == [(0, 1, "1", "", 1)]


def test_no_records_give_typed_empty_tables():
    schema = schema_of(STUDY)
    full = load(schema, row("1", "", "visit", 1, dose="UNK"))
    for pages in ([], [Decoder(schema, []).decode(b"[]")]):
        result = transform(schema, pages, DATABASE)
        assert (result.rejects.schema, result.rejects.height) == (full.rejects.schema, 0)
        for name, frame in result.tables.items():
            assert (frame.schema, frame.height) == (full.tables[name].schema, 0)
    assert full.tables["visit"].dtypes[:2] == [pl.Int64, pl.Int64]


def test_a_page_lists_and_drops_records():
    schema = schema_of(STUDY)
    rows = [{"record_id": id_, "name": name} for id_, name in [("b", 1), (7, "x"), ("b", None)]]
    page = Decoder(schema, ["record_id", "name"]).decode(json.dumps(rows).encode())
    assert (page.record_ids, page.rows, page.without(["b"]).rows) == (["b", "7"], 3, 1)
    tables = transform(schema, [page.without(["7"])], DATABASE).tables
    assert tables["main"].rows() == [(0, 1, "b", "1")]


@pytest.mark.parametrize("name", ["\x1f", "a\x1f\x1f<😀>", ""])
def test_no_value_is_taken_for_the_end_of_a_cell(name):
    schema = schema_of(STUDY, ROOT + "FIELD,name,string")
    rows = [{"record_id": "1", "name": f"x{name}"}, {"record_id": "2", "name": f"{name}y"}]
    assert load(schema, *rows).tables["t"]["name"].to_list() == [f"x{name}", f"{name}y"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>secret</html>",
        b'{"error": "secret"}',
        b'["secret"]',
        b'[{"record_id": "", "name": "secret"}]',
        b'[{"record_id": "1", "name": ["secret"]}]',
        b'[{"record_id": "1", "name": "secret"},',
    ],
)
def test_a_bad_reply_is_refused_without_quoting_it(body):
    with pytest.raises(ValueError, match="reply") as raised:
        Decoder(schema_of(STUDY), ["record_id", "name"]).decode(body)
    assert "secret" not in str(raised.value)


def test_a_row_without_a_planned_column_is_refused_by_the_columns_name():
    with pytest.raises(MissingColumnError, match=r"^name$"):
        Decoder(schema_of(STUDY), ["record_id", "name"]).decode(b'[{"record_id": "secret"}]')
