"""A record's digest tells every difference in its rows, and none in keys, order or framing."""

import random

import polars as pl
import pytest

from airflow_redcap_etl.formats.redcap.declared import Column, Table
from airflow_redcap_etl.formats.redcap.load.compare import Digests, compare_digests


def table(name, names, parent=None):
    return Table(name, tuple(Column(each, "text") for each in names), parent)


VISITS = table("visits", ["key", "redcap_data_source", "id", "redcap_repeat_instance"])
DOSES = table("doses", ["key", "link", "redcap_data_source", "id", "a", "b"], "visits")
VALUES = [None, "", " ", "0", "x", "é"]


def digests(doses, rng):
    """Each dose is a record, an instance and two values. Keys, order and frames are by chance."""
    visits = [(record, instance) for record in "12" for instance in "12"]
    keys = dict(zip(visits, rng.sample(range(99), len(visits)), strict=True))
    parents = [(key, 1, *visit) for visit, key in keys.items()]
    children = [(rng.random(), keys[d[:2]], 1, d[0], *d[2:]) for d in rng.sample(doses, len(doses))]
    found, cut = Digests({"1": "id"}), rng.randint(1, len(doses) - 1)
    found.of(VISITS, [pl.DataFrame(parents, VISITS.names, orient="row")], is_parent=True)
    parts = (children[:cut], children[cut:])
    frames = [pl.DataFrame(part, DOSES.names, orient="row") for part in parts]
    return found.of(DOSES, frames, is_parent=False)


@pytest.mark.parametrize("seed", range(10))
def test_records_differ_exactly_when_their_rows_do(seed):
    rng = random.Random(seed)
    doses = [(record, rng.choice("12"), *rng.choices(VALUES, k=2)) for record in "1122"]
    record, instance, a, b = doses[0]
    other = "2" if instance == "1" else "1"
    edits = [(record, instance, value, b) for value in VALUES]
    for edit in (*edits, (record, instance, b, a), (record, other, a, b)):
        different = set() if edit == doses[0] else {("1", record)}
        found = compare_digests(digests(doses, rng), digests([edit, *doses[1:]], rng))
        assert found == [set(), set(), different], edit
    assert compare_digests(digests(doses, rng), digests(doses[:2], rng)) == [
        {("1", "2")},
        set(),
        set(),
    ]
