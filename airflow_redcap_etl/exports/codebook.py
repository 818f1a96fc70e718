"""The codebook: a table with a row for each exported column."""

from collections.abc import Sequence

import polars as pl

from airflow_redcap_etl.engine.dataset import Column, Table
from airflow_redcap_etl.exports.manifest import TableEntry
from airflow_redcap_etl.exports.selection import choices_of

_HEADINGS = ("table", "column", "loaded_as", "field", "label", "type", "key", "choices", "note")
_TYPE_NAMES = {"Int64": "integer", "Float64": "number", "String": "text"}


def codebook(tables: Sequence[Table], entries: Sequence[TableEntry]) -> Table:
    rows = [
        _row(table, column, entry)
        for table, entry in zip(tables, entries, strict=True)
        for column in table.columns
    ]
    frame = pl.DataFrame(rows, dict.fromkeys(_HEADINGS, pl.String), orient="row")
    columns = tuple(Column(name, pl.String()) for name in _HEADINGS)
    return Table("codebook", columns, lambda names: iter([frame.select(names)]))


def _row(table: Table, column: Column, entry: TableEntry) -> list[str | None]:
    name, meaning, kind = column.name, column.meaning, str(column.dtype.base_type())
    codes, choices = entry.codes.get(name, {}), choices_of(column)
    keys = ["primary"] * (name in table.primary_key)
    keys += (f"refers to {key.parent}" for key in table.foreign_keys if name in key.columns)
    notes = entry.notes.get(name, [])
    if codes:
        pairs = ", ".join(f"{number} is {code}" for code, number in codes.items())
        notes = [f"Numbers stand for text codes: {pairs}.", *notes]
    cells = (
        table.name,
        name,
        f"{entry.loaded_as}.{entry.renamed.get(name, name)}",
        " ".join(meaning.fields),
        meaning.label,
        _TYPE_NAMES.get(kind, kind.lower()),
        "; ".join(keys),
        " | ".join(f"{codes.get(code, code)}, {text}" for code, text in choices.items()),
        " ".join(notes),
    )
    return [cell or None for cell in cells]
