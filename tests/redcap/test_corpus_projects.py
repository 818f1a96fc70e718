"""Projects from real REDCap servers load with every exported value accounted for."""

import csv
import json
from collections import defaultdict
from datetime import date, datetime

import httpx
import pytest

from tests.support.configs import write_task
from tests.support.loads import load
from tests.support.projects import project
from tests.support.standin import standin

PROJECT_FILES = [
    "decimal-comma-and-dot",
    "multiline-notes",
    "record-in-three-arms",
    "survey-timestamps",
    "two-arm-longitudinal",
    "validation-types",
    "values-before-validation",
]
RECORDED_REPLIES = ["field-types", "repeating-event", "restricted-export-rights"]
PLACE = ["redcap_event_name", "redcap_repeat_instrument", "redcap_repeat_instance"]
EVERY_FIELD = {
    f"autogen_include_{kind}_fields": True for kind in ("complete", "dag", "file", "survey")
}


@pytest.fixture
def projects(shared):
    return shared / "corpus" / "redcap-projects"


def test_no_project_is_left_out(projects):
    names = [folder.name for folder in projects.iterdir() if folder.is_dir()]
    assert sorted(names) == sorted(PROJECT_FILES + RECORDED_REPLIES)


@pytest.mark.parametrize("name", PROJECT_FILES)
def test_project_files(shared, projects, name, database, tmp_path):
    with standin(shared / "tools", f"--xml=study={projects / name / 'project.xml'}") as study:
        exported = export(study)
        load(write_task(tmp_path / "study.ini", study, database, **EVERY_FIELD))
    assert lost_values(exported, database) == []


@pytest.mark.parametrize("name", RECORDED_REPLIES)
def test_recorded_replies(projects, name, redcap, database, tmp_path):
    recorded = read_csv(projects / name / "records.csv")
    study = redcap.serve(rebuilt(projects / name, recorded))
    assert [{name: str(value) for name, value in row.items()} for row in export(study)] == recorded
    load(write_task(tmp_path / "study.ini", study, database, **EVERY_FIELD))
    assert lost_values(recorded, database) == []


def export(study):
    form = {"token": study.token, "content": "record", "format": "json"}
    form |= {"exportSurveyFields": "true", "exportDataAccessGroups": "true"}
    return httpx.post(study.url, data=form).raise_for_status().json()


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def rebuilt(folder, rows):
    """A project that exports these rows."""
    fields = json.loads((folder / "metadata.json").read_bytes())
    events = defaultdict(list)
    for mapping in folder.glob("form-event-mapping.csv"):
        for pair in read_csv(mapping):
            events[pair["unique_event_name"]].append(pair["form"])
    repeats = {place_of(row)[:2] for row in rows if row.get("redcap_repeat_instance")}
    study = project(
        *fields,
        id_field=fields[0]["field_name"],
        events=dict(events),
        repeating_forms=[form if not event else (event, form) for event, form in repeats if form],
        repeating_events=tuple(event for event, form in repeats if not form),
        surveys=tuple(f["form_name"] for f in fields if f"{f['form_name']}_timestamp" in rows[0]),
        records=[{name: value for name, value in row.items() if value} for row in rows],
    )
    study.hide(*(column.field for column in study.columns() if column.name not in rows[0]))
    return study


def place_of(row):
    return tuple(str(row.get(name) or "") for name in PLACE)


def lost_values(exported, database):
    id_field = next(iter(exported[0]))
    stored = defaultdict(list)
    for table in database.tables():
        if not table.startswith("_etl_") and id_field in database.columns(table):
            for row in database.table(table):
                for name, value in row.items():
                    stored[row[id_field], place_of(row), name].append(value)
    rejected = set(database.rows("SELECT record_id, field_name, value FROM _etl_rejects"))
    cells = [
        (row[id_field], place_of(row), name, text)
        for row in exported
        for name, text in row.items()
        if name not in (id_field, *PLACE) and text not in ("", "[not completed]")
    ]
    assert cells
    return [
        (record, place, name, text)
        for record, place, name, text in cells
        if not any(means(text, value) for value in stored[record, place, name])
        and (record, name, text) not in rejected
    ]


def means(text, value):
    """Whether the stored value is the exported text, in the column's type."""
    match value:
        case datetime():
            return datetime.fromisoformat(text) == value.replace(tzinfo=None)
        case date():
            return date.fromisoformat(text) == value
        case int() | float():
            return float(text.replace(",", ".")) == value
    return text == value
