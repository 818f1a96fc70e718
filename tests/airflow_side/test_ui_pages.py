"""What the Loads pages say about a given history. No Airflow runs here."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser

import msgspec
import pytest

from airflow_redcap_etl.core.report import Report
from airflow_redcap_etl.core.status import RejectCount
from airflow_redcap_etl.plugin import figures, pages
from airflow_redcap_etl.plugin.run_history import Load, RunHistory, State

NOW = datetime(2026, 3, 10, 9, tzinfo=UTC)


def ago(hours):
    return NOW - timedelta(hours=hours)


def run(hours_ago, state=State.LOADED, trigger="scheduled", **reported):
    """A run of a minute. Only one that ended by itself has a report."""
    start = ago(hours_ago)
    end = None if state in (State.RUNNING, State.QUEUED) else start + timedelta(minutes=1)
    succeeded, report = state is State.LOADED, None
    if succeeded or "error" in reported:
        whole = {"last_success": end} if succeeded and trigger != "backfill" else {}
        fields = {"rows": {"visit": 5}} | whole | reported
        report = Report(process="p", run_id="r", succeeded=succeeded, finished_at=end, **fields)
    times = {"due_at": start, "started_at": start, "finished_at": end}
    return Load(run_id="r", trigger=trigger, state=state, report=report, **times)


def history(*loads, ticks=(7, -17), **fields):
    """Nightly unless told otherwise: due seven hours ago, and next in seventeen."""
    fields = {"process": "p", "dag_id": "p"} | fields
    return RunHistory(loads=list(loads), ticks=tuple(map(ago, ticks)), **fields)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html.partition("<body>")[2].rpartition("<script>")[0])
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


HISTORIES = {
    "loaded last night": (history(run(7)), State.FRESH),
    "no schedule": (history(run(900, trigger="manual"), ticks=()), State.LOADED),
    "never run": (history(ticks=()), State.NEVER),
    "the scheduler is down": (history(run(31), ticks=(31, 7)), State.LATE),
    "only just due": (history(run(24.01), ticks=(24.01, 0.01)), State.FRESH),
    "stuck in the queue": (history(run(7, State.QUEUED), run(31)), State.LATE),
    "under way": (history(run(7, State.RUNNING), run(31)), State.RUNNING),
    "running past the next": (history(run(31, State.RUNNING), ticks=(31, 7)), State.LATE),
    "stuck for many short intervals": (
        history(run(1, State.RUNNING), ticks=(0.03, 0.01)),
        State.LATE,
    ),
    "just begun on short intervals": (
        history(run(0.04, State.RUNNING), ticks=(0.03, 0.01)),
        State.RUNNING,
    ),
    "a part that failed spoils nothing": (
        history(run(1, State.FAILED, "manual", error="No.", scope="partial"), run(7)),
        State.FRESH,
    ),
    "failed": (history(run(7, State.FAILED, error="No."), run(31)), State.FAILED),
    "killed": (history(run(7, State.FAILED), run(31)), State.FAILED),
    "failed, and trying again": (
        history(run(1, State.RUNNING), run(7, State.FAILED)),
        State.FAILED,
    ),
    "mended by hand": (history(run(1, trigger="manual"), run(7, State.FAILED)), State.FRESH),
    "a backfill mends nothing": (
        history(run(1, trigger="backfill"), run(7, State.FAILED)),
        State.FAILED,
    ),
    "nor spoils anything": (history(run(1, State.FAILED, "backfill"), run(7)), State.FRESH),
    "a failed dry run": (
        history(replace(run(1, State.FAILED, "manual"), is_dry_run=True), run(7)),
        State.FRESH,
    ),
    "marked as successful": (history(run(7, State.UNREPORTED), run(31)), State.LATE),
    "its source has stalled": (history(run(7, fresh_as_of=ago(720))), State.STALE),
    "its source loads earlier": (history(run(7, fresh_as_of=ago(20)), run(31)), State.FRESH),
    "a part hides no failure": (
        history(run(1, trigger="manual", scope="partial", standing_failure="No."), run(7)),
        State.FAILED,
    ),
    "paused": (history(run(31), is_paused=True), State.PAUSED),
    "broken": (history(ticks=(), problems="No such key."), State.BROKEN),
}


@pytest.mark.parametrize(("given", "state"), HISTORIES.values(), ids=HISTORIES)
def test_freshness_is_judged_against_the_schedule(given, state):
    assert given.state(NOW) is state
    for render in (pages.tab, pages.overview):
        text = Page(render([given], NOW, "/")).text
        assert state.label in text
        assert "None" not in text.replace("None.", "").replace("None in", "")


def test_a_report_from_before_runs_had_a_scope_is_read():
    end = ago(6).isoformat()
    stored = {"process": "p", "run_id": "r", "succeeded": True, "finished_at": end}
    report = msgspec.convert(stored | {"last_success": end, "rows": {"visit": 5}}, Report)

    given = history(replace(run(7), report=report))

    assert (given.state(NOW), given.loaded_at, given.last_loaded.rows) == (State.FRESH, ago(6), 5)


def test_the_overview_puts_trouble_first_and_says_what_it_is():
    histories = [
        history(run(7, rows={"a": 1200, "b": 34}), process="alpha"),
        history(run(31), ticks=(31, 7), process="beta"),
        history(run(7, State.FAILED, error="The token is wrong."), process="gamma"),
        history(run(7, State.FAILED), process="omega"),
    ]
    text = Page(pages.overview(histories, NOW, "/")).text
    expected = ["2 Failed", "1 Late", "1 Up to date", "gamma", "The token is wrong."]
    expected += ["omega", "left no report", "beta", "alpha", "6 hours ago 1,234"]
    assert sorted(expected, key=text.index) == expected


@pytest.mark.parametrize("render", [pages.tab, pages.overview])
def test_markup_in_any_text_stays_text(render):
    def pages_with(text):
        loaded = run(
            31,
            mode=text,
            rows={f"table_{text}": 1},
            parents={f"table_{text}": f"parent {text}"},
            schema_changes=[f"change {text}"],
            reject_counts=[RejectCount(text, f"field {text}", f"reason {text}", 1)],
        )
        failed = replace(run(7, State.FAILED, error=f"error {text}"), run_id=text)
        named = {"process": text, "dag_id": text, "schedule": text}
        histories = [history(failed, loaded, **named), history(loaded), history(problems=text)]
        return Page(render(histories, NOW, "/base/"))

    markup = """"'></title></pre><img src=x onerror=alert(1)>&lt;{{7*7}}"""
    marked, plain = pages_with(markup), pages_with("zzz")

    assert [(tag, [*names]) for tag, names in sorted(marked.tags, key=lambda each: each[0])] == [
        (tag, [*names]) for tag, names in sorted(plain.tags, key=lambda each: each[0])
    ]
    assert marked.text.count(markup) == plain.text.count("zzz") > 3
    assert all(link["href"].startswith("/base/dags/") for tag, link in marked.tags if tag == "a")


