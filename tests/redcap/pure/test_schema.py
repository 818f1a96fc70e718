from pathlib import Path

import msgspec
import pytest

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.errors import ConfigError
from airflow_redcap_etl.databases.views import Label
from airflow_redcap_etl.formats.redcap.config import Autogen, TaskConfig
from airflow_redcap_etl.formats.redcap.declared import Column
from airflow_redcap_etl.formats.redcap.project import describe_project
from airflow_redcap_etl.formats.redcap.rules import generate_rules, parse_rules
from airflow_redcap_etl.formats.redcap.schema import (
    MergedSchema,
    Request,
    build_schema,
    merge_schemas,
    widened,
)
from tests.redcap.pure.designs import design, field, load, replies, row, schema_of

ROOT = "TABLE,t,id,ROOT\n"
INSTANCE_RULE = "FIELD,redcap_repeat_instance,int"
PROJECT = design(
    field("x"),
    field("y"),
    field("r", "radio", choices="A, Léft | b, Right"),
    field("r_label"),
    field("s1", "radio", choices="1, Low"),
    field("s2", "radio", choices="1, Small | 2, Very large"),
    field("c", "checkbox", choices="1, One"),
)


def merged(*rules, **properties):
    schemas = [
        schema_of(PROJECT, text, name=f"task{number}", number=number, **properties)
        for number, text in enumerate(rules, 1)
    ]
    return msgspec.json.decode(msgspec.json.encode(merge_schemas(schemas)), type=MergedSchema)


@pytest.mark.parametrize(
    ("choices", "column"),
    [
        ("-1, A | 01, B", Column("r", "int")),
        ("1a, A | 1b, B", Column("r", "varchar", 2)),
        ("1, A | 01, B", Column("r", "varchar", 2)),
        ("0-1, A | 1.2, B", Column("r", "varchar", 3)),
        ("1234567890, A", Column("r", "varchar", 10)),
    ],
)
def test_a_choice_is_an_int_only_if_its_codes_are_distinct_integers(choices, column):
    assert (
        schema_of(design(field("r", "radio", choices=choices))).plans[0].table.columns[3] == column
    )


def test_a_field_named_like_a_key_is_kept_beside_it():
    project = design(
        field("visit_id", form="visit"), field("main_id", form="visit"), repeating=["visit"]
    )
    schema = schema_of(project)
    result = load(schema, row("1", "", "visit", 1, visit_id="V7", main_id="M3"))
    names = ["visit_id", "main_id", "visit_id_field", "main_id_field"]
    assert result.tables["visit"].select(names).rows() == [(0, 0, "V7", "M3")]
    assert "field 'visit_id' is stored as 'visit_id_field'" in schema.warnings[0]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("TABLE,t,Record_ID,ROOT", "rules.txt:1: .* named like the record id field"),
        (ROOT + "TABLE,record,t,EVENTS", "rules.txt:2: .* named like the record id field"),
        (ROOT + "FIELD,x,int\nFIELD,y,int,X", "rules.txt:3: .* already has a column 'X'"),
        (ROOT + "FIELD,r,radio\nFIELD,r_label,string", "'r_label', made for field 'r'"),
        (ROOT + "TABLE,T,id,ROOT", "table 'T' is named like the table 't'"),
        (ROOT + "FIELD,r,radio\nTABLE,t_label_view,id,ROOT", "like the label view"),
        ("TABLE,ETL_LOG,id,ROOT", "like the log table"),
        ("TABLE,redcap_metadata,id,ROOT", "like the metadata table"),
        ("TABLE,_etl_runs,id,ROOT", "reserved"),
    ],
)
def test_name_clashes(rules, message):
    with pytest.raises(ConfigError, match=message):
        schema_of(PROJECT, rules, label_views=True)


def test_labels_need_a_text_type():
    with pytest.raises(ConfigError, match="generated_label_type: Labels are text"):
        schema_of(PROJECT, ROOT, generated_label_type=Column("", "int"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("FIELD,r_labl,int", "not found in REDCap: 'r_labl'. The line is skipped. Did you mean"),
        ("FIELD,r,dropdown", "is of type radio, not dropdown"),
        ("FIELD,c,int", "is of type checkbox, not int"),
        ("FIELD,x,int", "repeats line 2"),
    ],
)
def test_rules_that_do_not_fit_the_project_are_skipped(line, message):
    schema = schema_of(PROJECT, f"{ROOT}FIELD,x,int\n{line}")
    assert schema.plans[0].table.names == ["id", "redcap_data_source", "record_id", "x"]
    (warning,) = schema.warnings
    assert warning.startswith("rules.txt:3: ")
    assert message in warning


