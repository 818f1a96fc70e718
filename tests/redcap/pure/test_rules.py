import csv
import io
import random
import subprocess
import sys

import pytest

from airflow_redcap_etl.formats.redcap.config import Autogen
from airflow_redcap_etl.formats.redcap.rules import FieldRule, generate_rules, parse_rules
from tests.redcap.pure.designs import RULES_FILE, design, field

ROOT = "TABLE,people,people_id,ROOT\n"
SHEET = [
    ["# People, and their visits", "", "", ""],
    ["TABLE", "people", "people_id", "ROOT"],
    ["FIELD", "dob", "date", "born"],
    ["", "", "", ""],
    ["TABLE", "labs", "people", "EVENTS:1;2 & REPEATING_EVENTS:1;2"],
    ["FIELD", "lab", "varchar(9)", ""],
]


def saved(**dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(SHEET)
    return text.getvalue()


def test_rules_are_read():
    rules = parse_rules(saved(), RULES_FILE, first_line=11)
    people, labs = rules.tables
    assert rules.problems == ()
    assert (people.key, people.parent, people.rows_types) == ("people_id", None, ("ROOT",))
    assert people.fields == [FieldRule(13, "dob", "date", None, "born")]
    assert (labs.key, labs.parent, labs.suffixes) == ("labs_id", "people", ("1", "2"))
    assert labs.rows_types == ("EVENTS", "REPEATING_EVENTS")
    assert labs.fields == [FieldRule(16, "lab", "varchar", 9, "lab")]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + saved(),
        saved(lineterminator="\r"),
        saved(lineterminator=",,,\n"),
        saved(quoting=csv.QUOTE_ALL),
        saved(delimiter=";"),
        saved(delimiter=";").replace('"', ""),
        saved(delimiter="\t"),
        saved().replace(",", " ,\t"),
        saved().replace(",", ",\xa0"),
        "".join(f'"{",".join(cells)}"\n' for cells in SHEET),
    ],
)
def test_spreadsheets_and_typists_give_the_same_rules(text):
    assert parse_rules(text, RULES_FILE) == parse_rules(saved(), RULES_FILE)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("TABLE,visits,people", "rows type is missing"),
        ("TABLE,,people,EVENTS", "name is missing"),
        ("TABLE,visits,people,EVENT", "Did you mean 'EVENTS'?"),
        ("TABLE,visits,people,EVENTS;;", "Unrecognized rows type"),
        ("TABLE,visits,people,EVENTS:a;b&REPEATING_EVENTS", "different suffixes"),
        ("TABLE,visits,people,ROOT&EVENTS", "ROOT cannot be joined"),
        ("TABLE,visits,people,;a", "first suffix is blank"),
        ("TABLE,visits,later,EVENTS\nTABLE,later,id,ROOT", "'later' is not defined above"),
        ("TABLE,visits,visits,EVENTS", "'visits' is not defined above"),
        ("TABLE,people,id,ROOT", "already defined on line 1"),
        ("table,visits,people,a;b", "looks like a table's line"),
        ("TBL,visits,people,EVENTS", "looks like a table's line"),
        ("TABLE,visits,people," + "a;" * 1001, "1002 suffixes"),
        ("FIELD,name,varchar", "needs a size"),
        ("x" * 20_000, "too long"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_name_their_line_and_come_once(line, message):
    (problem,) = parse_rules(f"{ROOT}{line}\nFIELD,x,int", RULES_FILE).problems
    assert (problem.file, problem.line, problem.is_warning) == (RULES_FILE, 2, False)
    assert message in str(problem)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Nothing\n", "Found no transformation rules"),
        (f"FIELD,x,int\n{ROOT}", "before any TABLE"),
    ],
)
def test_fields_need_a_table(text, message):
    (problem,) = parse_rules(text, RULES_FILE).problems
    assert not problem.is_warning
    assert message in problem.cause


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("IELD,y,int", "Did you mean 'FIELD'?"),
        ("Found 18 user-defined fields in REDCap.", "Unrecognized rule type"),
        ("FIELD,y", "type is missing"),
        ("FIELD,y,Int", "Did you mean 'int'?"),
        ("FIELD,y,auto_increment", "Invalid field type"),
    ],
)
def test_other_faulty_lines_are_skipped_with_a_warning(line, message):
    rules = parse_rules(f"{ROOT}{line}\nFIELD,x,int", RULES_FILE)
    (problem,) = rules.problems
    assert problem.is_warning
    assert message in str(problem)
    assert [rule.field for rule in rules.tables[0].fields] == ["x"]