def test_the_diagram_holds_each_table_once_whatever_the_links():
    def flatten(tables, parent=None):
        for table in tables:
            yield table.name, parent
            yield from flatten(table.children, table.name)

    for seed in range(50):
        chance, names = random.Random(seed), [f"t{n}" for n in range(60)]
        parents = {name: chance.choice(names) for name in chance.sample(names, 55)}
        report = run(1, rows=dict.fromkeys(names, 1), parents=parents).report

        drawn = list(flatten(figures.table_trees(report)))

        assert sorted(name for name, _ in drawn) == sorted(names)
        assert all(parent in (None, parents.get(name)) for name, parent in drawn)


@pytest.mark.parametrize(
    ("rows", "axis", "heights"),
    [([0], ["2", "1", "0"], [1]), ([300, 1500], ["2,000", "1,000", "0"], [15, 75])],
)
def test_bars_are_to_scale_with_the_newest_on_the_right(rows, axis, heights):
    chart = figures.rows_chart([run(n, rows={"a": count}) for n, count in enumerate(rows)])
    assert (chart.axis, [bar.height for bar in chart.bars]) == (axis, heights)
    assert chart.bars[0].left == max(bar.left for bar in chart.bars)


def test_the_tab_counts_issues_only_where_there_are_some():
    def text(**reported):
        return Page(pages.tab([history(run(7, **reported))], NOW, "/")).text

    assert "out_of_range1,234" in text(issues={"out_of_range": 1234})
    assert "redcap_issues" not in text()