def test_only_the_checkbox_codes_that_redcap_does_not_export_are_skipped():
    given = replies(field("c", "checkbox", choices="1, A | 2, B | 3, C"))
    del given["field_names"][1]
    schema = schema_of(describe_project(**given), label_field_suffix="")
    assert schema.plans[0].table.names[3:] == ["c___1", "c___3"]
    assert "does not export c___2" in schema.warnings[0]


def test_a_checkbox_stem_may_end_in_an_underscore():
    project = design(*(field(f"c_{n}", "checkbox", choices="1, A | 2, B") for n in (1, 2)))
    schema = schema_of(project, ROOT + "TABLE,u,t,1;2\nFIELD,c_,checkbox", label_field_suffix="")
    assert schema.plans[1].table.names[-2:] == ["c____1", "c____2"]


def test_a_fault_in_generated_rules_names_the_config_and_the_way_out():
    project = design(field("main_id"), field("main_id_field"))
    rules = parse_rules(generate_rules(project, Autogen()), None)
    with pytest.raises(
        ConfigError, match=r"^study.ini: Table 'main' already .* 'redcap-etl rules'"
    ):
        build_schema(TaskConfig(path=Path("study.ini")), project, rules, "")


def test_notes_count_the_fields():
    assert schema_of(PROJECT, ROOT + "FIELD,x,int\nTABLE,u,t,1;2\nFIELD,s,radio").notes == (
        "Found 7 user-defined fields in REDCap.",
        "Found 4 unmapped user-defined fields in REDCap.",
        "Unmapped fields: y, r, r_label, c___1",
    )


def test_events_joined_to_repeats_with_suffixes_have_their_instance_numbers():
    project = design(field("x1"), events={"e": ["main"]}, repeating=[("e", "")])
    rules = ROOT + "TABLE,u,t,EVENTS:1 & REPEATING_EVENTS:1\nFIELD,x,int\n"
    plain, asked = schema_of(project, rules), schema_of(project, rules + INSTANCE_RULE)
    assert [plan.table for plan in plain.plans] == [plan.table for plan in asked.plans]
    assert plain.warnings == asked.warnings == ()
    rows = load(plain, row("1", "e", "", 1, x1="5"), row("1", "e", "", 3, x1="6")).tables["u"]
    assert rows[:, 5:].rows() == [(1, "1", 5), (3, "1", 6)]
    assert rows.columns[5:] == ["redcap_repeat_instance", "redcap_suffix", "x"]


def test_each_suffix_has_its_own_labels():
    rules = ROOT + "TABLE,u,t,EVENTS:0;1;2\nFIELD,s,radio"
    schema = schema_of(PROJECT, rules, label_views=True, create_lookup_table=True)
    rows = load(schema, row("1", s1="1", s2="1")).tables["u"]
    assert rows.select("redcap_suffix", "s_label").rows() == [("1", "Low"), ("2", "Small")]
    assert schema.plans[1].table.columns[-1] == Column("s_label", "varchar", 10)
    whole = merge_schemas([schema])
    assert whole.views[0].columns[-1].labels == (
        Label(1, "Low", ("redcap_suffix", "1")),
        Label(1, "Small", ("redcap_suffix", "2")),
        Label(2, "Very large", ("redcap_suffix", "2")),
    )
    assert [each[3:] for each in whole.lookup.rows] == [
        ["1", "Low"],
        ["1", "Small"],
        ["2", "Very large"],
    ]


def test_views_use_exact_codes_of_the_merged_type():
    rules = ROOT + "FIELD,r,radio\nFIELD,s1,radio\nFIELD,c,checkbox"
    (view,) = merged(rules, ROOT + "FIELD,s1,string", label_views=True).views
    assert [(column.labels, column.otherwise) for column in view.columns[3:]] == [
        ((Label("A", "Léft"), Label("b", "Right")), None),
        ((Label("1", "Low"),), None),
        ((Label(1, "One"),), "0"),
    ]


