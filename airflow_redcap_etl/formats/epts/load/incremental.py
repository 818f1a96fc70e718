"""Decides whether a run reads everything, or only the rows of a period."""

from datetime import UTC, timedelta

from airflow_redcap_etl.core.run import Window
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.job import EptsJob
from airflow_redcap_etl.formats.epts.plan.keys import digest
from airflow_redcap_etl.formats.epts.plan.period import Period

# For clocks that disagree, and for transactions that were under way at the cutoff.
OVERLAP = timedelta(minutes=90)
# UTC is the default, and so says nothing about the source's clock, which may be 12 hours behind.
OVERLAP_WITHOUT_ZONE = timedelta(hours=14)
# A stored name: the series of the checkpoint that says what the last full run began with.
_FINGERPRINT = "fingerprint"
# These do not change which rows there are, or they hold a password.
_IRRELEVANT = ("at", "placeholders", "src_conn_info", "dst_conn_info", "main_conn_info")


def _fingerprint(job: EptsJob) -> int:
    """Return a number that changes with the file's rules, its parameters or its source."""
    rules = [
        [
            (name, len(value) if type(value) is tuple and any(model.nodes(value)) else value)
            for name, default in _defaults(node)
            if name not in _IRRELEVANT and (value := getattr(node, name)) != default
            if not isinstance(value, model.Node)
        ]
        for node in model.nodes(job.config)
        if not isinstance(node, model.Connection)
    ]
    scripts = [
        job.script(node, node.script)
        for node in model.nodes(job.config)
        if isinstance(node, model.Query) and not node.query.strip()
    ]
    return digest(rules, scripts, job.address(job.source).place)


def _defaults(node: model.Node) -> list[tuple[str, object]]:
    """Return each field with its default, so that a key that a release adds changes nothing."""
    plain = type(node)(at=node.at)
    return [(name, getattr(plain, name)) for name in node.__struct_fields__]


def why_full(context: RunContext[EptsJob]) -> str | None:
    """Return why an incremental process must read everything in this run, if it must."""
    state, settings = context.home.state(), context.job.settings
    if not (state.cutoff and state.last_full_load):
        return "there has been no full run yet"
    if context.started_at - state.last_full_load >= settings.full_every:
        return f"the last full run is older than full_every ({settings.full_every})"
    with context.home.reading() as snapshot:
        stored = snapshot.lasting_checkpoints(_FINGERPRINT).get(_FINGERPRINT, int)
    return None if stored == _fingerprint(context.job) else "the rules or the source have changed"


def note_full_run(job: EptsJob, transaction: Transaction) -> None:
    """Store what a run that reads everything begins with, for the later ones to compare."""
    transaction.lasting_checkpoints(_FINGERPRINT).put(_FINGERPRINT, _fingerprint(job))


def period_of(context: RunContext[EptsJob], window: Window) -> Period | None:
    """Return the period whose rows the run reads, or None if it reads them all."""
    job, options, settings = context.job, context.options, context.job.settings
    if options.is_backfill:
        start, end = (at and job.local(at) for at in (options.start, options.end))
        return Period(start, end, is_backfill=True)
    if not (settings.incremental and (cutoff := window.previous_cutoff)):
        return None
    # A column with a time zone is compared in UTC, so the earlier of the two readings is taken.
    start = min(job.local(cutoff), cutoff.astimezone(UTC).replace(tzinfo=None))
    overlap = OVERLAP_WITHOUT_ZONE if settings.timezone == "UTC" else OVERLAP
    return Period((start - overlap).replace(microsecond=0), None, is_backfill=False)
