"""Counts what became of the rows that were read, per destination table."""

from collections import Counter
from collections.abc import Iterable, Mapping

from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
from airflow_redcap_etl.formats.epts.job import EptsJob
from airflow_redcap_etl.formats.epts.plan.keys import SKIPPED

Outcomes = dict[str, dict[str, int]]  # table -> "read" and each outcome -> rows
_COUNTED = "outcomes "
READ = "read"
INSERTED, UPDATED, KEPT, REJECTED = "inserted", "updated", "kept", "rejected"
DELETED, ABSENT = "deleted", "absent"  # only UPDATE and DELETE find rows absent
WRITTEN = (INSERTED, UPDATED, DELETED)


def record(context: RunContext[EptsJob], outcomes: Outcomes) -> Result:
    """Add the outcomes to the run's totals once for this step, and return them as its result."""
    result = as_result(outcomes)

    def count(transaction: Transaction) -> Outcomes:
        transaction.count(result["rows"], result["rejects"])
        return outcomes

    context.home.commit_once(_COUNTED + context.step.id, Outcomes, count, context.step.batch)
    return result


def of_run(snapshot: Snapshot) -> Outcomes:
    """Return the sum of all that the run's steps have recorded."""
    return total(snapshot.checkpoints.under(_COUNTED, Outcomes).values())


def total(parts: Iterable[Mapping[str, Mapping[str, int]]]) -> Outcomes:
    sums: dict[str, Counter[str]] = {}
    for outcomes in parts:
        for table, counts in outcomes.items():
            sums.setdefault(table, Counter()).update(counts)
    return {table: dict(counts) for table, counts in sums.items()}


def equation(table: str, counts: Mapping[str, int]) -> str:
    rare = (outcome for outcome in (DELETED, ABSENT, SKIPPED) if counts.get(outcome))
    shown = [INSERTED, UPDATED, KEPT, REJECTED, *rare]
    parts = " + ".join(f"{counts.get(outcome, 0):,} {outcome}" for outcome in shown)
    return f"{table}: {counts.get(READ, 0):,} read = {parts}"


def as_result(outcomes: Outcomes) -> Result:
    return {
        "rows": {name: sum(c.get(o, 0) for o in WRITTEN) for name, c in outcomes.items()},
        "rejects": sum(counts.get(REJECTED, 0) for counts in outcomes.values()),
        "outcomes": outcomes,
    }
