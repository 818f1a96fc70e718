"""Random edits, dictionary changes and kills, after which every earlier load must come back."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from airflow_redcap_etl.core.run import utc_now
from airflow_redcap_etl.demo.project import Place
from tests.exports.studies import command
from tests.support.history import EVENTS, configure, copy_of, kill, opened, trial
from tests.support.loads import load, staging_tables
from tests.support.projects import field
from tests.support.sweeps import EXHAUSTIVE

LAYOUTS = ("tidy", "rules")
KINDS = ("sqlite", "postgresql", "mysql")
CASES = (
    [(kind, layout, seed) for kind in KINDS for layout in LAYOUTS for seed in range(3)]
    if EXHAUSTIVE
    else [("sqlite", "tidy", 0), ("postgresql", "rules", 1), ("mysql", "tidy", 2)]
)
LOADS = 25 if EXHAUSTIVE else 5
VALUES = ("", "1", "2", "007", "1.5", "UNK", "2024-02-29", "é😀 'x'\n", "a\x1fb", "\\N", "nul\0")
KILLS = (
    "INSERT INTO _etl_history_loads",
    "INSERT INTO redcap_changes",
    "UPDATE _etl_state",
    "INSERT INTO _etl_records",
)


class Editor:
    def __init__(self, study, seed):
        self.study, self.random, self.count = study, random.Random(seed), 100

    def edit(self):
        edits = [self.value] * 8 + [self.add_record, self.delete_instance, self.regroup] * 2
        for _ in range(self.random.randrange(7)):
            self.random.choice([*edits, self.delete_record, self.rename_record])()
        if self.random.random() < 0.45:
            designs = (self.add_field, self.drop_field, self.retype, self.relabel, self.rename_form)
            self.random.choice(designs)()

    def _record(self):
        return self.random.choice(sorted(self.study.records))

    def _field(self):
        return self.random.choice(self.study.fields[1:])

    def _name(self):
        self.count += 1
        return str(self.count)

    def value(self, record=None):
        row, choice = self._field(), self.random.choice
        event = choice([e for e in EVENTS if row["form_name"] in self.study.events[e]])
        is_box = row["field_type"] == "checkbox"
        value = choice([[], ["1"], ["b", "1"], ["UNK"]]) if is_box else choice(VALUES)
        where = {"event": event, "instance": choice((1, 2, 3))}
        self.study.save(record or self._record(), {row["field_name"]: value}, **where)

    def add_record(self):
        self.study.save(record := self._name(), {}, event=EVENTS[0])
        self.value(record)

    def delete_record(self):
        if len(self.study.records) > 3:
            self.study.delete_record(self._record())

    def rename_record(self):
        self.study.rename(self._record(), f"r{self._name()}")

    def regroup(self):
        self.study.save(self._record(), {}, event=EVENTS[0], group=self.random.choice(("a", "")))

    def delete_instance(self):
        record = self._record()
        if places := [place for place in self.study.records[record].rows if place.instance]:
            event, form, instance = self.random.choice(places)
            self.study.delete_instance(record, form, instance, event=event)

    def add_field(self):
        self.study.set_field(field(f"f{self._name()}", form=self._field()["form_name"]))

    def drop_field(self):
        row = self._field()
        if sum(each["form_name"] == row["form_name"] for each in self.study.fields) > 2:
            self.study.delete_field(row["field_name"])

    def retype(self):
        if (row := self._field())["field_type"] == "text":
            kinds = ("", "integer", "number", "date_ymd")
            row["text_validation_type_or_show_slider_number"] = self.random.choice(kinds)

    def relabel(self):
        row = self._field()
        row["field_label"] = f"Label {self._name()}"
        row["select_choices_or_calculations"] += "!" * (row["field_type"] == "radio")

    def rename_form(self):
        study, old, new = self.study, self.study.forms[-1], f"visit_{self._name()}"
        for row in study.fields:
            row["form_name"] = row["form_name"].replace(old, new)
        study.events = {
            e: [f.replace(old, new) for f in forms] for e, forms in study.events.items()
        }
        study.repeating_forms = tuple((event, new) for event, _ in study.repeating_forms)
        for record in study.records.values():
            record.rows = {
                Place(place.event, place.instrument and new, place.instance): values
                for place, values in record.rows.items()
            }


def values_in(study):
    """What REDCap holds, by record, event, instance and column, apart from blanks."""
    columns = {column.name: column for column in study.columns()}
    found = {(id, None, None, "record_id"): id for id in study.records}
    for id, record in study.records.items():
        found |= {(id, None, None, "redcap_data_access_group"): record.group}
        for place, values in record.rows.items():
            for name, value in values.items():
                if name in columns and value != columns[name].unsaved:
                    found[id, place.event, place.instance or None, name] = value
    return {place: value for place, value in found.items() if value}


def replayed(values, changes, columns):
    """Apply changes, each of which must begin with the value that the one before it left."""
    values = dict(values)
    for *place, old, new in changes:
        blank = (None, "0") if "___" in place[-1] else (None,)
        assert values.pop(tuple(place), None) == (None if old in blank else old), place
        values |= {} if new in blank else {tuple(place): new}
    return {place: value for place, value in values.items() if place[-1] in columns}


@pytest.mark.parametrize(("kind", "layout", "seed"), CASES)
def test_every_earlier_load_comes_back(redcap, new_database, tmp_path, kind, layout, seed):
    study, database = redcap.serve(trial()), new_database(kind)
    settings = {"allow_shrink": True, "pages_per_batch": 1}
    config = configure(tmp_path, layout, study, database, {"batch_size": 3}, **settings)
    editor, loads = Editor(study, seed), []
    for number in range(LOADS):
        editor.edit()
        if number % 5 == 2:
            editor.add_record()  # so that the run has something to commit
            kill(config, editor.random.choice(KILLS))
            assert copy_of(config, utc_now()) == loads[-1][1]
            if editor.random.random() < 0.5:
                load(config, resume=True)
                loads.append((utc_now(), copy_of(config), None))
            editor.edit()
        if number % 5 == 4:
            load(config, start=datetime.now(UTC) - timedelta(days=1))
            loads.append((utc_now(), copy_of(config), None))
        load(config, full=editor.random.random() < 0.2)
        if number % 3 == 0:
            command("cut", config, f"cut{number}")
        point = utc_now() if number % 3 else f"cut{number}"
        loads.append((point, copy_of(config), values_in(study)))

    assert len({repr(copy) for _, copy, _ in loads}) > LOADS / 2
    for point, copy, _ in loads:
        assert copy_of(config, point) == copy
    assert staging_tables(database) == []

    # Both the table and the netted changes lead from any load's values to the last one's.
    last = values_in(study)
    place = "record_id, redcap_event_name, redcap_repeat_instance, field_name, old_value, new_value"
    columns = {name for *_, name in last} | {column.name for column in study.columns()}
    rows = database.rows(f"SELECT {place} FROM redcap_changes ORDER BY load_number")
    rows = [[v.replace(r"nul\0", "nul\0") if isinstance(v, str) else v for v in r] for r in rows]
    assert replayed(loads[0][2], rows, columns) == last
    for point, _, values in (each for each in loads if each[2]):
        with opened(config, point, changes=True) as table:
            netted = [row for frame in table.read(place.split(", ")) for row in frame.rows()]
        assert len({row[:4] for row in netted}) == len(netted)
        assert replayed(values, netted, columns) == last