def test_names_lose_odd_characters_with_a_warning():
    rules = parse_rules("TABLE,my table,id,ROOT", RULES_FILE)
    assert rules.tables[0].name == "mytable"
    assert "is read as 'mytable'" in rules.problems[0].cause


def test_a_stem_loses_a_suffix_only_without_a_fourth_value():
    rules = parse_rules(f"{ROOT}TABLE,t,people,_a;_b\nFIELD,x_b,int\nFIELD,y_b,int,", None)
    assert [rule.column for rule in rules.tables[1].fields] == ["x", "y_b"]


def test_reading_rules_imports_no_data_library():
    code = "import sys, airflow_redcap_etl.formats.redcap.schema; sys.exit('polars' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("given", "rule_type"),
    [
        (field("x", validation="integer", limits=("0", "99")), "int"),
        (field("x", validation="integer", limits=("0", "2147483648")), "varchar(255)"),
        (field("x", validation="integer", limits=("0", "[age]")), "varchar(255)"),
        (field("x", "slider", validation="number"), "int"),
        (field("x", validation="number_1dp_comma_decimal"), "float"),
        (field("x", "truefalse"), "int"),
        (field("x", validation="date_dmy"), "date"),
        (field("x", validation="datetime_seconds_mdy"), "datetime"),
        (field("x", "calc"), "string"),
        (field("x", validation="mrn_8d"), "string"),
    ],
)
def test_generated_types(given, rule_type):
    text = generate_rules(design(given), Autogen())
    assert text == f"TABLE,main,main_id,ROOT\nFIELD,x,{rule_type}\n\n"


def test_a_repeating_first_form_gets_a_root_above_it():
    text = generate_rules(design(field("x"), repeating=["main"]), Autogen(include_dag_fields=True))
    assert text.split() == [
        "TABLE,main_root,main_root_id,ROOT",
        "FIELD,redcap_data_access_group,varchar(255)",
        "TABLE,main,main_root,REPEATING_INSTRUMENTS",
        "FIELD,redcap_data_access_group,varchar(255)",
        "FIELD,x,string",
    ]


def test_a_combined_table_has_the_shared_columns_once_and_a_key_of_its_own():
    project = design(field("x", form="b"), surveys=["main", "b"], record_id="study_id")
    autogen = Autogen(
        non_repeating_fields_table="Study", include_survey_fields=True, include_dag_fields=True
    )
    assert generate_rules(project, autogen).split() == [
        "TABLE,Study,study_row_id,ROOT",
        "FIELD,redcap_survey_identifier,varchar(255)",
        "FIELD,main_timestamp,datetime",
        "FIELD,redcap_data_access_group,varchar(255)",
        "FIELD,b_timestamp,datetime",
        "FIELD,x,string",
    ]


def test_any_rules_come_back_however_they_are_saved_and_damage_names_a_line():
    chance = random.Random(1)
    rows_types = ["EVENTS", "REPEATING_INSTRUMENTS", "EVENTS & REPEATING_EVENTS", "_a;_b"]
    for _ in range(200):
        rows, expected = [], {}
        for table in (f"t{number}" for number in range(chance.randint(1, 4))):
            parent = chance.choice([None, *expected])
            rows.append(["TABLE", table, parent or "id", chance.choice(rows_types)])
            rows[-1][3] = rows[-1][3] if parent else "ROOT"
            types = chance.choices(["int", "date", "string", "radio"], k=chance.randrange(4))
            fields = [
                (f"f{n}", kind, chance.choice([f"f{n}", "c"])) for n, kind in enumerate(types)
            ]
            rows += [["FIELD", *each] for each in fields] + chance.choice([[], [[""]], [["# a"]]])
            expected[table] = (parent, fields)
        text = io.StringIO()
        csv.writer(
            text,
            delimiter=chance.choice(",;\t"),
            quoting=chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
            lineterminator=chance.choice(["\n", "\r\n", "\r"]),
        ).writerows(row + [""] * chance.randrange(3) for row in rows)
        rules = parse_rules(sound := text.getvalue(), None)
        assert not rules.problems
        assert expected == {
            table.name: (table.parent, [(f.field, f.type, f.column) for f in table.fields])
            for table in rules.tables
        }
        at = chance.randrange(len(sound))
        damaged = sound[:at] + chance.choice('",;:&(\0é') + sound[at + 1 :]
        for problem in parse_rules(damaged, None).problems:
            assert problem.line or "no transformation rules" in problem.cause
