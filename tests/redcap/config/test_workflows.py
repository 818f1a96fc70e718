import json
import re

import pytest

from airflow_redcap_etl.core.errors import ConfigError
from airflow_redcap_etl.files import MAX_BYTES
from airflow_redcap_etl.formats.redcap.config import read_workflow, recognises


def test_precedence_is_included_global_task_override(read, basics, tmp_path):
    (tmp_path / "parts").mkdir()
    part = tmp_path / "parts" / "base.ini"
    part.write_text(f"[heading]\n{basics}batch_size = 1\ntable_prefix = a\nlog_file = etl.log")
    workflow = read(
        "batch_size = 2\ntable_prefix = b\ntime_limit = 1\n"
        "[one]\ntask_config_file = parts/base.ini\n"
        "[two]\ntask_config_file = parts/base.ini\ntable_prefix =\ntime_limit = 2\n",
        time_limit=9,
    )
    assert (workflow.name, workflow.includes) == ("study", (part,))
    assert [
        (t.name, t.number, t.batch_size, t.table_prefix, t.time_limit) for t in workflow.tasks
    ] == [
        ("one", 1, 2, "b", 9),
        ("two", 2, 2, "", 9),
    ]
    assert workflow.tasks[0].log_file == tmp_path / "etl.log"


def test_an_unknown_override_is_an_error(problems, basics):
    [problem] = problems(basics, batchsize=1)
    assert (problem.key, problem.fix) == ("overrides.batchsize", "Did you mean 'batch_size'?")


JSON_WORKFLOW = """{"workflow": {
  "global_properties": {"workflow_name": "Nightly", "db_connection": "SQLite:a.db"},
  "tasks": {
    "visits": {
      "task_config": {"redcap_api_url": "airflow://visits", "label_views": true},
      "transform_rules_source": 1,
      "transform_rules_text": [
        "TABLE,visit,visit_id,ROOT",
        "FIELD,weight,float"
      ],
      "batch_size": 10
    }
  }
}}"""


def test_a_json_workflow(read):
    workflow = read(JSON_WORKFLOW, "study.JSON")
    [task] = workflow.tasks
    assert (workflow.name, task.name, task.label_views) == ("Nightly", "visits", True)
    assert task.rules.read() == "TABLE,visit,visit_id,ROOT\nFIELD,weight,float"
    assert task.rules.first_line == 8


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("10", "-1", 11, "whole number"),
        ("10", "[10]", 11, "list or a map"),
        ("10", r'"\ud800"', 11, "not a character"),
        ('source": 1,', 'source": 1', 7, "not valid"),
        ('"tasks"', '"task"', 3, "Did you mean 'tasks'?"),
        ('{"workflow":', '{"extra": 1, "workflow":', 1, "beside 'workflow'"),
        ('"batch_size": 10', '"task_config_file": "a.ini"', 11, "task_config too"),
        ("10", "[" * 100_000, 11, "levels deep"),
        ("10", '{"a":' * 20 + "1" + "}" * 20, 11, "levels deep"),
        ("10", "[" + "0," * 200_000 + "0]", 11, "200,000 values"),
    ],
    ids=range(10),
)
def test_json_problems_have_lines(problems, old, new, line, said):
    found = problems(JSON_WORKFLOW.replace(old, new), "study.json")
    assert [problem.line for problem in found if said in str(problem)] == [line]


def test_every_problem_is_reported_once(problems, basics, tmp_path):
    (tmp_path / "part.ini").write_text("\nlabel_views = 2")
    found = problems(
        f"{basics}batch_size = x\n[a]\ntask_config_file = part.ini\n"
        "[b]\ntask_config_file = gone.ini\n[c]\nworkflow_name = w\n[timezone]\n"
    )
    assert [(problem.file.name, problem.line) for problem in found] == [
        *(("study.ini", line) for line in (5, 9, 11, 12)),
        ("part.ini", 2),
    ]


def test_a_repeated_section_replaces_the_first_with_a_warning(read, basics):
    workflow = read(f"{basics}[a]\nbatch_size = 1\n[a]\n")
    assert [task.batch_size for task in workflow.tasks] == [None]
    assert "line 5" in workflow.warnings[0].cause


