from zoneinfo import ZoneInfo

from tests.support.loads import clinic, load, mode, names, said

MARCH = {"start": "2024-03-01", "end": "2024-04-01"}


def cutoff(database):
    return database.rows("SELECT cutoff FROM _etl_state")[0][0]


def test_a_backfill_merges_its_interval_and_nothing_else(study, database, configure):
    load(config := configure(study, database))
    before = cutoff(database)
    study.save("1", {"name": "march"}, at="2024-03-15 12:00")
    study.save("2", {"name": "may"}, at="2024-05-15 12:00")
    study.save("9", {"name": "added"}, at="2024-03-31 23:59")
    study.delete_record("3")
    result = load(config, **MARCH)

    assert mode(result) == "backfill"
    assert result.results["start"]["new_cutoff"] == "2024-04-01T00:00:00+00:00"
    assert names(database) == {"1": "march", "2": "n2", "3": "n3", "4": "n4", "9": "added"}
    assert cutoff(database) == before


def test_backfills_can_begin_the_tables_but_set_no_cutoff(study, database, configure):
    config = configure(study, database, settings={"incremental": True})
    study.save("1", {"name": "march"}, at="2024-03-15 12:00")
    study.save("2", {"name": "may"}, at="2024-05-15 12:00")
    load(config, **MARCH)
    load(config, start="2024-05-01", end="2024-06-01")
    load(config, start="2024-07-01", end="2024-08-01")

    assert names(database) == {"1": "march", "2": "may"}
    assert cutoff(database) is None
    assert mode(load(config)) == "full"


def test_named_records_are_reloaded(study, sqlite, configure):
    load(config := configure(study, sqlite))
    before = cutoff(sqlite)
    for record in "123":
        study.save(record, {"name": "new"})
    result = load(config, records="1,3,404")

    assert names(sqlite) == {"1": "new", "2": "n2", "3": "new", "4": "n4"}
    assert "1 of the named records is not in the project" in said(result)
    assert "404" not in said(result).replace(study.url, "").replace(sqlite.name, "")
    assert cutoff(sqlite) == before


def test_a_backfill_that_cannot_merge_loads_in_full_and_leaves_the_cutoff(study, sqlite, configure):
    load(configure(study, sqlite))
    before = cutoff(sqlite)
    result = load(configure(study, sqlite, autogen_include_complete_fields=1), **MARCH)

    assert (mode(result), len(names(sqlite)), cutoff(sqlite)) == ("full", 4, before)


def test_the_repeated_hour_of_a_clock_change_loses_nothing(redcap, sqlite, configure):
    study = redcap.serve(clinic(timezone=ZoneInfo("America/Chicago")))
    load(config := configure(study, sqlite, settings={"redcap_timezone": "America/Chicago"}))
    load(config, start="2024-11-03T06:50:00Z", end="2024-11-03T07:10:00Z")  # 01:50 to 01:10

    (asked,) = (request for request in redcap.requests if "dateRangeBegin" in request.params)
    assert asked.params["dateRangeBegin"] == "2024-11-03 00:50:00"
    assert asked.params["dateRangeEnd"] == "2024-11-03 02:10:00"
