"""The shapes of the charts and of the diagram of tables."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from airflow_redcap_etl.core.report import Report
from airflow_redcap_etl.plugin.run_history import Load

FEWEST_SLOTS = 12  # or a first run's bar would fill the chart
_ROUND_SECONDS = (10, 20, 30, 60, 120, 240, 600, 1200, 1800, 3600)


def count(number: float) -> str:
    return f"{number:,.0f}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "min"), (0 if hours else rest, "s"))
    return " ".join(f"{number} {unit}" for number, unit in parts if number) or "0 s"


@dataclass(frozen=True)
class Bar:
    """One run's bar, which is measured in percent of the plot."""

    load: Load
    label: str | None  # None: this run has no such figure
    left: float
    width: float
    height: float


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    axis: list[str]  # from the top down


def duration_chart(loads: Sequence[Load]) -> Chart:
    values = [load.seconds for load in loads]
    most = max(filter(None, values), default=0)
    top = next((each for each in _ROUND_SECONDS if each >= most), math.ceil(most / 3600) * 3600)
    return _chart(loads, values, top, duration)


def rows_chart(loads: Sequence[Load]) -> Chart:
    return _count_chart(loads, [load.rows for load in loads])


def changes_chart(loads: Sequence[Load]) -> Chart:
    reports = (load.report if load.rows is not None else None for load in loads)
    return _count_chart(loads, [each.records_changed if each else None for each in reports])


def _count_chart(loads: Sequence[Load], values: Sequence[int | None]) -> Chart:
    most = max(filter(None, values), default=1)
    unit = 10 ** (len(str(most)) - 1)
    top = next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= max(most, 2))
    return _chart(loads, values, top, count)


def _chart(
    loads: Sequence[Load], values: Sequence[float | None], top: int, show: Callable[[float], str]
) -> Chart:
    """Lay out a bar for each load. The first load is the newest, and goes on the right."""
    slot = 100 / max(len(loads), FEWEST_SLOTS)
    bars = [
        Bar(
            load,
            label=None if value is None else show(value),
            left=round(100 - (place + 0.85) * slot, 2),
            width=round(0.7 * slot, 2),
            height=round(max(100 * (value or 0) / top, 1), 2),
        )
        for place, (load, value) in enumerate(zip(loads, values, strict=True))
    ]
    return Chart(bars, [show(top), show(top / 2), "0"])


@dataclass(frozen=True)
class Table:
    name: str
    rows: int | None
    written: int
    rejects: int
    children: list["Table"]


def table_trees(report: Report) -> list[Table]:
    """Return each table once, under its parent. A circle of links is cut at the first name."""
    names = sorted({*report.table_rows, *report.rows, *report.parents, *report.parents.values()})
    children, rejects = defaultdict(list), Counter[str]()
    for name in names:
        children[report.parents.get(name)].append(name)
    for reject in report.reject_counts:
        rejects[reject.table] += reject.count
    placed = set()

    def tree(name: str) -> Table:
        placed.add(name)
        below = [tree(child) for child in children[name] if child not in placed]
        rows, written = report.table_rows.get(name), report.rows.get(name, 0)
        return Table(name, rows, written, rejects[name], below)

    return [tree(name) for name in (*children[None], *names) if name not in placed]
