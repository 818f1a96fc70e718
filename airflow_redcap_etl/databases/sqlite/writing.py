"""Frames as the parameters of multi-row INSERTs."""

from typing import Any

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.databases.access import Write
from airflow_redcap_etl.databases.dialect import Dialect
from airflow_redcap_etl.databases.schema import TableName

ROWS_AT_ONCE = 2000  # as Python objects
VALUES_A_STATEMENT = 999
_SPARE_VALUES: dict[pl.DataType, tuple[float | str, str]] = {
    pl.Int64(): (-5, "-5"),
    pl.Float64(): (-5.25, "-5.25"),
    pl.String(): ("~", "'~'"),
}


def prepare_insert(db: Dialect, table: str | TableName, frame: pl.DataFrame) -> Write:
    width = frame.width
    marks, columns = zip(*map(_without_none, frame), strict=True)
    into = f"INSERT INTO {db.quote(table)} ({db.quote_all(frame.columns)}) VALUES "
    row, height = f"({', '.join(marks)})", max(1, VALUES_A_STATEMENT // width)

    def insert(connection: sa.Connection) -> None:
        cursor = connection.connection.cursor()
        for rows in pl.DataFrame(columns).iter_slices(ROWS_AT_ONCE // height * height):
            cells: list[Any] = [None] * (rows.height * width)
            for place, values in enumerate(rows):
                cells[place::width] = values.to_list()
            for start in range(0, len(cells), height * width):
                some = cells[start : start + height * width]
                cursor.execute(into + ",".join([row] * (len(some) // width)), some)

    return insert


def _without_none(values: pl.Series) -> tuple[str, pl.Series]:
    """Return a placeholder and values in which an unused one stands for the slow-to-bind None."""
    if values.dtype in (pl.Boolean, pl.Int32):  # it is as slow to bind a bool
        values = values.cast(pl.Int64)
    spare, literal = _SPARE_VALUES.get(values.dtype, (None, ""))
    if spare is None or not values.has_nulls():
        return "?", values
    stand_in = pl.Series([spare])
    if not (is_other := values != stand_in).all():
        return "?", values
    return f"nullif(?, {literal})", values.zip_with(is_other, stand_in)  # fill_null plans a query
