"""What became of the rows that were read, per destination table."""

from collections import Counter
from collections.abc import Iterable, Mapping

from airflow_redcap_etl.core.run import Result

Tally = dict[str, dict[str, int]]  # table -> "read" and each outcome -> rows
TALLY = "tally"
READ = "read"
INSERTED, UPDATED, KEPT, REJECTED = "inserted", "updated", "kept", "rejected"
DELETED, ABSENT = "deleted", "absent"  # only UPDATE and DELETE find rows absent
WRITTEN = (INSERTED, UPDATED, DELETED)


def total(tallies: Iterable[Mapping[str, Mapping[str, int]]]) -> Tally:
    sums: dict[str, Counter[str]] = {}
    for tally in tallies:
        for table, counts in tally.items():
            sums.setdefault(table, Counter()).update(counts)
    return {table: dict(counts) for table, counts in sums.items()}


def equation(table: str, counts: Mapping[str, int]) -> str:
    shown = [INSERTED, UPDATED, KEPT, REJECTED, *(o for o in (DELETED, ABSENT) if counts.get(o))]
    parts = " + ".join(f"{counts.get(outcome, 0):,} {outcome}" for outcome in shown)
    return f"{table}: {counts.get(READ, 0):,} read = {parts}"


def as_result(tally: Tally) -> Result:
    return {
        "rows": {name: sum(c.get(o, 0) for o in WRITTEN) for name, c in tally.items()},
        "rejects": sum(counts.get(REJECTED, 0) for counts in tally.values()),
        "outcomes": tally,
    }
