"""Users' queries that take values from a row, run for a whole page at a time."""

from collections.abc import Callable

import polars as pl
import sqlglot

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.schema import Field
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.job import unresolved
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan import sql as user_sql
from airflow_redcap_etl.formats.epts.plan.lookup import Lookup, among, stacked
from airflow_redcap_etl.formats.epts.plan.scope import Scope, column
from airflow_redcap_etl.formats.epts.plan.sources import DataSources
from airflow_redcap_etl.formats.epts.plan.values import TYPES


class Arguments:
    """The columns that a query's ``@name`` and ``source.column`` stand for."""

    def __init__(self, scope: Scope, sources: DataSources) -> None:
        self.scope, self.sources = scope, sources
        self._bound: dict[str, str] = {}

    def bind(self, label: str) -> str:
        """Return a parameter that stands for a column of the page."""
        name = f"{user_sql.OWN_PARAMETER}{len(self._bound)}"
        self._bound[name] = label
        return f"@{name}"

    def bind_columns(self, sql: str) -> str:
        def parameter(reference: user_sql.Reference) -> str | None:
            if reference.table.lower() in self.sources.absent:
                return "NULL"
            source = self.sources.named(reference.table) if reference.table else None
            found = source and source.column(reference.name)
            return self.bind(found.use()) if found else None

        return user_sql.replace_columns(sql, self.scope.source.db, parameter)

    def of(self, template: user_sql.Template) -> list[pl.Expr]:
        """Return for each parameter the first value that an earlier data source has."""
        arguments = []
        for name in template.names:
            if name in self._bound:
                labels = [self._bound[name]]
            elif not (labels := [each.use() for each in self.sources.having(name)]):
                raise unresolved(name, [*self.sources.field_names, *self.scope.values])
            arguments.append(pl.coalesce(labels).alias(name))
        return arguments or [pl.col(keys.ID).is_null()]


class RowQuery:
    def __init__(self, scope: Scope, sources: DataSources, sql: str, takes_all: bool = False):
        """Prepare a query whose SQL has been through ``Scope.sql``."""
        self.reader, arguments = scope.source, Arguments(scope, sources)
        self.lookup = Lookup(self.reader.db, arguments.bind_columns(sql), (), takes_all)
        self.arguments = arguments.of(self.lookup.template)

    def fields(self, first_row: Callable[[], pl.DataFrame] | None = None) -> list[Field]:
        """Return the query's columns. One that takes names from a row is tried with a real row."""
        lookup = self.lookup
        sample = first_row() if first_row and lookup.template.takes_names else None
        if sample is None or sample.height:
            row = {} if sample is None else sample.select(self.arguments).row(0, named=True)
            return self.reader.fields_of(f"{lookup.for_row(row)} LIMIT 1")[1:]
        sql = lookup.template.render(dict.fromkeys(lookup.template.names, "any_name"))
        try:
            query = sqlglot.parse_one(sql, self.reader.db.sql_dialect)
        except sqlglot.errors.SqlglotError:
            query = None
        if not isinstance(query, sqlglot.exp.Query):
            raise EtlError("The item has no row to try this query with.")
        return [Field(name, TYPES["string"]) for name in query.named_selects]

    def first_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        return self.lookup.first_rows(rows.select(self.arguments), self.reader.fetch)

    def first_values(self, rows: pl.DataFrame, width: int = 1) -> pl.Series:
        """Return the query's first value for each row. The query has ``width`` columns."""
        self.lookup.columns = [f"column {number}" for number in range(width)]
        return self.first_rows(rows).to_series()


class MappingTable:
    """A table of old and new values. They are compared as text, exactly, as epts-etl does."""

    def __init__(
        self, scope: Scope, node: model.Node, key: str, names: list[str], condition: str
    ) -> None:
        self.reader, db = scope.source, scope.source.db
        table = scope.source_table(model.Table(at=node.at, table_name=names[0]))
        self.name = table.name.name
        self.old, self.new = (column(table, scope.text(node, key, n), node, key) for n in names[1:])
        self._select = (
            f"SELECT {db.quote(self.old.name)} AS old_value, {db.quote(self.new.name)} AS new_value"
            f" FROM {db.quote(table.name)} WHERE ({scope.sql(node, key, condition or '1 = 1')})"
        )
        self._order = db.quote_all(table.primary_key or [self.new.name])
        self.reader.fetch(f"{self._select} AND 1 = 0")

    def translated(self, values: pl.Series) -> pl.Series:
        """Return each value's new one, or NULL. Of several rows for one value, the last counts."""
        db, texts = self.reader.db, keys.as_text(values)
        wanted = keys.Key((self.old,)).values(texts.drop_nulls().unique())
        queries = (f"{self._select} AND {at} ORDER BY {self._order}" for at in among(db, wanted))
        found = stacked([self.reader.fetch(sql) for sql in queries])
        found = found.with_columns(keys.as_text(found["old_value"]))
        found = found.unique("old_value", keep="last")
        asked = texts.to_frame("old_value")
        return asked.join(found, "old_value", "left", maintain_order="left")["new_value"]
