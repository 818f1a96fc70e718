"""Merges that read only the rows of a period."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from tests.epts import openmrs
from tests.epts.helpers import create, failure, item, run, write
from tests.support.sweeps import EXHAUSTIVE

TABLES = ("person", "users", "patient", "encounter", "obs")
INCREMENTAL = {"incremental": True}
LONG_AGO = "2020-01-01 00:00:00"


def stamped(database, site=None):
    """Return stock tables, whose dates have a time of day."""
    openmrs.build(database, site, TABLES, people=(1, *range(40, 50)), stamp=LONG_AGO)
    return database


def contents(database):
    """Return every row, with each reference as its parent's uuid."""
    found = {}
    for name in TABLES:
        columns = {"patient_id": "person", **openmrs.TABLES[name][1], "creator": "users"}
        own = ["voided", "date_voided", "date_created"]
        own += ["uuid"] * (name != "patient") + ["gender"] * (name == "person")
        for column, parent in columns.items():
            parent = "person" if parent == "patient" else parent
            if parent in TABLES and (column != "patient_id" or name in ("patient", "encounter")):
                key = openmrs.TABLES[parent][0]
                own.append(f"(SELECT uuid FROM {parent} p WHERE p.{key} = t.{column})")
        found[name] = sorted(database.rows(f"SELECT {', '.join(own)} FROM {name} t"), key=repr)
    return found


def edit(site, chance, now, number):
    def any_of(table):
        key = openmrs.TABLES[table][0]
        return key, chance.choice(site.rows(f"SELECT {key} FROM {table} ORDER BY 1"))[0]

    table = chance.choice(TABLES)
    where = "WHERE {} = {}".format(*any_of(table))
    new = f"1, 0, '{now}', 'new-{number}'"
    site.execute(
        *chance.choice(
            [
                [f"UPDATE {table} SET voided = 1, date_voided = '{now}' {where}"],
                [f"UPDATE person SET gender = 'g{number}', date_changed = '{now}'"
                 f" WHERE person_id = {any_of('person')[1]}"],
                [f"UPDATE encounter SET patient_id = {any_of('patient')[1]}, date_changed = '{now}'"
                 f" WHERE encounter_id = {any_of('encounter')[1]}"],
                ["INSERT INTO obs"
                 " (obs_id, person_id, encounter_id, creator, voided, date_created, uuid)"
                 f" VALUES ({number}, {any_of('person')[1]}, {any_of('encounter')[1]}, {new})"],
                ["INSERT INTO person (person_id, creator, voided, date_created, uuid)"
                 f" VALUES ({number}, {new})",
                 "INSERT INTO patient (patient_id, creator, voided, date_created)"
                 f" VALUES ({number}, 1, 0, '{now}')"],
            ]
        )
    )  # fmt: skip


@pytest.mark.parametrize("seed", range(5 if EXHAUSTIVE else 1))
def test_an_incremental_merge_equals_a_full_one(database, new_database, tmp_path, seed):
    site, chance = stamped(database, "site"), random.Random(seed)
    items = [item(name, observationDateFields=["date_changed", "date_voided"]) for name in TABLES]
    ours, whole = stamped(new_database("sqlite")), stamped(new_database("sqlite"))
    config = write(tmp_path / "incremental.json", site, ours, *items)
    total = sum(counts["read"] for counts in run(config, settings=INCREMENTAL).values())
    for round_ in (1, 2):
        for number in range(round_ * 100, round_ * 100 + 10):
            now = datetime.now(UTC) + timedelta(seconds=number)
            edit(site, chance, f"{now:%Y-%m-%d %H:%M:%S}", number)
        read = sum(counts.get("read", 0) for counts in run(config, settings=INCREMENTAL).values())
        assert 0 < read < total * 0.7
    run(write(tmp_path / "full.json", site, whole, *items))
    assert contents(ours) == contents(whole)


def test_a_period_selects_rows_and_a_full_run_comes_when_it_is_due(new_database, sqlite, tmp_path):
    tables = "form (id AUTO, date_created DATE, signed TIMESTAMP)", "code (id AUTO, name TEXT)"
    rows = [(1, "2020-01-01", None), (2, "2020-02-01", None), (3, "2019-01-01", "2020-01-31 23:00")]
    source = create(new_database("sqlite"), *tables, form=[*rows, (4, None, None)], code=[(1, "x")])
    items = [item("form", observationDateFields=["signed"]), "code"]
    config = write(tmp_path, source, create(sqlite, *tables), *items)

    def read(settings=INCREMENTAL, **options):
        outcomes = run(config, settings=settings, **options)
        return outcomes["form"]["read"], outcomes["code"]["read"]

    january = {"start": datetime(2020, 1, 1, tzinfo=UTC), "end": datetime(2020, 2, 1, tzinfo=UTC)}
    assert read({}, **january) == (2, 1)
    assert read() == (4, 1)
    assert read() == (1, 1)  # the rows that have no date
    assert read(full=True) == (4, 1)
    sqlite.execute("UPDATE _etl_state SET last_full_load = '2020-01-01 00:00:00.000000'")
    assert [read(), read()] == [(4, 1), (1, 1)]
    items[0]["srcConf"]["extraConditionForExtract"] = "id > 1"
    write(tmp_path, source, sqlite, *items)
    assert [read(), read()] == [(3, 1), (1, 1)]
    modes = "backfill full incremental full full incremental full incremental"
    assert [
        mode for (mode,) in sqlite.rows("SELECT mode FROM _etl_runs ORDER BY run_number")
    ] == modes.split()
    config = write(tmp_path, source, None, "form", operation={"dstType": "csv"})
    assert "a file would hold them twice" in failure(config, settings=INCREMENTAL)
