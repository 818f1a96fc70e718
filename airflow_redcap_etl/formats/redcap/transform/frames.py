"""Builds the tables' frames. Columns of a kind are stacked, across tables, and converted once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import polars as pl
from msgspec.structs import replace

from airflow_redcap_etl.core.status import MISSING_DATA_CODE
from airflow_redcap_etl.databases.capabilities import Storage
from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT
from airflow_redcap_etl.formats.redcap.schema.model import (
    DATA_SOURCE,
    SUFFIX,
    TablePlan,
    TaskSchema,
)
from airflow_redcap_etl.formats.redcap.transform.decoder import Page
from airflow_redcap_etl.formats.redcap.transform.export import INDEX, Export
from airflow_redcap_etl.formats.redcap.transform.leftovers import Leftovers
from airflow_redcap_etl.formats.redcap.transform.placement import Placement
from airflow_redcap_etl.formats.redcap.transform.values import Conversion, conversion_of, convert

INVALID_VALUES = pl.Schema(
    {"row": INDEX} | dict.fromkeys(("table_name", "field_name", "value", "reason"), pl.String)
)


@dataclass(frozen=True)
class Transformed:
    """Keys and links count from 0, in the order in which REDCap-ETL creates rows."""

    tables: dict[str, pl.DataFrame] = field(repr=False)
    rejects: pl.DataFrame = field(repr=False)
    warnings: list[str]
    # By table, the record of each row. Tables with natural keys are left out.
    records: dict[str, pl.Series] = field(default_factory=dict, repr=False)
    observations: pl.DataFrame | None = field(default=None, repr=False)
    history: pl.DataFrame | None = field(default=None, repr=False)  # the records that differ

    @property
    def bad_values(self) -> int:
        """Return the number of rejects, less the missing data codes."""
        return int((self.rejects["reason"] != MISSING_DATA_CODE).sum())


@dataclass(frozen=True)
class Block:
    """A table's rows under one suffix."""

    plan: TablePlan
    suffix: int
    rows: pl.DataFrame
    values: dict[str, pl.Series] = field(default_factory=dict)  # by column, once converted


class _Piece(NamedTuple):
    """One column of a block."""

    block: Block
    column: str
    source: str
    cells: pl.Series


class Stacks:
    """The cells of some blocks, gathered by how they are converted."""

    def __init__(self, blocks: Iterable[Block], export: Export) -> None:
        self._has_nul = export.has_nul
        self._stacks: dict[Conversion, list[_Piece]] = defaultdict(list)
        for block in blocks:
            for how, piece in _pieces(block, export):
                self._stacks[how].append(piece)

    def convert(self, storage: Storage) -> list[pl.DataFrame]:
        """Fill in the blocks, and return the values that did not fit."""
        if not self._has_nul:  # which saves searching every column
            storage = replace(storage, holds_nul=True)
        stacks = self._stacks.items()
        return [each for how, pieces in stacks for each in _convert_stack(pieces, how, storage)]


def transform(schema: TaskSchema, pages: Sequence[Page], storage: Storage) -> Transformed:
    """The pages come from one Decoder, and no record is in two of them."""
    export = Export(schema, pages)
    wholes = _undivided(schema.plans)
    leftovers = Leftovers(wholes, schema.repeats, export)
    placement = Placement(wholes, export, leftovers)
    blocks = {
        plan.name: _blocks(plan, placement.rows[plan.continues or plan.name])
        for plan in schema.plans
    }
    stacks = Stacks((block for found in blocks.values() for block in found), export)
    keys = export.read([schema.record_id, EVENT, INSTRUMENT, INSTANCE], export.rows["row"])
    records = {name: keys[schema.record_id][rows["row"]] for name, rows in placement.rows.items()}
    crowded_roots = placement.crowded_roots
    invalid_values = [INVALID_VALUES.to_frame()]
    for plan in wholes:
        if len(rows := leftovers.unnumbered(plan, placement.rows[plan.name]["row"])):
            invalid_values.append(_unnumbered(plan.name, rows, keys[INSTANCE]))
    del export, leftovers, placement  # the grid of cells is the largest thing here
    invalid_values += stacks.convert(storage)
    return Transformed(
        {name: _frame(found, schema.number) for name, found in blocks.items()},
        rejects_of(pl.concat(invalid_values), keys, schema.record_id),
        [
            f"ROOT table '{name}' has fields with several values per record, so it has several "
            "rows for some records. Move those fields to a table of events or repeats."
            for name in crowded_roots
        ],
        records,
    )


