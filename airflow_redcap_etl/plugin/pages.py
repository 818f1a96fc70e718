"""Renders histories as HTML pages, which hold their own style and script and fetch nothing."""

import base64
import hashlib
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import jinja2
import pendulum

from airflow_redcap_etl.core.errors import counted
from airflow_redcap_etl.plugin import figures
from airflow_redcap_etl.plugin.run_history import RunHistory, State

RUNS_IN_TAB = 48
RUNS_IN_OVERVIEW = 7
PROBLEMS_IN_OVERVIEW = 5
# The templates in tab/, from the top down. Each is given one history, and may render nothing.
TAB_SECTIONS = (
    *("summary", "trouble", "facts", "charts", "tables"),
    *("data", "cuts", "issues", "past_error", "runs"),
)

_FOLDER = Path(__file__).with_name("templates")
_STYLE, _SCRIPT = ((_FOLDER / name).read_text("utf-8") for name in ("page.css", "page.js"))


def _allow(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src {_allow(_STYLE)}; "
    f"script-src {_allow(_SCRIPT)}; base-uri 'none'; form-action 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _distance(time: datetime, now: datetime) -> str:
    span = pendulum.instance(time).diff_for_humans(pendulum.instance(now), absolute=True)
    return f"{span} ago" if time <= now else f"in {span}"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(style=_STYLE, script=_SCRIPT, figures=figures, State=State)
_templates.filters.update(
    number=figures.count,
    counted=counted,
    duration=figures.duration,
    distance=_distance,
    utc=lambda time: time.astimezone(UTC),
    segment=lambda text: quote(text, safe=""),
)


def overview(histories: list[RunHistory], now: datetime, airflow: str) -> str:
    """Render the overview. ``airflow`` is Airflow's base path, with a closing slash."""
    rows = [(history.state(now), history) for history in histories]
    rows.sort(key=lambda row: (row[0].urgency, row[1].process))
    return _templates.get_template("overview.html").render(
        rows=rows,
        totals=Counter(state for state, _ in rows),
        runs_shown=RUNS_IN_OVERVIEW,
        lines_shown=PROBLEMS_IN_OVERVIEW,
        now=now,
        airflow=airflow,
    )


def tab(histories: list[RunHistory], now: datetime, airflow: str) -> str:
    return _templates.get_template("tab.html").render(
        histories=histories, sections=TAB_SECTIONS, runs_shown=RUNS_IN_TAB, now=now, airflow=airflow
    )


def notice(text: str) -> str:
    return _templates.get_template("notice.html").render(text=text)
