import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.support.compare import assert_same_tables
from tests.support.configs import task, write_workflow
from tests.support.loads import clinic, load, mode, names, said
from tests.support.projects import field, project
from tests.support.sweeps import EXHAUSTIVE

INCREMENTAL = {"incremental": True}
LONG_AGO = "2024-01-02 09:00"
IDS = ["ab1", "AB1", "áb1", "7", "007", *map(str, range(10, 16))]
NESTED_RULES = """
TABLE,person,person_id,ROOT
FIELD,name,string
FIELD,age,int
TABLE,seen,person,EVENTS & REPEATING_EVENTS
FIELD,mood,radio
TABLE,reading,seen,1;2
FIELD,bp,int
TABLE,drug,person,REPEATING_INSTRUMENTS
FIELD,drug,string
"""


def trial():
    return project(
        field("name"),
        field("age", validation="integer", limits=(0, 99)),
        field("mood", "radio", form="visit", choices="1, Low | 2, High"),
        *(field(f"bp{n}", form="visit", validation="integer", limits=(0, 300)) for n in "12"),
        field("drug", form="drugs"),
        events={"base_arm_1": ["main", "visit", "drugs"], "later_arm_1": ["visit"]},
        repeating_events=("later_arm_1",),
        repeating_forms=["drugs"],
    )


def edit(study, chance, at=None):
    record, instance = chance.choice(IDS), chance.randint(1, 3)
    event, name, values = chance.choice(
        [
            ("base_arm_1", "name", ["", "a", "b", "out"]),
            ("base_arm_1", "age", ["", "5", "UNK"]),
            ("base_arm_1", "drug", ["", "x", "y"]),
            *((e, "mood", ["", "1", "2"]) for e in study.events),
            *((e, f"bp{n}", ["", "120", "high"]) for e in study.events for n in "12"),
        ]
    )
    study.save(record, {name: chance.choice(values)}, event=event, instance=instance, at=at)


def upset(study, chance):
    record, unused = (
        chance.choice(sorted(set(study.records) - {"anchor"})),
        sorted(set(IDS) - set(study.records)),
    )
    repeats = [place for place in study.records[record].rows if place.instance]
    match chance.choice(["delete", "rename", "instance", "instance", "group"]):
        case "delete":
            study.delete_record(record)
        case "rename" if unused:
            study.rename(record, chance.choice(unused), at=LONG_AGO)
        case "instance" if repeats and len(study.records[record].rows) > 1:
            event, form, instance = chance.choice(repeats)
            study.delete_instance(record, form, instance, event=event, logged=False)
        case "group":
            study.records[record].group = chance.choice(["north", "south"])


@pytest.mark.parametrize("seed", range(12 if EXHAUSTIVE else 1))
def test_after_any_changes_it_equals_a_full_load(redcap, database, new_database, tmp_path, seed):
    chance, study, modes = random.Random(seed), redcap.serve(trial()), []
    for _ in range(60):
        edit(study, chance, at=LONG_AGO)
    study.save("anchor", {"name": "a"}, event="base_arm_1", group="north", at=LONG_AGO)
    tasks = {
        "generated": task(study, autogen_include_dag_fields=1),
        "written": task(study, rules=NESTED_RULES, extract_filter_logic="[name] <> 'out'"),
        "twin": task(study, rules=NESTED_RULES, batch_size=2),
    }
    settings = {"incremental": True, "allow_shrink": True, "pages_per_batch": 2}
    settings["requests_per_minute"] = 10_000
    fresh = new_database(database.kind)
    ours, full = (
        write_workflow(tmp_path / f"{name}.ini", tasks, target, label_views=1, settings=settings)
        for name, target in (("ours", database), ("full", fresh))
    )
    for step in range(8):
        modes.append(mode(load(ours)))
        load(full, full=True)
        assert_same_tables(database, fresh)
        for record in study.records.values():  # so that only new edits are in the overlap
            record.changes = [study.moment(LONG_AGO)]
        for _ in range(chance.randint(1, 4)):
            edit(study, chance)
        for _ in range(chance.randint(1, 3)):
            upset(study, chance)
        if step == 2:
            study.set_field(field("mood", "radio", form="visit", choices="1, Sad | 2, Glad | x, ?"))
        if step == 5:
            study.set_field(field("extra", form=chance.choice(study.forms)))
    assert modes == ["full", "incremental", "incremental"] * 2 + ["full", "incremental"]