def test_sql_files_alone_make_a_sql_only_task_and_are_read_late(read, tmp_path):
    [task] = read("db_connection = SQLite:a\npost_processing_sql_file = a.sql").tasks
    assert task.endpoint is None
    with pytest.raises(ConfigError, match=r"a\.sql: The file does not exist"):
        task.post_sql[0].read()
    (tmp_path / "a.sql").write_text("\ufeffSELECT 1")
    assert task.post_sql[0].read() == "SELECT 1"


def test_inline_sql_comes_before_the_file(task):
    sources = task("pre_processing_sql_file = a.sql\npre_processing_sql = 'SELECT 1'").pre_sql
    assert [(s.file.name, s.first_line) for s in sources] == [("study.ini", 6), ("a.sql", 1)]


def test_sql_needs_a_database(problems):
    [problem] = problems("db_connection = CSV:out\npre_processing_sql = x")
    assert "CSV" in problem.cause


def test_an_unset_token_variable_does_not_make_a_task_sql_only(read, problems, basics):
    config = basics + "pre_processing_sql = x\ndata_source_api_token = "
    [problem] = problems(config + "${NOT_SET_ANYWHERE}")
    assert problem.fix == "Set the environment variable NOT_SET_ANYWHERE."
    assert "loads nothing" in read(config).warnings[0].cause


@pytest.mark.parametrize("ending", ["\r\n", "\r", " \t\n"])
def test_files_as_people_save_them(read, basics, ending):
    clean = basics + "config_name = Étude\n"
    assert read("\ufeff" + clean.replace("\n", ending)) == read(clean)


@pytest.mark.parametrize(
    ("encoding", "said"), [("utf-16", "UTF-16"), ("cp1252", ":5: This line is not UTF-8")]
)
def test_other_encodings_are_named(problems, basics, tmp_path, encoding, said):
    [problem] = problems((basics + "config_name = Étude").encode(encoding))
    assert said in str(problem)
    assert recognises(tmp_path / "study.ini")


def test_capitalised_properties_are_recognised_and_corrected(problems, basics, tmp_path):
    assert "Did you mean 'db_connection'?" in [problem.fix for problem in problems(basics.upper())]
    assert recognises(tmp_path / "study.ini")


def test_limits(problems, basics):
    assert len(problems('a = \\"x\n' * 1000)) == 51
    assert "8 MB" in problems(basics + ";" * MAX_BYTES)[0].cause
    assert "100000 lines" in problems("x\n" * 100_001)[0].cause
    assert "no file" in problems("[a]\ntask_config_file = " + "x" * 300)[0].cause
    assert "1000 tasks" in problems("".join(f"[t{n}]\n" for n in range(1001)))[0].cause
    assert "1000 properties" in problems("".join(f"p{n}=1\n" for n in range(1001)))[0].cause


def test_the_original_tools_configs(shared, tmp_path):
    refused = {}
    cases = sorted((shared / "corpus/redcap-etl/cases").iterdir())
    for case in cases:
        folder = tmp_path / case.name
        folder.mkdir()
        for source in filter(lambda path: path.is_file(), case.iterdir()):
            text = re.sub("@TOKEN:.*?@", "A" * 32, source.read_text())
            text = text.replace("@URL@", "http://127.0.0.1/api/").replace("@DB@", "SQLite:a.db")
            (folder / source.name).write_text(text)
        [config] = folder.glob("config.*")
        assert recognises(config)
        assert not recognises(folder / "case.json")
        try:
            workflow = read_workflow(config, {})
        except ConfigError as error:
            assert json.loads((case / "case.json").read_text())["errors"]
            refused[case.name] = error.problems[0].key
        else:
            assert workflow.warnings == ()
            assert (workflow.name is not None) == case.name.startswith("workflow")
            assert all(task.rules.file.exists() for task in workflow.tasks if task.rules)
    assert len(cases) == 44
    assert refused == {
        "basic-demography-3": "redcap_api_url",
        "repeating-forms-combine-without-table": "autogen_non_repeating_fields_table",
    }
