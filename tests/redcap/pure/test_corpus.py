"""REDCap-ETL's own test cases, from rules to frames, against the tables that it made of them."""

import csv
import json
import sys
from collections import Counter, defaultdict
from datetime import datetime

import pytest

from airflow_redcap_etl.core.errors import ConfigError
from airflow_redcap_etl.databases.capabilities import Storage
from airflow_redcap_etl.formats.redcap.config import read_workflow
from airflow_redcap_etl.formats.redcap.project import INSTANCE, INSTRUMENT, describe_project
from airflow_redcap_etl.formats.redcap.rules import generate_rules, parse_rules
from airflow_redcap_etl.formats.redcap.schema import build_schema, merge_schemas
from airflow_redcap_etl.formats.redcap.transform import Decoder, transform

URL = "https://redcap.test/api/"
SQL_TYPES = {"int": "int", "auto": "integer", "text": "text"}
# Configs that are refused, SQL that changes the tables, and codes that REDCap-ETL mangles.
LEFT_OUT = {
    "basic-demography-3",
    "repeating-forms-combine-without-table",
    "visits",
    "visits-missing-suffix",
    "workflow-basic-demography-sql",
    "workflow-basic-demography-sql-if-not-exists",
    "workflow-sql-only",
    "multiple-choice",
}
# REDCap-ETL leaves these out, so that its rows cannot be told apart.
ADDED_COLUMNS = {
    ("repeating-events-extended", "weight_2_suffixes"): [INSTANCE],
    ("repeating-events-extended", "weight_all_suffixes"): [INSTRUMENT, INSTANCE],
}
REFUSED = {
    "visits-empty-rules": "Found no transformation rules",
    "workflow-error1": "'height' .* has type varchar, but float",
}


class Corpus:
    def __init__(self, shared):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(shared / "tools")
            patch.setattr(sys, "dont_write_bytecode", True)
            from redcap_standin import api, load_manifest, token_for
        self.api = api
        self.cases = shared / "corpus" / "redcap-etl" / "cases"
        projects = load_manifest(self.cases.parent / "projects" / "manifest.json")
        self.projects = {token_for(project.name): project for project in projects}

    def tasks(self, case, folder):
        folder.mkdir()
        for source in filter(lambda path: path.is_file(), (self.cases / case).iterdir()):
            text = source.read_text().replace("@URL@", URL).replace("@DB@", "SQLite:etl.db")
            for token, project in self.projects.items():
                text = text.replace(f"@TOKEN:{project.name}@", token)
            (folder / source.name).write_text(text)
        return read_workflow(next(folder.glob("config.*")), {}).tasks

    def call(self, task, content, **more):
        pairs = {"token": task.endpoint.token, "content": content, "format": "json"} | more
        return self.api.respond(self.projects, self.api.Params(pairs.items())).body

    def schema(self, task):
        info = json.loads(self.call(task, "project"))
        mapping = self.call(task, "formEventMapping") if info["is_longitudinal"] else "[]"
        project = describe_project(
            info=info,
            metadata=json.loads(self.call(task, "metadata")),
            instruments=json.loads(self.call(task, "instrument")),
            field_names=json.loads(self.call(task, "exportFieldNames")),
            form_events=json.loads(mapping),
            xml=self.call(task, "project_xml", returnMetadataOnly="1"),
        )
        text = task.rules.read() if task.rules else generate_rules(project, task.autogen)
        return build_schema(task, project, parse_rules(text, task.path), "@URL@")

    def frames(self, task, schema):
        logic = task.extract_filter_logic or ""
        listed = json.loads(self.call(task, "record", fields=schema.record_id, filterLogic=logic))
        body = self.call(
            task,
            "record",
            records=",".join(row[schema.record_id] for row in listed),
            fields=",".join(schema.request.fields),
            forms=",".join(schema.request.forms),
            exportSurveyFields="1",
            exportDataAccessGroups="1",
        )
        page = Decoder(schema, list(json.loads(body)[0])).decode(body)
        return transform(schema, [page], Storage()).tables

    def load(self, case, folder):
        """The merged schema, and the rows of its tables and views."""
        tasks = self.tasks(case, folder)
        schemas = [self.schema(task) for task in tasks]
        merged = merge_schemas(schemas)
        rows = defaultdict(list)
        for task, schema in zip(tasks, schemas, strict=True):
            offsets = {plan.name: len(rows[plan.name]) + 1 for plan in schema.plans}
            frames = self.frames(task, schema)
            for table in (plan.table for plan in schema.plans):
                for row in frames[table.name].to_dicts():
                    row[table.key] += offsets[table.name]
                    if table.parent:
                        row[table.link] += offsets[table.parent]
                    rows[table.name].append(row)
        for system in system_tables(merged):
            names = system.table.names
            rows[system.table.name] = [dict(zip(names, row, strict=True)) for row in system.rows]
        for view in merged.views:
            rows[view.name] = [
                {column.name: shown(column, row) for column in view.columns}
                for row in rows[view.table]
            ]
        return merged, rows


def system_tables(merged):
    return filter(None, (merged.project_info, merged.metadata, merged.lookup))


def shown(column, row):
    value = row.get(column.name)
    if column.labels is None:
        return value
    return next((label.text for label in column.labels if label.code == value), column.otherwise)


def comparable(value, sql_type):
    if value in (None, ""):
        return ""
    if sql_type.startswith("char"):  # PostgreSQL pads it
        return value.rstrip()
    if sql_type == "float":
        return float(value)
    return (
        datetime.fromisoformat(value).replace(tzinfo=None) if sql_type == "datetime" else str(value)
    )


def sql_type(column):
    return SQL_TYPES.get(column.type, column.type) + (f"({column.size})" if column.size else "")


@pytest.fixture(scope="module")
def corpus(shared):
    return Corpus(shared)


def check_case(corpus, case, folder):
    merged, rows = corpus.load(case, folder)
    expected = corpus.cases / case / "expected"
    layouts = json.loads((expected / "schema.json").read_text())["sqlite"]
    assert set(rows) == set(layouts), case
    for table in (*merged.tables, *(system.table for system in system_tables(merged))):
        columns = [(each["name"], each["type"].lower()) for each in layouts[table.name]["columns"]]
        added = ADDED_COLUMNS.get((case, table.name), ())
        assert set(added) <= set(table.names)
        ours = [(each.name, sql_type(each)) for each in table.columns if each.name not in added]
        assert ours == columns, case
    for view in merged.views:
        names = [each["name"] for each in layouts[view.name]["columns"]]
        assert [column.name for column in view.columns] == names, case
    for name, layout in layouts.items():
        types = {each["name"]: each["type"].lower() for each in layout["columns"]}
        with (expected / f"{name}.csv").open(newline="") as file:
            found, wanted = (
                Counter(tuple(comparable(row.get(n), t) for n, t in types.items()) for row in each)
                for each in (rows[name], csv.DictReader(file))
            )
        assert found == wanted, (case, name)


def test_every_case_gives_the_same_columns_rows_and_keys(corpus, tmp_path):
    cases = sorted({path.name for path in corpus.cases.iterdir()} - LEFT_OUT - set(REFUSED))
    assert len(cases) >= 30
    for case in cases:
        check_case(corpus, case, tmp_path / case)


@pytest.mark.parametrize(("case", "message"), REFUSED.items())
def test_faulty_cases_are_refused(corpus, tmp_path, case, message):
    with pytest.raises(ConfigError, match=message):
        corpus.load(case, tmp_path / case)
