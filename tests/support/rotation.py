"""Shares the databases out among the tests of the formats, so that the suite stays quick.

A format names no database, and tests/databases holds every adapter to the same behaviour. So a
test elsewhere that could run on several databases runs on one, always the same. It runs on all
with TEST_ALL_DATABASES=1 or TEST_EXHAUSTIVE=1, with -k, or with the mark ``every_database``.
"""

import zlib
from collections import defaultdict
from pathlib import Path

from tests.support.sweeps import ALL_DATABASES

KINDS = {"sqlite", "postgres", "postgresql", "mariadb", "mysql"}
PARAMETERS = ("database", "target", "destination", "kind")
ADAPTERS_TESTS = Path(__file__).resolve().parents[1] / "databases"


def left_out(items):
    """Return the tests that differ from a chosen one only by their database."""
    twins = defaultdict(list)
    for item in [] if ALL_DATABASES else items:
        if kind := _database_of(item):
            name, _, case = item.nodeid.partition("[")
            twins[name, case.replace(kind, "", 1)].append(item)
    return [
        item
        for key, group in twins.items()
        for place, item in enumerate(group)
        if place != zlib.crc32(repr(key).encode()) % len(group)
    ]


def _database_of(item):
    if item.path.is_relative_to(ADAPTERS_TESTS) or item.get_closest_marker("every_database"):
        return None
    given = getattr(getattr(item, "callspec", None), "params", {})
    return next((given[n] for n in PARAMETERS if n in given and str(given[n]) in KINDS), None)