def test_tables_merge_at_every_depth_and_the_lookup_keeps_every_tasks_codes():
    child = ROOT + "TABLE,u,t,EVENTS\n"
    whole = merged(
        child + "FIELD,r,radio",
        child + "FIELD,s1,radio\nTABLE,a,u,EVENTS\nFIELD,c,checkbox",
        create_lookup_table=True,
        label_field_suffix="",
    )
    assert [(table.name, table.names[4:]) for table in whole.tables] == [
        ("t", []),
        ("u", ["r", "s1"]),
        ("a", ["c___1"]),
    ]
    assert whole.lookup.rows == [
        [1, "a", "c", "1", "One"],
        [2, "u", "r", "A", "Léft"],
        [3, "u", "r", "b", "Right"],
        [4, "u", "s1", "1", "Low"],
    ]
    assert [each[0] for each in whole.project_info.rows] == [1, 2]


@pytest.mark.parametrize(
    ("first", "second", "column"),
    [
        ("char(9)", "varchar(4)", Column("x", "varchar", 9)),
        ("char(4)", "char(9)", Column("x", "char", 9)),
        ("date", "string", Column("x", "text")),
        ("int", "float", Column("x", "float")),
    ],
)
def test_types_merge(first, second, column):
    assert (
        merged(f"{ROOT}FIELD,x,{first}", f"{ROOT}FIELD,x,{second}").tables[0].columns[3] == column
    )


def test_a_task_may_fill_a_column_that_another_widens():
    narrow, wide = (schema_of(PROJECT, f"{ROOT}FIELD,x,varchar({size})") for size in (2, 9))
    result = load(widened(narrow, merge_schemas([narrow, wide])), row("1", x="longer"))
    assert result.tables["t"]["x"].to_list() == ["longer"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (ROOT + "FIELD,x,date", "has type date, but int in task 'task1'"),
        (ROOT + "FIELD,x,int,X", "is spelled 'x'"),
        (ROOT + "FIELD,s2,radio,s1", "other codes or labels"),
        (ROOT + "FIELD,x,int,s1", "is a plain value, but a multiple choice"),
        ("TABLE,t,key,ROOT", "has key 'key', but 'id'"),
        ("TABLE,p,id,ROOT\nTABLE,t,p,EVENTS", "has rows type 'EVENTS', but 'ROOT'"),
        ("TABLE,T,id,ROOT", "named like the table 't'"),
    ],
)
def test_tasks_that_disagree(second, message):
    with pytest.raises(ConfigError, match=rf"\[task2\]: .*{message}"):
        merged(ROOT + "FIELD,x,int\nFIELD,s1,radio", second)


def test_tasks_must_agree_on_the_system_tables():
    with pytest.raises(ConfigError, match="redcap_metadata_table is 'other'"):
        merge_schemas([schema_of(PROJECT, ROOT, redcap_metadata_table=n) for n in ("m", "other")])


WIDE = design(
    *(field(f"f{form}_{n}", form=f"form{form}") for form in range(30) for n in range(40)),
    field("c", "checkbox", "boxes", choices="1, One"),
    field("other", form="boxes"),
    repeating=["form9"],
    surveys=["form2"],
)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("FIELD,f1_1,int", Request(("record_id", "f1_1"))),
        ("FIELD,c,checkbox", Request(("record_id", "c"))),
        ("FIELD,c___1,string", Request(("record_id",), ("boxes",))),
        (
            "FIELD,c,checkbox\nTABLE,u,t,EVENTS\nFIELD,f1_1,int",
            Request(("record_id", "f1_1"), ("boxes",)),
        ),
        ("FIELD,form2_timestamp,datetime", Request(("record_id",), ("form2",))),
        ("FIELD,redcap_survey_identifier,string", Request()),
        ("TABLE,u,t,1;2\nFIELD,f1_,int", Request()),
        ("TABLE,u,t,EVENTS:1;2\nFIELD,f1_,int", Request(("record_id", "f1_1", "f1_2"))),
        ("TABLE,u,t,EVENTS", Request()),
    ],
)
def test_requests_are_narrowed_only_where_that_is_safe(rules, expected):
    assert schema_of(WIDE, ROOT + rules).request == expected


def test_csv_files_tell_a_blank_checkbox_from_0_so_its_whole_form_is_asked_for():
    schema = schema_of(
        WIDE, ROOT + "FIELD,c,checkbox", destination=Address(kind="csv", database=".")
    )
    assert schema.request == Request(("record_id",), ("boxes",))


def test_long_requests_name_whole_forms_and_nearly_full_ones_nothing():
    lines = (f"FIELD,f{form}_{n},int" for form in range(30) for n in range(20))
    request = schema_of(WIDE, ROOT + "\n".join(lines)).request
    assert (len(request.fields), len(request.forms)) == (381, 11)
    assert schema_of(WIDE).request == Request()
