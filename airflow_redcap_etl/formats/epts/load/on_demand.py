"""Finds or makes the parents and the uuids that a page's on-demand mappings ask for."""

from collections.abc import Callable
from uuid import NAMESPACE_OID, uuid5

import polars as pl

from airflow_redcap_etl.formats.epts.load.history import History
from airflow_redcap_etl.formats.epts.load.table import DestinationTable
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.keys import ID, OCCURRENCE, REASON, TARGET
from airflow_redcap_etl.formats.epts.plan.routes import UUID, OnDemand, Probe, TableRoute
from airflow_redcap_etl.formats.epts.plan.values import overlaid

Create = Callable[[TableRoute, pl.DataFrame], None]
Remap = Callable[[TableRoute, pl.DataFrame], pl.DataFrame]
_INDEX = "_etl_index"


def _uuids(salt: object, texts: pl.Series) -> pl.Series:
    """Return a uuid for each text. It is the same on every run, so that no row is made twice."""
    uuids = (uuid5(NAMESPACE_OID, f"{salt} {text}") for text in texts)
    return pl.Series(map(str, uuids), dtype=pl.String)


def _identities(rows: pl.DataFrame, probe: Probe | None) -> pl.Series:
    """Return a text that tells each source row from all others, with what it looks for."""
    own = [name for name in (keys.JOINED, keys.DIGEST) if name in rows]
    parts = rows.select(ID, *own, *(probe.arguments if probe else ()))
    digests = [f" {keys.digest(text):x}" for text in keys.row_texts(parts)]
    return rows[ID] + pl.Series(digests, dtype=pl.String)


def _without_parent(demand: OnDemand, rows: pl.DataFrame, where: pl.Series) -> pl.DataFrame:
    assert demand.parent
    reason = pl.lit(f"{keys.NO_PARENT}rejected: {demand.parent.name.name}")
    return keys.rejected(rows, where, reason=reason, field=pl.lit(demand.column))


class OnDemandRows:
    def __init__(
        self, table: DestinationTable, history: History, create: Create, remap: Remap
    ) -> None:
        self.table, self.history, self._create, self._remap = table, history, create, remap

    def fill(self, demand: OnDemand, rows: pl.DataFrame) -> pl.DataFrame:
        """Give the column its value in the rows that the mapping applies to and that lack one."""
        rows = rows.with_row_index(_INDEX)
        wanting = rows.filter(pl.col(demand.wanted), pl.col(REASON).is_null())
        lacking = wanting.filter(pl.col(demand.column).is_null())
        if lacking.height:
            make = self._parents if demand.parent else self._uuids
            made = make(demand, lacking)
            found = rows.select(_INDEX).join(made, _INDEX, "left", maintain_order="left")[TARGET]
            is_lacking = rows[_INDEX].is_in(lacking[_INDEX].implode())
            if demand.parent:
                found = demand.parent.key.values(found).to_series()
                rows = _without_parent(demand, rows, is_lacking & found.is_null())
            rows = rows.with_columns(overlaid(rows[demand.column], found, is_lacking))
        if demand.parent and demand.overridden:
            placed = rows.filter(demand.wanted, pl.col(REASON).is_null())
            has_failed = rows[_INDEX].is_in(self._override(demand.parent, demand, placed).implode())
            rows = _without_parent(demand, rows, has_failed)
        return rows.drop(_INDEX)

    def _probed(self, probe: Probe | None, rows: pl.DataFrame) -> pl.Series:
        if probe is None:
            return rows.with_columns(keys.NO_TEXT.alias(TARGET))[TARGET]
        found = probe.lookup.first_rows(rows.select(probe.arguments), self.table.fetch)
        return keys.as_text(found.to_series()).alias(TARGET)

    def _uuids(self, demand: OnDemand, rows: pl.DataFrame) -> pl.DataFrame:
        """Return each row's uuid. Rows that seek the same values, none NULL, share a new one."""
        probe, job = demand.probe, self.table.route.scope.job
        assert probe
        asked = rows.select(probe.arguments)
        has_null = asked.select(pl.any_horizontal(pl.all().is_null())).to_series()
        texts = _identities(rows, probe).zip_with(has_null, keys.row_texts(asked))
        made = _uuids((job.origin, probe.lookup.template.render({})), texts)
        return rows.select(_INDEX, self._probed(probe, rows).fill_null(made))

    def _parent_rows(self, demand: OnDemand, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the parents' mapped values, each under a key of its own in the history."""
        names = {
            n: n.removeprefix(demand.prefix) for n in rows.columns if n.startswith(demand.prefix)
        }
        own = _identities(rows, demand.probe).alias(ID), pl.lit(0, pl.Int64).alias(OCCURRENCE)
        rows = rows.select(*names).rename(names).drop(keys.JOINED, keys.IS_PARTIAL, strict=False)
        return rows.with_columns(*own)

    def _parents(self, demand: OnDemand, rows: pl.DataFrame) -> pl.DataFrame:
        """Return each row's parent. Of the rows that might share a new one, the first makes it."""
        assert demand.parent
        probe, parts = demand.probe, []
        while rows.height:
            rows = rows.with_columns(self._probed(probe, rows))
            parts.append(rows.filter(pl.col(TARGET).is_not_null()).select(_INDEX, TARGET))
            rows = rows.filter(pl.col(TARGET).is_null())
            is_first = pl.lit(True) if probe is None else pl.int_range(pl.len()) == 0
            if probe and probe.equal:
                has_null = pl.any_horizontal(pl.col(probe.equal).is_null())
                is_first = has_null | pl.struct(probe.equal).is_first_distinct()
            first, rows = rows.filter(is_first), rows.filter(~is_first)
            if first.height:
                made = self._made(demand.parent, self._parent_rows(demand, first))
                parts.append(first.select(_INDEX, made))
        return pl.concat(parts)

    def _made(self, route: TableRoute, rows: pl.DataFrame) -> pl.Series:
        """Write these parents, and return their keys, or NULL for one that is rejected."""
        if (uuid := route.table.field(UUID)) and uuid.name in rows:
            own = keys.as_text(rows[uuid.name])
            rows = rows.with_columns(own.fill_null(_uuids(route.number, rows[ID])))
        connection = self.table.connection
        known = self.history.entries(connection, route, rows[ID])[ID]
        if (new := rows.filter(~pl.col(ID).is_in(known.implode()))).height:
            self._create(route, new.unique(ID, keep="first", maintain_order=True))
        placed = self.history.entries(connection, route, rows[ID])
        return rows.select(ID).join(placed, ID, "left", maintain_order="left")[TARGET]

    def _override(self, route: TableRoute, demand: OnDemand, rows: pl.DataFrame) -> pl.Series:
        """Set the parents' overridden columns, and return the rows whose values cannot be set."""
        key = route.key.names[0]
        parents = self._parent_rows(demand, rows).with_columns(rows[demand.column].alias(key))
        parents = self._remap(route, parents)
        is_good = parents[REASON].is_null()
        last = parents.filter(is_good).unique(key, keep="last", maintain_order=True)
        table = DestinationTable(self.table.db, self.table.connection, route)
        table.overwrite(last.select(ID, OCCURRENCE, key, *demand.overridden))
        return rows[_INDEX].filter(~is_good)
