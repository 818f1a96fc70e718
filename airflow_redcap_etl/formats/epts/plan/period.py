"""Selects the rows that were created or changed within a period."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, time

from airflow_redcap_etl.databases.schema import Field
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.job import PARAMETER, TIME_PARAMETERS
from airflow_redcap_etl.formats.epts.plan.joins import AliasedTable, Joins

# OpenMRS stamps these whether or not an item lists them.
USUAL_DATES = ("date_created", "date_changed", "date_voided", "date_retired")
_CONDITIONS = ("extra_condition_for_extract", "join_extra_condition", "query")


@dataclass(frozen=True)
class Period:
    """A span on the source's clock. It includes its start and not its end."""

    start: datetime | None
    end: datetime | None
    is_backfill: bool

    def is_selected_by(self, sources: Iterable[model.Source]) -> bool:
        """Say whether an item's own SQL selects by the parameters that this run sets."""
        own = TIME_PARAMETERS if self.is_backfill else ("previousCutoff",)
        nodes = model.nodes(tuple(sources))
        texts = (getattr(node, name, "") for node in nodes for name in _CONDITIONS)
        return any(name in own for text in texts for name in PARAMETER.findall(text))

    def condition(self, joins: Joins, listed: Iterable[str]) -> str | None:
        """Return the SQL that selects its rows, or None if the item has no date to go by."""
        dates = {
            each: _dates(each, listed if each is joins.main else ()) for each in joins.main.walk()
        }
        if not (dates[joins.main] or (self.is_backfill and any(dates.values()))):
            return None
        terms = [self._within(joins, each, f) for each, fields in dates.items() for f in fields]
        if not self.is_backfill:  # a row without any date may be new
            undated = (f"{joins.column(joins.main, f.name)} IS NULL" for f in dates[joins.main])
            terms.append(" AND ".join(undated))
        return f"({' OR '.join(terms)})"

    def _within(self, joins: Joins, table: AliasedTable, field: Field) -> str:
        column, start = joins.column(table, field.name), self.start
        if start and field.type.kind == "date":
            start = datetime.combine(start.date(), time())
        ends = ((">=", start), ("<", self.end))
        literal = joins.db.literal
        return " AND ".join(f"{column} {sign} {literal(date_text(at))}" for sign, at in ends if at)


def date_text(moment: datetime) -> str:
    """Write midnight as a day, because SQLite compares dates as text."""
    return str(moment.date() if moment.time() == time() else moment)


def _dates(table: AliasedTable, listed: Iterable[str]) -> list[Field]:
    own = table.conf.observation_date_fields if table.conf else ()
    found = map(table.table.field, (*own, *listed, *USUAL_DATES))
    return list({field.name: field for field in found if field}.values())
