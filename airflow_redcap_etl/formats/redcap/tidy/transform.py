"""Builds the frames of the tidy layout's tables."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_

import polars as pl

from airflow_redcap_etl.core.status import MISSING_DATA_CODE
from airflow_redcap_etl.databases.capabilities import Storage
from airflow_redcap_etl.formats.redcap.logic.branching import Branching
from airflow_redcap_etl.formats.redcap.project import INSTANCE, SURVEY_IDENTIFIER
from airflow_redcap_etl.formats.redcap.schema.model import TaskSchema
from airflow_redcap_etl.formats.redcap.tidy.files import list_files
from airflow_redcap_etl.formats.redcap.tidy.forms import boxes
from airflow_redcap_etl.formats.redcap.tidy.issues import IssueFinder
from airflow_redcap_etl.formats.redcap.tidy.placement import FormRows
from airflow_redcap_etl.formats.redcap.tidy.tables import FILES, ISSUES, MISSING, RECORDS
from airflow_redcap_etl.formats.redcap.transform import Page, Transformed
from airflow_redcap_etl.formats.redcap.transform.export import BLANKS, INDEX, Export
from airflow_redcap_etl.formats.redcap.transform.frames import (
    INVALID_VALUES,
    Block,
    Stacks,
    rejects_of,
)

_DTYPES = {"int": pl.Int64, "bigint": pl.Int64, "float": pl.Float64, "boolean": pl.Boolean}
_CODED = pl.Schema({"row": INDEX, "field_name": pl.String, "code": pl.String})


def transform_tidy(schema: TaskSchema, pages: Sequence[Page], storage: Storage) -> Transformed:
    """Return the rows that these records have in each table of records."""
    export = Export(schema, pages)
    forms = FormRows(schema, export)
    blocks = [
        Block(plan, 0, (forms.rows[plan.form] if plan.form else _records(export)).to_frame("row"))
        for plan in schema.plans
        if plan.form or plan.name == RECORDS
    ]
    stacks = Stacks(blocks, export)
    coded = [_CODED.to_frame()]
    hidden, exported = _hidden_fields(forms), set(export.columns)
    unanswered = dict(_unanswered_boxes(forms, hidden, coded))
    tables: dict[str, pl.DataFrame] = {}
    if any(plan.name == FILES.name for plan in schema.plans):
        tables[FILES.name] = list_files(forms, set(schema.export_columns))
    project = forms.project
    keys, cells, left_over = forms.keys, forms.cells, forms.left_over
    del export, forms  # the grid of cells is the largest thing here

    invalid = pl.concat([INVALID_VALUES.to_frame(), *stacks.convert(storage)])
    is_coded = pl.col("reason") == MISSING_DATA_CODE
    code = pl.col("value").str.strip_chars(BLANKS)
    coded.append(invalid.filter(is_coded).select("row", "field_name", code=code))
    missing = pl.concat(coded).sort("row", "field_name", "code")
    tables[MISSING.name] = keys[missing["row"]].hstack(missing.drop("row"))
    tables |= {block.plan.name: _frame(block, unanswered) for block in blocks}
    rejected = invalid.filter(~is_coded)
    issues = IssueFinder(project, hidden, rejected, missing).find(blocks, exported)
    tables[ISSUES.name] = keys[issues["row"]].hstack(issues.drop("row"))
    rejects = rejects_of(pl.concat([rejected, *left_over]), cells, schema.record_id)
    return Transformed(tables, rejects, [])


def project_tables(schema: TaskSchema) -> Transformed:
    """Return the rows of the tables that describe the project. A blank text becomes NULL."""
    tables = {}
    for plan in schema.plans:
        if (rows := schema.project_rows.get(plan.name)) is not None:
            dtypes = {c.name: _DTYPES.get(c.type, pl.String) for c in plan.table.columns}
            frame = pl.DataFrame(rows, dtypes, orient="row")
            others = (n for n in frame.columns[plan.natural_key :] if dtypes[n] == pl.String)
            text = pl.col(list(others)).str.replace_all("\0", "", literal=True)
            tables[plan.name] = frame.with_columns(text.replace("", None))
    no_rejects = pl.DataFrame(schema={"reason": pl.String})
    return Transformed(tables, no_rejects, [])


def _records(export: Export) -> pl.Series:
    """Return a row of each record. Only those of surveys show its participant's identifier."""
    has_identifier = export.read([SURVEY_IDENTIFIER], export.rows["row"])[SURVEY_IDENTIFIER] != ""
    preferred = pl.concat([export.rows.filter(has_identifier), export.rows])
    return preferred.unique("record", keep="first")["row"].sort()


def _unanswered_boxes(
    forms: FormRows, hidden: dict[str, pl.Series], coded: list[pl.DataFrame]
) -> Iterator[tuple[str, pl.Series]]:
    """Yield each box's column with the rows where its 0 is no answer, and add to ``coded``."""
    for field in forms.checkboxes:
        own, of_codes = boxes(field, forms.project)
        rows = forms.rows[field.form]
        reasons = [hidden[field.name]] if field.name in hidden else []
        cells = forms.export.read(list(of_codes.values()), rows) if of_codes else {}
        for code, name in of_codes.items():
            if (is_ticked := cells[name] == "1").any():
                reasons.append(is_ticked)
                found = rows.filter(is_ticked).to_frame("row")
                coded.append(found.with_columns(field_name=pl.lit(field.name), code=pl.lit(code)))
        if reasons:
            is_unanswered = reduce(or_, reasons)
            yield from ((name, is_unanswered) for name in own.values())


def _hidden_fields(forms: FormRows) -> dict[str, pl.Series]:
    """Return for each field that has branching logic which of its table's rows hide it."""
    hidden: dict[str, pl.Series] = {}
    branching = Branching.of(forms.project, forms.export.columns)
    for form, rows in forms.rows.items():
        hidden |= branching.hidden(forms.export, form, rows)
    return hidden


def _frame(block: Block, unanswered: dict[str, pl.Series]) -> pl.DataFrame:
    columns = []
    for part in block.plan.columns:
        values, source = block.values[part.column.name], part.sources[0].name
        if source == INSTANCE:
            values = values.fill_null(1 if values.dtype.is_integer() else "1")
        elif source in unanswered:
            values = values.set(unanswered[source] & ~values, None)
        columns.append(values)
    return pl.DataFrame(columns)
