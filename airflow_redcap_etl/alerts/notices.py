"""Decides which mails and webhook calls a run causes, and words them."""

from collections.abc import Callable, Iterator
from functools import partial

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.report import Mail, Report
from airflow_redcap_etl.core.run import Message, Run, utc_now
from airflow_redcap_etl.core.settings import Event

LINES_SHOWN = 50
_HEADLINES = {
    "failure": "failed",
    "rejects": "rejected values",
    "schema_change": "found a changed design",
}


def wants_alerts(process: Process, run: Run) -> bool:
    return not run.options.dry_run and bool(process.settings.notify or process.mails(run, None))


def announce(process: Process, run: Run, report: Report) -> None:
    """Send a run's alerts. One that fails is logged, and changes neither the run nor the others."""
    _send_all(run, _deliveries(process, run, report))


def announce_export_failure(process: Process, run: Run, error: str) -> None:
    """Tell those whom ``notify`` names. The load's own alerts have gone out already."""
    report = Report(
        process=process.id, run_id=run.id, succeeded=False, error=error, finished_at=utc_now()
    )
    _send_all(run, _notices(process, run, report))


def _send_all(run: Run, deliveries: Iterator[Callable[[], None]]) -> None:
    for send in deliveries:
        try:
            send()
        except EtlError as error:
            run.log(Message(f"An alert was not sent. {error}", "error"))


def send_test_mail(process: Process, run: Run) -> list[str]:
    """Write to every address that an alert could go to, and return them."""
    from airflow_redcap_etl.alerts.delivery import send_mail

    addresses = tuple(target for target in process.settings.notify if "://" not in target)
    subject, body = f"Test from {process.id}", "Alerts about this process will arrive like this."
    mails = [*process.mails(run, None), Mail(to=addresses, subject=subject, body=body)]
    for mail in mails:
        send_mail(process.settings, run, mail)
    return list(dict.fromkeys(address for mail in mails for address in mail.to))


def _deliveries(process: Process, run: Run, report: Report) -> Iterator[Callable[[], None]]:
    from airflow_redcap_etl.alerts.delivery import send_mail

    for mail in process.mails(run, report):
        yield partial(send_mail, process.settings, run, mail)
    yield from _notices(process, run, report)


def _notices(process: Process, run: Run, report: Report) -> Iterator[Callable[[], None]]:
    from airflow_redcap_etl.alerts.delivery import post_webhook, send_mail

    settings = process.settings
    if not (events := [event for event in _events(report) if event in settings.notify_on]):
        return
    subject = f"{process.id} {' and '.join(_HEADLINES[event] for event in events)}"
    body = "\n".join(_lines(report))
    for target in settings.notify:
        if "://" in target:
            payload = {"text": f"{subject}\n{body}", "events": events, "report": report}
            yield partial(post_webhook, run, target, payload)
        else:
            yield partial(send_mail, settings, run, Mail(to=(target,), subject=subject, body=body))


def _events(report: Report) -> Iterator[Event]:
    if not report.succeeded:
        yield "failure"
    if report.has_new_rejects:
        yield "rejects"
    if report.schema_changes:
        yield "schema_change"


def _lines(report: Report) -> Iterator[str]:
    yield f"Run {report.run_id} {'succeeded' if report.succeeded else 'failed'}."
    rejects = report.reject_counts if report.rejects or report.has_new_rejects else []
    sections = {
        "Error": (report.error or "").splitlines(),
        "Changes in the source's design": report.schema_changes,
        "Values in _etl_rejects": [f"{r.table}.{r.field}, {r.reason}: {r.count}" for r in rejects],
        "Issues in redcap_issues": [f"{kind}: {count}" for kind, count in report.issues.items()],
        "Rows written": [f"{table}: {count}" for table, count in report.rows.items()],
    }
    for title, lines in sections.items():
        if lines:
            yield f"\n{title}:"
            yield from (f"  {line}" for line in lines[:LINES_SHOWN])
            if len(lines) > LINES_SHOWN:
                yield f"  and {len(lines) - LINES_SHOWN} more"
