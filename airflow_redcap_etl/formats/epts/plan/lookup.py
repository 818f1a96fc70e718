"""Runs a query for each of many rows, in as few statements as the query allows."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.placeholders import masked, outermost
from airflow_redcap_etl.databases.schema import TableName
from airflow_redcap_etl.formats.epts.plan.sql import Template

Fetch = Callable[[str], pl.DataFrame]
FOUND = "_etl_found"
POSITION = "_etl_position"
KEYS_AT_ONCE = 10_000
QUERIES_AT_ONCE = 100  # in one UNION; SQLite allows 500
_ROW = "_etl_row"
_FLAGS = re.IGNORECASE | re.DOTALL
_PLAIN_SELECT = re.compile(
    r"(?P<select>\s*select\b.*?)(?P<tables>\bfrom\b.*?\bwhere\b)(?P<where>.*?)"
    r"(?P<order>\border\s+by\b.*?)?(?P<limit>\blimit\s+[1-9]\d*)?\s*",
    _FLAGS,
)
_NOT_PLAIN = re.compile(
    r"\b(?:union|intersect|except|group|having|window|limit|offset|fetch|for|into"
    r"|distinct\s+(?:on|from))\b",
    _FLAGS,
)
# These give another value at each call, so two rows never share a result.
_VOLATILE = re.compile(r"\b(?:\w*uuid\w*|rand|random|randomblob|nextval)\s*\(", _FLAGS)
_UUID = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_COLUMN = r'(?P<column>(?:(?:[^\W\d][\w$]*|" *")\.?)++)'
_EQUALITIES = (rf"\s*{_COLUMN}\s*=\s*@(?P<name>\w+)\s*", rf"\s*@(?P<name>\w+)\s*=\s*{_COLUMN}\s*")


@dataclass(frozen=True)
class KeyedQuery:
    """A SELECT that uses its parameters only as ``WHERE column = @name AND ...``."""

    select: str
    tables: str
    conditions: list[str]
    order: str
    keys: list[tuple[str, str]]  # a column, and the parameter that it equals

    @classmethod
    def of(cls, sql: str, dialect: str) -> "KeyedQuery | None":
        code = masked(sql, dialect)
        outer = outermost(code)
        parts = _PLAIN_SELECT.fullmatch(outer)
        if (
            not parts
            or _NOT_PLAIN.search(outer, 0, max(parts.end("where"), parts.end("order")))
            or re.search(r"\b(?:or|xor|case)\b|\|\|", parts["where"], _FLAGS)
            or re.search(r"\bover\b", code, _FLAGS)
        ):
            return None
        conditions, keys, start = [], [], parts.start("where")
        for term in re.split(r"\band\b", parts["where"], flags=_FLAGS):
            text = sql[start : start + len(term)]
            start += len(term) + len("and")
            if equal := next(filter(None, (re.fullmatch(p, term) for p in _EQUALITIES)), None):
                keys.append((text[slice(*equal.span("column"))], equal["name"]))
            else:
                conditions.append(text)
        if not keys or len(keys) != code.count("@"):
            return None
        select, tables, order = (sql[slice(*parts.span(p))] for p in ("select", "tables", "order"))
        return cls(select, tables, conditions, order, keys)

    def for_no_row(self) -> str:
        """Return the query for no key. It gives a row all the same if it aggregates."""
        return f"{self.select}{self.tables} 1 = 0"

    def for_all(self, arguments: pl.DataFrame, aggregates: bool) -> str:
        """Return the query for all these keys, with the key columns added at the end."""
        columns = ", ".join(column for column, _ in self.keys)
        lists = [f" {column} IN ({sql_list(arguments[name])}) " for column, name in self.keys]
        where = "AND".join([*lists, *self.conditions])
        ending = f"GROUP BY {columns}" if aggregates else self.order
        return f"{self.select}, {columns} {self.tables}{where}\n{ending}"


def sql_list(values: pl.Series) -> str:
    """Return whole numbers or UUIDs as SQL. Neither holds anything to escape."""
    texts = values.unique().cast(pl.String)
    return str((texts if values.dtype.is_integer() else "'" + texts + "'").str.join(",").item())


def _is_exact(values: pl.Series) -> bool:
    """Say whether these are whole numbers or UUIDs, of which no collation makes two equal."""
    if values.dtype == pl.String:
        return values.null_count() < len(values) and values.str.contains(_UUID).all()
    return values.dtype.is_integer()


class Lookup:
    def __init__(
        self, db: Adapter, sql: str, columns: Sequence[str], takes_all: bool = False
    ) -> None:
        """``columns`` are the names to give to the query's own."""
        self.columns, self._takes_all = list(columns), takes_all
        code = masked(sql, db.sql_dialect)
        # Without a limit, a server may drop the order of a subquery.
        is_limited = re.search(r"\b(?:limit|fetch)\b", outermost(code), _FLAGS)
        limit = 2**62 if takes_all else 1
        self.template = Template(sql if is_limited else f"{sql}\nLIMIT {limit}", db)
        self._is_volatile = bool(_VOLATILE.search(code))
        can_join = not (self._is_volatile or (takes_all and is_limited))
        self._keyed = KeyedQuery.of(sql, db.sql_dialect) if can_join else None

    @classmethod
    def by_columns(
        cls,
        db: Adapter,
        table: TableName,
        given: Sequence[str],
        wanted: Sequence[str],
        also: Sequence[str] = (),
    ) -> "Lookup":
        equalities = (f"{db.quote(name)} = @key_{n}" for n, name in enumerate(given))
        where = " AND ".join([*equalities, *also])
        sql = f"SELECT {db.quote_all(wanted)} FROM {db.quote(table)} WHERE {where}"
        return cls(db, sql, wanted)

    def for_row(self, row: Mapping[str, Any], number: int = 0) -> str:
        return f"SELECT {number} AS {_ROW}, q.* FROM ({self.template.render(row)}\n) q"

    def first_rows(self, arguments: pl.DataFrame, fetch: Fetch) -> pl.DataFrame:
        """Return a row for each row of arguments, whose columns are the parameters in order."""
        asked, found = self._found(arguments, fetch)
        found = found.unique(_ROW, keep="first").with_columns(pl.lit(True).alias(FOUND))
        rows = asked.join(found, _ROW, "left", maintain_order="left")
        return rows.drop(_ROW).with_columns(pl.col(FOUND).fill_null(False))

    def all_rows(self, arguments: pl.DataFrame, fetch: Fetch) -> pl.DataFrame:
        """Return every row that is found, each with the position of its row of arguments."""
        asked, found = self._found(arguments, fetch)
        rows = asked.with_row_index(POSITION).join(found, _ROW, maintain_order="left_right")
        return rows.drop(_ROW)

    def _found(self, arguments: pl.DataFrame, fetch: Fetch) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return a number for each row of arguments, and the query's rows by those numbers."""
        names = self.template.names or [arguments.columns[0]]
        arguments = arguments.rename(dict(zip(arguments.columns, names, strict=True)))
        if self._is_volatile:
            asked = distinct = arguments.with_row_index(_ROW)
        else:
            distinct = arguments.unique(maintain_order=True).with_row_index(_ROW)
            asked = arguments.join(distinct, names, "left", nulls_equal=True, maintain_order="left")
        parts = self._together(distinct, fetch)
        if parts is None:
            parts = list(self._one_by_one(distinct, fetch))
        nothing = pl.DataFrame(schema={_ROW: pl.UInt32, **dict.fromkeys(self.columns, pl.Null)})
        return asked.select(_ROW), stacked([nothing, *parts])

    def _one_by_one(self, distinct: pl.DataFrame, fetch: Fetch) -> Iterator[pl.DataFrame]:
        # Different tables may give different types, which a UNION would refuse.
        for some in distinct.iter_slices(1 if self.template.takes_names else QUERIES_AT_ONCE):
            queries = (self.for_row(row, row[_ROW]) for row in some.iter_rows(named=True))
            found = fetch("\nUNION ALL ".join(queries))
            found.columns = [_ROW, *self.columns]
            yield found.cast({_ROW: pl.UInt32})

    def _together(self, distinct: pl.DataFrame, fetch: Fetch) -> list[pl.DataFrame] | None:
        """Look up exact keys together. For other text, only the server's collation can match."""
        if not self._keyed or not all(map(_is_exact, distinct)):
            return None
        if distinct.is_empty():
            return []
        keys = [f"_etl_key_{n}" for n in range(len(self._keyed.keys))]
        asked = distinct.select(
            _ROW, *(pl.col(p).alias(k) for k, (_, p) in zip(keys, self._keyed.keys, strict=True))
        )
        numbers = {key: pl.Int128 for key in keys if asked[key].dtype.is_integer()}
        asked = asked.with_columns(pl.col(list(numbers)).cast(pl.Int128))
        default, parts = fetch(self._keyed.for_no_row()), []
        for some in distinct.drop_nulls().iter_slices(KEYS_AT_ONCE):
            found = fetch(self._keyed.for_all(some, aggregates=default.height > 0))
            found.columns = [*self.columns, *keys]
            if found.is_empty():
                continue
            if not all(
                _is_exact(found[k]) and (k in numbers) == found[k].dtype.is_integer() for k in keys
            ):
                return None
            found = found.with_columns(pl.col(list(numbers)).cast(pl.Int128))
            if not self._takes_all:
                found = found.unique(keys, keep="first")
            parts.append(
                asked.join(found, keys, maintain_order="right").select(_ROW, *self.columns)
            )
        default.columns = self.columns
        lacking = distinct.select(_ROW)
        for part in parts if default.height else ():
            lacking = lacking.join(part, _ROW, "anti")
        return [*parts, lacking.join(default, how="cross")]


def stacked(parts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat([part for part in parts if part.height] or parts[:1], how="vertical_relaxed")


def among(db: Adapter, values: pl.DataFrame, columns: Sequence[str] = ()) -> Iterator[str]:
    """Yield one or more conditions that together select the rows with these values.

    ``columns`` is the SQL for the columns, if they are not named as in the frame.
    """
    columns, literal = columns or [db.quote(name) for name in values.columns], db.literal
    if (values := values.drop_nulls()).is_empty():
        yield "1 = 0"
    elif values.width == 1:
        for some in values.iter_slices(KEYS_AT_ONCE):
            yield f"{columns[0]} IN ({', '.join(map(literal, some.to_series()))})"
    else:
        for some in values.iter_slices(QUERIES_AT_ONCE):
            rows = (zip(columns, map(literal, row), strict=True) for row in some.iter_rows())
            terms = (" AND ".join(f"{name} = {value}" for name, value in row) for row in rows)
            yield f"({' OR '.join(terms)})"