def test_one_change_in_a_hundred_exports_few_cells(redcap, sqlite, configure):
    fields = [field(f"f{number}") for number in range(100)]
    study = redcap.serve(
        project(*fields, records=[{"record_id": n, "f1": "a"} for n in range(1, 101)])
    )
    load(config := configure(study, sqlite))
    everything = redcap.cells
    study.save("50", {"f1": "b"})
    redcap.reset_counters()

    assert load(config, settings=INCREMENTAL).rows == {"main": 1}
    assert redcap.cells < everything * 0.05


def test_root_rows_keep_their_keys_and_rejects_go_with_their_record(study, database, configure):
    study.save("2", {"age": "UNK"}, at=LONG_AGO)
    study.save("3", {"age": "old"}, at=LONG_AGO)
    study.save("4", {"age": "?"}, at=LONG_AGO)
    load(config := configure(study, database, settings=INCREMENTAL))
    study.save("2", {"age": "7"})
    study.delete_record("3")
    study.save("0", {"name": "new"})
    load(config)

    keys = dict(database.rows("SELECT record_id, main_id FROM main"))
    assert keys.pop("0") > 4
    assert keys == {"1": 1, "2": 2, "4": 4}
    assert database.rows("SELECT record_id, value FROM _etl_rejects") == [("4", "?")]


@pytest.mark.parametrize("zone", ["Etc/GMT+12", "Pacific/Kiritimati"])
@pytest.mark.parametrize("is_known", [True, False])
def test_no_change_is_missed_whatever_the_servers_zone(redcap, sqlite, configure, zone, is_known):
    study = redcap.serve(clinic(timezone=ZoneInfo(zone)))
    settings = INCREMENTAL | {"redcap_timezone": zone if is_known else None}
    load(config := configure(study, sqlite, settings=settings))
    study.save("1", {"name": "new"}, at=datetime.now(UTC) - timedelta(hours=1))
    study.save("2", {"name": "too early"}, at=datetime.now(UTC) - timedelta(hours=3))
    load(config)

    assert names(sqlite)["1"] == "new"
    assert (names(sqlite)["2"] == "n2") == is_known


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda study, db, _: study.set_field(field("extra")), "the data dictionary changed"),
        (
            lambda study, db, more: more.update(autogen_include_complete_fields=1),
            "the rules changed",
        ),
        (
            lambda study, db, more: more.update(extract_filter_logic="[age] > 1"),
            "the filter changed",
        ),
        (lambda study, db, _: setattr(study, "token", "B" * 32), "the token changed"),
        (
            lambda study, db, more: more.update(redcap_api_url=f"{study.url}index.php"),
            "REDCap's address changed",
        ),
        (lambda study, db, _: study.hide("name"), "the token's export rights changed"),
        (lambda study, db, more: more.update(label_views=1), "the table options changed"),
        (lambda study, db, _: db.execute("DROP TABLE visit"), "'visit' is missing"),
        (lambda study, db, _: db.execute("DELETE FROM visit"), "deleted by someone else"),
        (lambda study, db, _: db.execute("ALTER TABLE main DROP name"), "'main' lacks a column"),
    ],
)
def test_a_full_load_gives_its_reason(study, sqlite, configure, change, reason):
    load(configure(study, sqlite, settings=INCREMENTAL))
    change(study, sqlite, properties := {})
    result = load(configure(study, sqlite, settings=INCREMENTAL, **properties), allow_shrink=True)

    assert mode(result) == "full"
    assert reason in said(result)
    assert reason in sqlite.rows("SELECT reason FROM _etl_runs WHERE run_number = 2")[0][0]


def test_the_periodic_full_load_reports_the_drift_it_corrects(study, database, configure):
    load(config := configure(study, database, settings=INCREMENTAL))
    database.execute("UPDATE _etl_state SET last_full_load = '2024-01-01 00:00:00.000000'")
    study.save("1", {"name": "logged"})
    study.save("2", {"name": "unlogged"}, at=LONG_AGO)
    study.delete_record("3")
    result = load(config)

    assert "Drift corrected: records in 'main': 1 different." in said(result)
    assert names(database) == {"1": "logged", "2": "unlogged", "4": "n4"}
    assert mode(load(config)) == "incremental"


def test_integer_ids_merge_only_if_they_read_back_the_same(study, database, configure):
    config = configure(study, database, generated_record_id_type="int", settings=INCREMENTAL)
    load(config)
    study.save("1", {"name": "new"})
    assert mode(load(config)) == "incremental"
    assert names(database) == {1: "new", 2: "n2", 3: "n3", 4: "n4"}

    study.save("009", {"name": "padded"})
    assert mode(load(config)) == "full"
    study.delete_record("009")
    load(config)
    assert 9 not in names(database)
