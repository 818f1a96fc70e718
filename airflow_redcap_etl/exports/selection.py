"""Narrows a dataset to some tables or one group, and puts labels in place of codes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import polars as pl

from airflow_redcap_etl.core.errors import EtlError, listed, suggestion
from airflow_redcap_etl.engine.dataset import Column, Dataset, Table, is_matched


def with_tables(dataset: Dataset, globs: Sequence[str]) -> Dataset:
    names = [table.name for table in dataset.tables]
    for glob in globs:
        if not any(is_matched(name, [glob]) for name in names):
            fix = suggestion(glob, names) or "A dry run without 'tables' lists them."
            raise EtlError(f"No table to export matches '{glob}'.", fix)
    chosen = {name for name in names if not globs or is_matched(name, globs)}
    tables = (
        replace(table, foreign_keys=tuple(k for k in table.foreign_keys if k.parent.name in chosen))
        for table in dataset.tables
        if table.name in chosen
    )
    return replace(dataset, tables=tuple(tables))


def record_ids(table: Table, frame: pl.DataFrame) -> pl.Series:
    """Return each row's record id as text. Projects that share a table may each have a column."""
    ids, *others = (as_codes(frame[name]) for name in table.with_role("record id"))
    for other in others:
        ids = ids.replace("", None).fill_null(other)
    return ids


def as_codes(values: pl.Series) -> pl.Series:
    """Return values as a data dictionary spells them."""
    if values.dtype == pl.Boolean:
        return values.cast(pl.Int8).cast(pl.String)
    texts = values.cast(pl.String)
    return texts.str.strip_suffix(".0") if values.dtype.is_float() else texts


def choices_of(column: Column) -> dict[str, str]:
    """Return the labels of the codes that the column can hold, where 01 may have become 1."""
    choices = dict(column.meaning.choices)
    if column.dtype == pl.Boolean:
        return {code: text for code, text in choices.items() if code in ("0", "1")}
    if not (choices and column.dtype.is_numeric()):
        return choices
    codes = _stored_codes(tuple(choices), column.dtype)
    return {code: text for code, text in zip(codes, choices.values(), strict=True) if code}


@lru_cache  # since most columns have the same few codes
def _stored_codes(codes: tuple[str, ...], dtype: pl.DataType) -> tuple[str | None, ...]:
    return tuple(as_codes(pl.Series(codes, dtype=pl.String).cast(dtype, strict=False)))


def of_group(dataset: Dataset, group: str, *, may_be_empty: bool = False) -> Dataset:
    """Keep a data access group's records. Other tables go, unless they only describe the design."""
    holders = [t for t in dataset.tables if t.with_role("group") and t.with_role("record id")]
    if not holders:
        raise EtlError(
            f"The tables of '{dataset.process}' do not say which group a record is in.",
            "Load redcap_data_access_group: by a FIELD rule, or with autogen_include_dag_fields.",
        )
    found, known = [pl.Series(dtype=pl.String)], set()
    for table in holders:
        name = table.with_role("group")[0]
        for frame in table.read([name, *table.with_role("source", "record id")]):
            groups = frame[name].cast(pl.String)
            known |= set(groups.drop_nulls().unique()) - {""}
            found.append(_records(table, frame).filter(groups == group).unique())
    if group not in known and not may_be_empty:
        fix = f"Use one of these unique names: {listed(sorted(known))}." if known else ""
        raise EtlError(f"No loaded record is in the group '{group}'.", fix)
    members = pl.concat(found).unique().implode()

    def narrowed(table: Table) -> Table:
        def read(names: Sequence[str]) -> Iterator[pl.DataFrame]:
            needed = dict.fromkeys([*names, *table.with_role("source", "record id")])
            for frame in table.read(list(needed)):
                yield frame.filter(_records(table, frame).is_in(members))[list(names)]

        return replace(table, read=read)

    tables = (
        table if table.content == "design" else narrowed(table)
        for table in dataset.tables
        if table.content == "design" or table.with_role("record id")
    )
    return replace(dataset, tables=tuple(tables))


def _records(table: Table, frame: pl.DataFrame) -> pl.Series:
    """Return what identifies each row's record among all of a workflow's projects."""
    sources = table.with_role("source")
    return (frame[sources[0]].cast(pl.String) if sources else "1") + (
        " " + record_ids(table, frame)
    )


def with_labels(table: Table) -> Table:
    """Put labels in place of codes. A code without a label, and a boolean, stay as they are."""
    labels = {c.name: choices_of(c) for c in table.columns if c.dtype != pl.Boolean}
    labels = {name: choices for name, choices in labels.items() if choices}

    def read(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        for frame in table.read(names):
            coded = (values for values in frame if values.name in labels)
            yield frame.with_columns([as_codes(each).replace(labels[each.name]) for each in coded])

    columns = (
        Column(c.name, pl.String(), replace(c.meaning, role="label", choices={}))
        if c.name in labels
        else c
        for c in table.columns
    )
    return replace(table, columns=tuple(columns), read=read)
