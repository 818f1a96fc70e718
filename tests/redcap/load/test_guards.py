import json

import pytest

from tests.support.compare import contents
from tests.support.loads import load, refused, said
from tests.support.projects import field


def delete_most(study):
    for record in "123":
        study.delete_record(record)


def delete_visits(study):
    for record in "1234":
        for instance in (1, 2):
            study.delete_instance(record, "visit", instance)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (delete_most, "remove 3 of 4 records"),
        (delete_visits, "would empty 'visit'"),
        (lambda study: study.hide("name"), "would become blank: name"),
    ],
)
def test_a_load_that_shrinks_stops_unless_allowed(
    study, database, configure, incremental, loss, cause
):
    load(config := configure(study, database, settings={"incremental": incremental}))
    before = contents(database)
    loss(study)

    error = refused(config)
    assert cause in error
    assert "allow_shrink" in error
    assert contents(database) == before
    load(config, allow_shrink=True)
    assert contents(database) != before


def test_removing_half_is_allowed(study, sqlite, configure):
    load(config := configure(study, sqlite))
    study.delete_record("1")
    study.delete_record("2")
    assert load(config).rows["main"] == 2


def test_columns_withheld_from_the_start_are_a_warning(study, sqlite, configure):
    study.hide("name")
    config = configure(study, sqlite)
    assert "loaded as blank: name" in said(load(config))
    load(config)


def test_a_token_for_another_project_stops(study, sqlite, configure):
    load(config := configure(study, sqlite))
    study.project_id = 2
    assert "another project" in refused(config, allow_shrink=True)


def test_dictionary_changes_are_reported_and_recorded(study, sqlite, configure):
    load(config := configure(study, sqlite))
    study.set_field(field("phone", identifier=True))
    study.set_field(field("age"))
    study.set_field(field("arm", "radio", choices="1, Usual care | 2, Coaching | 3, Both"))
    study.delete_field("name")
    stop = {"on_schema_change": "stop"}

    assert "on_schema_change" in refused(config, settings=stop)
    assert "name" in sqlite.columns("main")
    result = load(config, settings=stop, accept_schema_change=True)
    assert "The new field 'phone' is flagged as an identifier" in said(result)
    assert json.loads(sqlite.rows("SELECT schema_changes FROM _etl_runs")[-1][0]) == [
        "retyped 'age' from text integer to text",
        "new choices in 'arm': 3",
        "added 'phone' (text)",
        "removed 'name'",
    ]
    assert "dictionary change" not in said(load(config, settings=stop))
