"""Records the rows that could not be placed. Each stays on record until it is read again."""

import polars as pl

from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
from airflow_redcap_etl.formats.epts.plan.keys import FIELD, ID, IS_PARTIAL, REASON, SKIPPED, VALUE
from airflow_redcap_etl.formats.epts.plan.routes import Route

_STORED_ID = pl.col(ID).str.head(255)


def _source(route: Route) -> int:
    return route.number % 2**31


def is_partial(rows: pl.DataFrame) -> pl.Expr:
    return (pl.col(IS_PARTIAL) if IS_PARTIAL in rows else pl.lit(False)).alias(IS_PARTIAL)


def reject_reasons(snapshot: Snapshot, route: Route) -> dict[str, str]:
    return snapshot.rejects.reasons(_source(route))


class RejectedRows:
    """Keeps each route's rejects up to date, with one look-up of the earlier ones per task."""

    def __init__(self) -> None:
        self._earlier: dict[Route, pl.Series] = {}

    def earlier(self, snapshot: Snapshot, route: Route) -> pl.Series:
        """Return the source keys that were on record when this task first asked."""
        if route not in self._earlier:
            ids = snapshot.rejects.record_ids(source=_source(route))
            self._earlier[route] = pl.Series(ID, ids, pl.String)
        return self._earlier[route]

    def record(self, transaction: Transaction, route: Route, rows: pl.DataFrame) -> None:
        """Replace these rows' earlier rejects. The rows that have a reason are the new ones.

        A row that lacks some of its repeats keeps its earlier rejects, which may be theirs.
        """
        is_earlier = _STORED_ID.is_in(self.earlier(transaction, route).implode())
        rows = rows.with_columns(is_partial(rows))
        stale = rows.select(ID, IS_PARTIAL).filter(is_earlier, ~pl.col(IS_PARTIAL))
        transaction.rejects.remove(stale[ID].to_list(), source=_source(route))
        if (rows := rows.filter(pl.col(REASON) != SKIPPED)).height:
            rejects = rows.select(
                source=pl.lit(_source(route)),
                table_name=pl.lit(str(route.name)),
                record_id=ID,
                field_name=pl.col(FIELD).fill_null(""),
                value=VALUE,
                reason=REASON,
            )
            transaction.rejects.add(rejects.filter(~rows[IS_PARTIAL]))
            transaction.rejects.add_missing(rejects.filter(rows[IS_PARTIAL]))
