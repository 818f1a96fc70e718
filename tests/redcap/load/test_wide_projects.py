"""Whatever REDCap accepts loads on every database, and what fits is left as it is."""

from random import Random

import pytest
import sqlalchemy as sa

from tests.support.loads import load, mode, said
from tests.support.projects import field, project
from tests.support.sweeps import EXHAUSTIVE

INCREMENTAL = {"incremental": True}
LABEL = "A label of just thirty-six letters"
VALUES = {
    "text": lambda rng: rng.randbytes(rng.choice([5, 11, 20, 60])).hex(),
    "number": lambda rng: f"{rng.randrange(1000)}.5",
    "integer": lambda rng: str(rng.randrange(1000)),
    "date_ymd": lambda rng: f"2024-03-1{rng.randrange(10)}",
    "radio": lambda rng: rng.choice("12"),
    "checkbox": lambda rng: ["1", "2"],
    "yesno": lambda rng: "1",
}
SIZES = [400, 700, 1000, 1600, 2500] if EXHAUSTIVE else [400]


def choices(count):
    return " | ".join(f"{code}, {LABEL}{code:02}" for code in range(1, count + 1))


def dictionary(size, form, rng):
    """Fields of every kind, some with long names, and a value for each."""
    fields, values = [], {}
    for number in range(size):
        kind = rng.choice([*VALUES])
        name = f"{form}_{'question_' * rng.choice([0, 0, 1, 6, 9])}{number}"
        if kind in ("radio", "checkbox", "yesno"):
            fields.append(field(name, kind, form=form, choices=choices(2)))
        else:
            fields.append(field(name, form=form, validation=kind.replace("text", "")))
        values[name] = VALUES[kind](rng)
    return fields, values


def stored(database, form):
    """Each row's values by field, found by way of the metadata table, under the row's key."""
    sql = f"""SELECT "table", table_field, field_name FROM redcap_metadata
              WHERE form_name = '{form}' AND field_name <> 'record_id'"""
    places, rows = database.rows(sql), {}
    tables = {name: database.table(name) for name in {table for table, *_ in places}}
    for table, column, name in places:
        for row in tables[table]:
            key = next(iter(row.values())), row["record_id"], row.get("redcap_repeat_instance")
            rows.setdefault(key, {}).setdefault(name, []).append(str(row[column]))
    assert len({len(found) for found in tables.values()} | {len(rows)}) == 1
    return {key[1:]: {name: sorted(v) for name, v in row.items()} for key, row in rows.items()}


def expected(fields, values):
    def cells(row, value):
        if row["field_type"] == "checkbox":
            return sorted(["1", "1", f"{LABEL}01", f"{LABEL}02"])
        return [value, f"{LABEL}0{value}"] if row["field_type"] == "radio" else [value]

    return {row["field_name"]: cells(row, values[row["field_name"]]) for row in fields}


def parts(database, table):
    return [name for name in database.tables() if name.partition("_part")[0] == table]


@pytest.mark.parametrize("size", SIZES)
def test_large_dictionaries_load_whole_and_incrementally(redcap, database, configure, size):
    rng = Random(size)
    form, is_repeating = ("visit", True) if size % 400 == 0 else ("main", False)
    fields, values = dictionary(size, form, rng)
    study = redcap.serve(project(*fields, repeating_forms=[form] * is_repeating))
    for record in "123":
        study.save(record, values, at="2024-01-01 09:00")
    config = configure(study, database, label_views=True, settings=INCREMENTAL)
    load(config)

    instance, whole = 1 if is_repeating else None, expected(fields, values)
    assert stored(database, form) == {(record, instance): whole for record in "123"}
    for view in database.views():
        assert f"{LABEL}01" in database.table(view)[0].values()
    assert len(database.views()) >= len(parts(database, form)) - 1

    last = next(row for row in reversed(fields) if row["field_type"] == "radio")["field_name"]
    edited = values | {last: "1" if values[last] == "2" else "2"}
    study.delete_record("1")
    study.save("2", edited)
    study.save("4", values)
    assert mode(load(config)) == "incremental"
    assert stored(database, form) == {
        ("2", instance): expected(fields, edited),
        ("3", instance): whole,
        ("4", instance): whole,
    }
    assert database.rows("SELECT * FROM _etl_rejects") == []


