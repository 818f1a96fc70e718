"""Decides which rows each table gets, in REDCap-ETL's order, and under which parent.

A *slot* is a place where a table could have a row: an export row under a suffix. Slots are offered
from parents to children, and kept if they hold data or some child keeps a slot below them. Their
columns are:

- ``slot``: its number, in creation order;
- ``parent``: the number of the parent's slot;
- ``record`` and ``row``: what it reads in the export;
- ``suffix``: a position in the table's full suffixes;
- ``sees_record``: whether its children are handed all the record's rows, or only ``row``.
"""

from collections.abc import Iterator, Sequence

import polars as pl

from airflow_redcap_etl.formats.redcap.schema.model import Source, TablePlan
from airflow_redcap_etl.formats.redcap.transform.export import INDEX, Export
from airflow_redcap_etl.formats.redcap.transform.leftovers import Leftovers

_SLOT_COLUMNS = ("parent", "record", "row", "suffix", "sees_record", "has_data")
_KEY = pl.int_range(pl.len(), dtype=pl.Int64).alias("key")


class Placement:
    """``rows`` has, per table, the ``key``, ``link``, export ``row`` and ``suffix`` of each row."""

    def __init__(self, plans: Sequence[TablePlan], export: Export, leftovers: Leftovers) -> None:
        self._leftovers = leftovers
        self._plans = plans
        self._export = export
        self._records = export.rows.filter(pl.col("row") == pl.col("record"))
        self.rows: dict[str, pl.DataFrame] = {}
        self.crowded_roots: list[str] = []  # those with several rows for some record
        for plan in plans:
            if plan.parent is None:
                self._place_root(plan)

    def _children(self, plan: TablePlan) -> list[TablePlan]:
        return [child for child in self._plans if child.parent == plan.name]

    def _place_root(self, plan: TablePlan) -> None:
        rows, records, children = self._export.rows, self._records, self._children(plan)
        found = rows.filter(self._have_data(plan, 0, rows["row"])) if plan.needs_data else records
        if records.height < rows.height and found["record"].n_unique() < found.height:
            self.crowded_roots.append(plan.name)
        if children:
            slots = records.with_columns(slot="record", suffix=pl.lit(0, INDEX), sees_record=True)
            needed = pl.concat([self._place_child(child, slots) for child in children])
            lacking = needed.filter(~needed.is_in(found["record"].implode()))
            if len(lacking):
                found = pl.concat([found, self._empty_roots(plan, lacking)]).sort("row")
            self._link(children, found["record"])
        self.rows[plan.name] = found.select(_KEY, "row", suffix=pl.lit(0, INDEX))

    def _empty_roots(self, plan: TablePlan, records: pl.Series) -> pl.DataFrame:
        """Return a row of each record: the first that holds the table's form, if any does."""
        rows = self._export.rows.filter(pl.col("record").is_in(records.implode()))
        holds_form = self._export.have_values(_sources(plan, 0), rows["row"])
        preferred = pl.concat([rows.filter(holds_form), rows])
        return preferred.unique("record", keep="first")

    def _place_child(self, plan: TablePlan, parents: pl.DataFrame) -> pl.Series:
        """Place a child table's rows, and return the parent's slots that it needs."""
        offers = pl.concat(self._offers(plan, parents))
        slots = offers.sort("parent", "turn", "row", "suffix").with_row_index("slot")
        children = self._children(plan)
        is_kept = pl.col("has_data")
        for child in children:
            is_kept |= pl.col("slot").is_in(self._place_child(child, slots).implode())
        kept = slots.filter(is_kept) if children else slots
        self._link(children, kept["slot"])
        self.rows[plan.name] = kept.select(_KEY, "parent", "row", "suffix")
        return kept["parent"]

    def _offers(self, plan: TablePlan, parents: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Return the table's slots, in no order. Those of a childless table all hold data."""
        handed = parents.select("record", "row", "sees_record", parent="slot", inherited="suffix")
        for turn, rows_type in enumerate(plan.rows_types):
            rows = self._export.rows
            if rows_type != "SUFFIXES":
                adopted = self._leftovers.adopted(plan, rows_type)
                rows = pl.concat([self._export.eligible[rows_type], *adopted])
            readable = self._readable(plan, rows)
            for part in handed.partition_by("sees_record") or [handed]:
                # Plain suffixes read the first row handed to them, and hand on what they got.
                if rows_type != "SUFFIXES" and part["sees_record"].any():
                    slots = part.drop("row").join(readable, on=["record", "inherited"])
                    slots = slots.with_columns(sees_record=False)
                else:
                    slots = part.join(readable, on=["record", "row", "inherited"])
                yield slots.select(*_SLOT_COLUMNS, turn=pl.lit(turn))

    def _readable(self, plan: TablePlan, rows: pl.DataFrame) -> pl.DataFrame:
        """Return these export rows under each suffix, with the parent's suffix that it extends."""
        own = len(plan.suffixes) or 1
        readable = pl.concat(
            rows.with_columns(
                has_data=self._have_data(plan, suffix, rows["row"]),
                suffix=pl.lit(suffix, INDEX),
                inherited=pl.lit(suffix // own, INDEX),
            )
            for suffix in range(len(plan.full_suffixes))
        )
        return readable if self._children(plan) else readable.filter("has_data")

    def _have_data(self, plan: TablePlan, suffix: int, rows: pl.Series) -> pl.Series:
        if not plan.needs_data:
            return rows.is_not_null()
        return self._export.have_data(_sources(plan, suffix), rows)

    def _link(self, children: list[TablePlan], kept_slots: pl.Series) -> None:
        """A child's link is the key of the first row kept in its parent's slot."""
        for child in children:
            rows = self.rows[child.name]
            links = kept_slots.search_sorted(rows["parent"], side="left").cast(pl.Int64)
            self.rows[child.name] = rows.with_columns(link=links)


def _sources(plan: TablePlan, suffix: int) -> list[Source]:
    return [column.sources[suffix] for column in plan.columns]
