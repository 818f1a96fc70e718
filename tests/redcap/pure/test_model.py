"""The columnar transform against a plain row-by-row model, on random rules and exports."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from random import Random

import pytest

from airflow_redcap_etl.databases.capabilities import Storage
from airflow_redcap_etl.formats.redcap.transform import Decoder, transform
from tests.redcap.pure.designs import design, field, row, schema_of

ENDINGS = ("", "0", "b", "00", "0b", "b0", "bb")
FORMS = ("one", "two", "three", "four")
# Stem: REDCap type, rule type, and values to draw from.
KINDS = {
    "t": ("text", "string", ["x", " y", " ", "\t\n", "0", "é\r\n"]),
    "n": ("text", "int", ["5", " 7 ", "0", "UNK", "1.5", " "]),
    "c": ("calc", "float", ["0", "0", "2.5"]),
    "r": ("radio", "radio", ["1", "2", "9"]),
    "k": ("checkbox", "checkbox", ["0", "0", "0", "1"]),
}
EVENTS = {"first": FORMS, "second": FORMS, "again": FORMS}
REPEATING = [("first", "two"), ("second", "three"), ("again", "")]


@dataclass
class Table:
    name: str
    parent: "Table | None"
    rows_types: list
    suffixes: list
    stems: list

    def rules(self):
        listed = f":{';'.join(self.suffixes)}" if self.suffixes else ""
        rows = " & ".join(rows_type + listed for rows_type in self.rows_types)
        yield f"TABLE,{self.name},{self.parent.name if self.parent else 'key'},{rows}"
        yield from (f"FIELD,{stem},{KINDS[stem[0]][1]},{stem}" for stem in self.stems)

    def suffix_depth(self):
        return bool(self.suffixes) + (self.parent.suffix_depth() if self.parent else 0)


def random_tables(rng):
    tables = []
    for number in range(rng.randint(1, 6)):
        parent = rng.choice(tables) if tables and rng.random() < 0.85 else None
        rows_types, suffixes = ["ROOT"], []
        if parent:
            options = ["EVENTS", "REPEATING_EVENTS", "REPEATING_INSTRUMENTS"]
            if parent.suffix_depth() < 2 and rng.random() < 0.5:
                suffixes = rng.sample("0b", rng.randint(1, 2))
                options += ["SUFFIXES"] * 2
            rows_types = rng.sample(options, rng.choice([1, 1, 2, 3]))
        stems = [f"{kind}_{rng.choice(FORMS)}_" for kind in rng.sample([*KINDS], rng.randint(0, 3))]
        tables.append(Table(f"t{number}", parent, rows_types, suffixes, stems))
    return tables


def random_export(rng):
    rows = []
    for record in rng.sample(["1", "01", "a", "A", "7"], rng.randint(1, 5)):
        places = [("first", "", ""), ("second", "", "")][: rng.randint(1, 2)]
        places += [(e, form, n + 1) for e, form in REPEATING for n in range(rng.randint(0, 2))]
        for event, instrument, instance in rng.sample(places, len(places)):
            repeated = [form for each, form in REPEATING if each == event]
            forms = [instrument] if instrument else set(FORMS) - set(repeated)
            density, values = rng.choice([0, 0.15, 0.6]), {}
            for name, kind, form in export_columns():
                is_drawn = form in forms and rng.random() < density
                untouched = "0" if kind == "k" and form in forms else ""
                values[name] = rng.choice(KINDS[kind][2]) if is_drawn else untouched
            rows.append(row(record, event, instrument, instance, **values))
    return rng.sample(rows, len(rows)) if rng.random() < 0.3 else rows


def export_columns():
    return [
        (f"{kind}_{form}_{ending}" + "___1" * (kind == "k"), kind, form)
        for form in FORMS
        for kind in KINDS
        for ending in ENDINGS
    ]


PROJECT = design(
    *(
        field(name.removesuffix("___1"), KINDS[kind][0], form, choices=f"1, One of {name}")
        for name, kind, form in export_columns()
    ),
    events=EVENTS,
    repeating=REPEATING,
)


class Model:
    def __init__(self, tables, export):
        self.tables, self.rows, self.rejects = tables, defaultdict(list), set()
        records = defaultdict(list)
        for each in export:
            records[each["record_id"]].append(each)
        for rows in records.values():
            for table in self.children(None):
                self.root(table, rows)

    def children(self, parent):
        return [table for table in self.tables if table.parent is parent]

    def root(self, table, rows):
        chosen = [each for each in rows if self.has_data(table, each, "")]
        if not chosen and (not table.stems or self.is_needed(table, rows, "")):
            held = (r for r in rows if any(v for *_, v in self.cells(table, r, "")))
            chosen = [next(held, rows[0])]
        for number, each in enumerate(chosen):
            self.add(table, None, each, "", [] if number else rows)

    def slots(self, table, rows, suffix):
        for rows_type in table.rows_types:
            for each in rows[:1] if rows_type == "SUFFIXES" else rows:
                kind = "REPEATING_EVENTS" if each["redcap_repeat_instance"] else "EVENTS"
                kind = "REPEATING_INSTRUMENTS" if each["redcap_repeat_instrument"] else kind
                for own in (table.suffixes or [""]) * (rows_type in (kind, "SUFFIXES")):
                    handed = rows if rows_type == "SUFFIXES" else [each]
                    full = suffix + own
                    if self.has_data(table, each, full) or self.is_needed(table, handed, full):
                        yield each, full, handed

    def is_needed(self, table, rows, suffix):
        return any(any(self.slots(child, rows, suffix)) for child in self.children(table))

    def cells(self, table, each, suffix):
        for stem in table.stems:
            box = "___1" * (stem[0] == "k")
            yield stem + box, stem + suffix + box, each[stem + suffix + box]

    def has_data(self, table, each, suffix):
        return any(
            value.strip() not in (("", "0") if column[0] in "kc" else ("",))
            for column, _, value in self.cells(table, each, suffix)
        )

    def add(self, table, link, each, suffix, handed):
        key, types = len(self.rows[table.name]), set(table.rows_types)
        made = [key, *([link] if table.parent else []), 1, each["record_id"]]
        made += [each["redcap_event_name"]] * bool(types - {"ROOT", "SUFFIXES"})
        made += [each["redcap_repeat_instrument"]] * ("REPEATING_INSTRUMENTS" in types)
        made += [each["redcap_repeat_instance"] or None] * any("REPEAT" in t for t in types)
        made += [suffix] * bool(table.suffixes)
        for column, name, value in self.cells(table, each, suffix):
            if value in ("UNK", "1.5"):
                self.rejects.add((table.name, each["record_id"], name, value))
                value = ""
            number = float(value) if column[0] != "t" and value.strip() else None
            made.append({"t": value, "k": number or 0}.get(column[0], number))
            made += [f"One of {name}" * (value == "1")] * (column[0] in "rk")
        self.rows[table.name].append(tuple(made))
        for child in self.children(table):
            for slot in self.slots(child, handed, suffix):
                self.add(child, key, *slot)


def answer(export, request):
    """What REDCap returns: the columns asked for, and only their forms' repeat rows.

    At its worst: a box that is asked for without its form is blank unless it is ticked.
    """
    if not request.fields:
        return export
    asked = {
        name: form
        for name, _, form in export_columns()
        if name.removesuffix("___1") in request.fields or form in request.forms
    }
    alone = {name for name, form in asked.items() if name[0] == "k" and form not in request.forms}
    unasked = {name for name, *_ in export_columns()} - set(asked)
    order = list(dict.fromkeys(each["record_id"] for each in export))
    return [
        {n: v.strip("0") if n in alone else v for n, v in each.items() if n not in unasked}
        for each in sorted(export, key=lambda each: order.index(each["record_id"]))
        if each["redcap_repeat_instrument"] in ("", *asked.values())
    ]


def run(schema, export):
    decoder, ids = Decoder(schema, list(export[0])), [each["record_id"] for each in export]
    ids = list(dict.fromkeys(ids))
    pages = [
        decoder.decode(json.dumps([r for r in export if r["record_id"] in part]).encode())
        for part in (ids[:2], ids[2:])
    ]
    return transform(schema, pages, Storage())


@pytest.mark.parametrize("first_seed", range(0, 150, 50))
def test_transform_agrees_with_the_model_whether_or_not_the_request_is_narrowed(first_seed):
    narrowed = 0
    for seed in range(first_seed, first_seed + 50):
        rng = Random(seed)
        tables, export = random_tables(rng), random_export(rng)
        rules = "\n".join(line for table in tables for line in table.rules())
        schema = schema_of(PROJECT, rules, calc_field_ignore_pattern=re.compile("^0$"))
        model = Model(tables, export)
        narrowed += bool(schema.request.fields)
        for result in (run(schema, export), run(schema, answer(export, schema.request))):
            for table in (plan.table for plan in schema.plans):
                assert result.tables[table.name].columns == table.names
                assert result.tables[table.name].rows() == model.rows[table.name], (seed, rules)
            assert {reject[:4] for reject in result.rejects.rows()} == model.rejects, seed
    assert narrowed >= 10