@pytest.mark.parametrize(
    ("kind", "most"), [("sqlite", 2000), ("postgresql", 1600), ("mysql", 1017)]
)
def test_a_table_continues_only_past_the_limit_on_columns(
    redcap, new_database, configure, kind, most
):
    fields = [field(f"f{number}", "yesno") for number in range(most - 3)]
    values = {row["field_name"]: "1" for row in fields}
    study = redcap.serve(project(*fields, records=[{"record_id": 1, **values}]))
    database = new_database(kind)
    config = configure(study, database, settings=INCREMENTAL)
    load(config)
    study.save("1", {"f0": "0"})
    assert mode(load(config)) == "incremental"
    assert parts(database, "main") == ["main"]
    assert database.rows("SELECT f0 FROM main") == [(0,)]

    study.set_field(field("more"))
    study.save("2", {"more": "only this"})
    assert "stored in 2 parts" in said(load(config))
    joined = "SELECT m.record_id, f0, more FROM main m JOIN main_part2 USING (main_id) ORDER BY 1"
    assert database.rows(joined) == [("1", 0, ""), ("2", None, "only this")]


@pytest.mark.parametrize(("kind", "count", "length"), [("postgresql", 600, 20), ("mysql", 300, 40)])
def test_a_thinly_filled_table_stays_whole_until_a_row_overflows(
    redcap, new_database, configure, kind, count, length
):
    names = [f"f{number}" for number in range(count)]
    study = redcap.serve(project(*map(field, names), records=[{"record_id": 1, "f0": "x"}]))
    database = new_database(kind)
    config = configure(study, database, settings=INCREMENTAL)
    load(config)
    assert parts(database, "main") == ["main"]

    study.save("2", dict.fromkeys(names, "x" * length))
    load(config)
    assert stored(database, "main")["2", None] == {name: ["x" * length] for name in names}
    before = {name: database.columns(name) for name in parts(database, "main")}
    assert len(before) == 2

    # Neither the row's going nor a new field in front moves a column.
    study.delete_record("2")
    study.fields.insert(1, field("early"))
    load(config)
    after = {name: [c for c in database.columns(name) if c != "early"] for name in before}
    assert after == before


@pytest.mark.parametrize(("count", "label_type"), [(52, "VARCHAR(36)"), (60, "TEXT")])
def test_labels_become_text_only_where_the_row_needs_it(
    redcap, mariadb, configure, count, label_type
):
    box = field("box", "checkbox", choices=choices(count))
    study = redcap.serve(project(box, records=[{"record_id": 1, "box": ["50"]}]))
    load(configure(study, mariadb))

    assert parts(mariadb, "main") == ["main"]
    types = {c["name"]: str(c["type"]) for c in sa.inspect(mariadb.engine).get_columns("main")}
    assert types["box___50_label"].startswith(label_type)
    assert mariadb.rows("SELECT box___50_label FROM main") == [(f"{LABEL}50",)]


def test_long_names_are_cut_as_the_server_would_and_then_stay(redcap, database, configure, command):
    form, box, code = "f" * 39, "treatment_options_already_tried", "manual_therapy_of_the_neck"
    record_id, first, second = "id_" * 25, "x" * 70 + "a", "x" * 70 + "b"
    study = project(
        field(box, "checkbox", form=form, choices=f"{code}, Neck"),
        field(first, form=form),
        id_field=record_id,
        events={"e": ["main", form]},
        repeating_forms=[form],
    )
    study.save("1", {box: [code], first: "A"}, event="e")
    config = configure(redcap.serve(study), database, label_views=True, settings=INCREMENTAL)
    load(config)

    most = {"postgresql": 63, "mysql": 64}.get(database.kind)
    table = f"{form}_repeating_instruments"
    (row,) = database.table(table)
    assert row[f"{table}_id"[:most]] == 1
    assert (row[record_id[:most]], row[f"{box}___{code}_label"[:most]]) == ("1", "Neck")
    assert database.table(f"{table}_label_view"[:most])[0][f"{box}___{code}"] == "Neck"

    study.fields.insert(1, field(second, form=form))
    study.save("1", {second: "B"}, event="e")
    load(config)
    study.save("1", {first: "edited"}, event="e")
    assert mode(load(config)) == "incremental"
    columns = dict(database.rows("SELECT field_name, table_field FROM redcap_metadata"))
    (row,) = database.table(table)
    assert columns[first] == first[:most]
    assert (row[columns[first]], row[columns[second]]) == ("edited", "B")
    assert command("verify", config)[0] == 0


def test_generated_names_never_clash(redcap, database, configure):
    forms = ["record", "root", "etl_log", "main_label_view"]
    study = project(
        field("arm", "radio", choices="1, Usual care"),
        field("arm_label"),
        *(field(f"in_{form}", form=form) for form in forms),
        events={"e": ["main", *forms]},
        title="Long " * 60,
    )
    study.save("1", {"arm": 1, "arm_label": "own", **{f"in_{f}": f for f in forms}}, event="e")
    load(configure(redcap.serve(study), database, label_views=True))

    assert database.rows("SELECT arm_label, arm_label_field FROM main") == [("Usual care", "own")]
    assert database.rows("SELECT record_row_id, record_id FROM record") == [(1, "1")]
    for form in forms[1:]:
        assert database.rows(f"SELECT in_{form} FROM {form}_form") == [(form,)]
