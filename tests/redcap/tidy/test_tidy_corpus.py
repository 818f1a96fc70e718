"""Projects from real REDCap servers load in the tidy layout, with every value accounted for."""

from datetime import date, datetime, time, timedelta

import pytest

from tests.redcap.test_corpus_projects import (
    PLACE,
    PROJECT_FILES,
    RECORDED_REPLIES,
    export,
    read_csv,
    rebuilt,
)
from tests.support.standin import standin
from tests.support.sweeps import EXHAUSTIVE, only_exhaustive
from tests.support.tidy import load_project

KINDS = ["sqlite", "postgresql", "mysql"] if EXHAUSTIVE else ["sqlite"]


@pytest.mark.parametrize("name", PROJECT_FILES)
def test_project_files(shared, name, new_database):
    file = shared / "corpus" / "redcap-projects" / name / "project.xml"
    with standin(shared / "tools", f"--xml=study={file}") as study:
        check(study, new_database)


@pytest.mark.parametrize("name", RECORDED_REPLIES)
def test_recorded_replies(shared, name, redcap, new_database):
    folder = shared / "corpus" / "redcap-projects" / name
    check(redcap.serve(rebuilt(folder, read_csv(folder / "records.csv"))), new_database)


@only_exhaustive
def test_projects_of_redcap_etl(shared, new_database):
    files = sorted(shared.glob("corpus/redcap-etl/projects/*.xml"))
    assert files
    for file in files:
        with standin(shared / "tools", f"--xml=study={file}") as study:
            check(study, new_database)


def check(study, new_database):
    exported = export(study)
    for database in map(new_database, KINDS):
        load_project(study, database)
        assert lost_values(exported, database) == [], database.kind


def lost_values(exported, database):
    """Each value must be where the codebook says. Only an unopened form's zeros may be absent."""
    id_field = next(iter(exported[0]))
    described = database.table("redcap_fields") + database.table("redcap_choices")
    places = {row["column_name"]: row["table_name"] for row in described if row["column_name"]}
    places |= dict.fromkeys(database.columns("redcap_records")[1:], "redcap_records")
    fields = {row["column_name"]: row["field_name"] for row in described}
    minutes = {row["field_name"] for row in described if row.get("validation") == "time_mm_ss"}
    tables = {name: database.table(name) for name in set(places.values())}
    explained = set(database.rows("SELECT record_id, field_name, value FROM _etl_rejects"))
    missing = set(database.rows("SELECT record_id, field_name, code FROM redcap_missing"))
    explained |= missing | {(r, f"{name}___{code.lower()}", "1") for r, name, code in missing}
    branched = {row["field_name"] for row in described if row.get("branching_logic")}
    branched |= {name for _, name, _ in missing}

    def is_at(stored, row):
        event, instance = row.get(PLACE[0]), int(row.get(PLACE[2]) or 1)
        return (
            next(iter(stored.values())) == row[id_field]
            and stored.get(PLACE[0], event) == event
            and stored.get(PLACE[2], instance) == instance
        )

    lost, checked = [], 0
    for row in exported:
        own = {name: [r for r in rows if is_at(r, row)] for name, rows in tables.items()}
        for name, text in row.items():
            if name in (id_field, *PLACE) or text == "" or (row[id_field], name, text) in explained:
                continue
            found = [stored[name] for stored in own.get(places.get(name), ())]
            is_default = text == "0" and ("___" in name or name.endswith("_complete"))
            if is_default and (not found or (found == [None] and fields[name] in branched)):
                continue
            checked += 1
            if len(found) != 1 or not means("00:" * (name in minutes) + text, found[0]):
                lost.append((row[id_field], name, text, found))
    assert checked
    return lost


def means(text, value):
    """Whether the stored value is the exported text, in the column's type."""
    match value:
        case timedelta():
            return means(text, (datetime.min + value).time())
        case date() | time():
            return type(value).fromisoformat(text) == value
        case int() | float():
            return float(text.replace(",", ".")) == value
    return value == text or (":" in text and value == f"{text}:00")  # SQLite's times are text