def _undivided(plans: Sequence[TablePlan]) -> list[TablePlan]:
    """Return the tables with their parts joined, as a value in any part makes a row in all."""
    wholes = {plan.name: plan for plan in plans if not plan.continues}
    for plan in plans:
        if plan.continues:
            first = wholes[plan.continues]
            wholes[first.name] = replace(first, columns=first.columns + plan.columns)
    return list(wholes.values())


def _unnumbered(table: str, rows: pl.Series, instances: pl.Series) -> pl.DataFrame:
    """Return the rejects that tell which of a table's rows are instances, as no column does."""
    return rows.to_frame("row").with_columns(
        table_name=pl.lit(table),
        field_name=pl.lit(INSTANCE),
        value=instances.gather(rows),
        reason=pl.lit("stored without its instance number"),
    )


def _blocks(plan: TablePlan, rows: pl.DataFrame) -> list[Block]:
    if len(plan.full_suffixes) == 1 or rows.is_empty():
        return [Block(plan, 0, rows)]
    return [Block(plan, part["suffix"][0], part) for part in rows.partition_by("suffix")]


def _pieces(block: Block, export: Export) -> Iterator[tuple[Conversion, _Piece]]:
    plan, rows = block.plan, block.rows["row"]
    sources = [part.sources[block.suffix] for part in plan.columns]
    cells = export.read([source.name for source in sources], rows)
    if plan.suffixes:
        cells[SUFFIX] = pl.repeat(plan.full_suffixes[block.suffix], len(rows), eager=True)
    for part, source in zip(plan.columns, sources, strict=True):
        piece = _Piece(block, part.column.name, source.name, cells[source.name])
        yield conversion_of(part, source, is_tidy=plan.natural_key > 0), piece


def _convert_stack(pieces: list[_Piece], how: Conversion, storage: Storage) -> list[pl.DataFrame]:
    """Fill in the pieces' blocks, and return the invalid values."""
    cells = pl.concat([piece.cells for piece in pieces], rechunk=True)
    starts = [0, *accumulate(piece.block.rows.height for piece in pieces)]
    converted = convert(cells, how, storage)
    for piece, start in zip(pieces, starts, strict=False):
        values = converted.values.slice(start, piece.block.rows.height)
        piece.block.values[piece.column] = values.alias(piece.column)
    invalid_values = []
    for reason, positions in converted.invalid_values.items():
        if positions.is_empty():
            continue
        owners = pl.Series(starts, dtype=INDEX).search_sorted(positions, side="right") - 1
        rows = pl.concat([piece.block.rows["row"] for piece in pieces])
        found = {
            "row": rows.gather(positions),
            "table_name": pl.Series([piece.block.plan.name for piece in pieces]).gather(owners),
            "field_name": pl.Series([piece.source for piece in pieces]).gather(owners),
            "value": cells.gather(positions),
        }
        invalid_values.append(pl.DataFrame(found).with_columns(reason=pl.lit(reason)))
    return invalid_values


def _frame(blocks: list[Block], task_number: int) -> pl.DataFrame:
    plan, frames = blocks[0].plan, []
    for block in blocks:
        keys = [block.rows["key"].alias(plan.key)]
        keys += [block.rows["link"].alias(plan.link)] if plan.link else []
        source = pl.Series(DATA_SOURCE, [], pl.Int32).extend_constant(task_number, len(keys[0]))
        values = (block.values[part.column.name] for part in plan.columns)
        frames.append(pl.DataFrame(keys).hstack([source, *values]))
    return frames[0] if len(frames) == 1 else pl.concat(frames).sort(plan.key)


def rejects_of(
    invalid_values: pl.DataFrame, row_keys: dict[str, pl.Series], record_id: str
) -> pl.DataFrame:
    invalid_values = invalid_values.unique().sort("row", "table_name", "field_name", "reason")
    keys = {name: values[invalid_values["row"]] for name, values in row_keys.items()}
    return invalid_values.select(
        "table_name",
        keys[record_id].alias("record_id"),
        "field_name",
        "value",
        "reason",
        keys[EVENT].alias(EVENT),
        keys[INSTRUMENT].alias(INSTRUMENT),
        keys[INSTANCE].cast(pl.Int32, strict=False).alias(INSTANCE),
    )
