"""The data sources that are added to a page after its main query, each for all rows at once."""

from collections.abc import Callable

import polars as pl

from airflow_redcap_etl.databases.schema import Field, TableSchema
from airflow_redcap_etl.formats.epts.classes import find_class
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.conditions import Condition
from airflow_redcap_etl.formats.epts.plan.joins import Joins, SelectList, join_columns
from airflow_redcap_etl.formats.epts.plan.json_payloads import read_payloads
from airflow_redcap_etl.formats.epts.plan.lookup import FOUND, POSITION, Lookup
from airflow_redcap_etl.formats.epts.plan.row_queries import Arguments, RowQuery
from airflow_redcap_etl.formats.epts.plan.scope import Scope, at
from airflow_redcap_etl.formats.epts.plan.sources import DataSource, DataSources
from airflow_redcap_etl.formats.epts.plan.sql import Template
from airflow_redcap_etl.formats.epts.plan.transformers import Transformers
from airflow_redcap_etl.formats.epts.plan.values import (
    TYPES,
    Value,
    places_among,
    require,
    series_of,
    with_location,
    with_value,
)

Stage = Callable[[pl.DataFrame], pl.DataFrame]  # adds one data source to a page


class ExtraSources:
    """Adds a srcConf's further data sources to ``sources``, and what fills them to ``stages``."""

    def __init__(
        self,
        scope: Scope,
        sources: DataSources,
        stages: list[Stage],
        first_row: Callable[[], pl.DataFrame],
        keeps_rows: bool = False,
    ) -> None:
        self.scope, self.sources, self.stages = scope, sources, stages
        self._first_row, self._keeps_rows = first_row, keeps_rows
        self._on_missing = scope.job.config.default_missing_required_object_behavior

    def add_all(self, conf: model.Source, table: TableSchema) -> None:
        """Add them all. The extra tables are joined to ``table``, the first of the sources."""
        self._on_missing = conf.missing_required_object_behavior or self._on_missing
        if conf.expansion_query_data_source:
            self._add_expansion(conf.expansion_query_data_source)
        for document in conf.extra_json_data_source:
            self._add_json(document)
        usual = "LEFT" if len(conf.aux_extract_table) > 1 else "INNER"
        for joined in conf.extra_table_data_source:
            self.add_table(joined, table, (joined.join_type or usual) == "INNER")
        for query in conf.extra_query_data_source:
            self._add_query(query)
        for source in conf.extra_object_data_source:
            (self._add_generated if source.fields_values_generator else self._add_object)(source)

    def _checked(
        self, rows: pl.DataFrame, conf: model.Node, name: str, is_required: bool
    ) -> pl.DataFrame:
        """Leave out the rows that lack a required source, unless the file makes that a failure."""

        def check(some: pl.DataFrame) -> pl.Series:
            require(~some[FOUND], f"the data source '{name}' has no row", self._on_missing)
            return some[FOUND]

        if not is_required or self._keeps_rows:
            return rows.drop(FOUND)
        if self._on_missing is None:
            return rows.filter(FOUND).drop(FOUND)
        return with_value(self.scope, rows, FOUND, with_location(check, conf, "")).drop(FOUND)

    def add_table(self, conf: model.Joined, main: TableSchema | None, is_required: bool) -> None:
        """Add a table's first matching row. Without a main table, only its conditions count."""
        reader, table = self.scope.source, self.scope.source_table(conf)
        joins, arguments = Joins(self.scope, conf, table), Arguments(self.scope, self.sources)

        def of_main(name: str) -> str:
            columns = self.sources.all[0].columns
            return arguments.bind(next(c for c in columns if c.field.name == name).use())

        on = join_columns(self.scope, conf, table, main) if main else None
        equalities = on.sql(lambda name: joins.column(joins.main, name), of_main) if on else []
        rest = f"SELECT 1 FROM {joins.tables()} WHERE {joins.where(*equalities)}"
        with at(conf, "joinExtraCondition"):
            rest = arguments.bind_columns(rest).removeprefix("SELECT 1 ")
            template = Template(f"SELECT 1 {rest} LIMIT 0", reader.db)
            given = arguments.of(template)
            if not template.takes_names:
                reader.fetch(template.render({}))
        selected = SelectList(joins, self.sources)

        def stage(rows: pl.DataFrame) -> pl.DataFrame:
            columns, order = selected.columns(), selected.order()
            listed = ", ".join(f"{sql} AS c{number}" for number, sql in enumerate(columns))
            sql = f"SELECT {listed} {rest}{order and f' ORDER BY {order}'}"
            lookup = Lookup(reader.db, sql, [column.label for column in columns.values()])
            rows = rows.hstack(lookup.first_rows(rows.select(given), reader.fetch))
            return self._checked(rows, conf, table.name.name, is_required)

        self.stages.append(stage)

    def _query(self, conf: model.Query, takes_all: bool) -> tuple[RowQuery, DataSource, str]:
        key = "query" if conf.query.strip() else "script"
        text = conf.query.strip() or self.scope.job.script(conf, conf.script)
        sql = self.scope.sql(conf, key, text, takes_row=True)
        is_resolved = conf.relationship_resolution_strategy in ("SKIP", "VALIDATE_ONLY")
        with at(conf, key):
            query = RowQuery(self.scope, self.sources, sql, takes_all)
            source = self.sources.add((conf.name,), query.fields(self._first_row))
        source.resolved = {field.name for field in source.fields if is_resolved}
        query.lookup.columns = [column.label for column in source.columns]
        return query, source, key

    def _add_query(self, conf: model.Query) -> None:
        applies = Condition(self.scope, self.sources, conf, "applyCondition")
        if applies.is_never:
            self.sources.absent.add(conf.name.lower())
            return
        query, _, key = self._query(conf, takes_all=False)

        def stage(rows: pl.DataFrame) -> pl.DataFrame:
            is_wanted = applies(rows)
            with at(conf, key):
                found = query.first_rows(rows.filter(is_wanted))
            rows = rows.hstack(found.select(pl.all().gather(places_among(is_wanted))))
            rows = rows.with_columns(pl.col(FOUND).fill_null(True))
            return self._checked(rows, conf, conf.name, conf.required)

        self.stages.append(stage)

    def _add_expansion(self, conf: model.Query) -> None:
        applies = Condition(self.scope, self.sources, conf, "applyCondition")
        query, source, key = self._query(conf, takes_all=True)

        def stage(rows: pl.DataFrame) -> pl.DataFrame:
            rows = rows.filter(applies(rows))
            with at(conf, key):
                found = query.lookup.all_rows(rows.select(query.arguments), query.reader.fetch)
            rows = rows[found[POSITION]].hstack(found.drop(POSITION))
            # A later run recognises each of them by its values, and equal ones by their number.
            own = [*(c.label for c in source.columns), *[keys.JOINED] * (keys.JOINED in rows)]
            rows = rows.with_columns(keys.row_texts(rows.select(own)).alias(keys.JOINED))
            number = pl.int_range(pl.len()).over(keys.ID, keys.JOINED)
            return rows.with_columns(pl.concat_str(keys.JOINED, number))

        self.stages.append(stage)

    def _add_json(self, conf: model.JsonSource) -> None:
        main = conf.output_data_source
        assert main
        outputs = [main, *main.parent_output_data_source, *conf.related_output_data_sources]
        with at(conf, "payload"):
            payload = Transformers(self.scope, self.sources, conf, "payload").operand(conf.payload)
        labels = []
        for output in outputs:
            fields = [Field(name, TYPES["string"]) for name in output.fields]
            labels += [each.label for each in self.sources.add((output.name,), fields).columns]
        name = f"json.{conf.payload}"
        read = with_location(
            lambda r: read_payloads(payload.compute(r), outputs, labels), conf, "payload"
        )

        def stage(rows: pl.DataFrame) -> pl.DataFrame:
            rows = with_value(self.scope, rows, name, read)
            if rows[name].dtype == pl.Null:  # no row has a document
                return rows.drop(name).with_columns(pl.lit(None).alias(each) for each in labels)
            return rows.unnest(name)

        self.stages.append(stage)

    def _add_object(self, conf: model.ObjectSource) -> None:
        values = [
            Transformers(self.scope, self.sources, field, "value").value(field, field.value)
            for field in conf.object_fields
        ]
        labels = self._add_computed(conf, values)
        self.stages.append(lambda rows: self._with_values(rows, labels))

    def _with_values(self, rows: pl.DataFrame, labels: dict[str, Value]) -> pl.DataFrame:
        for label, value in labels.items():
            rows = with_value(self.scope, rows, label, value.compute)
        return rows

    def _add_computed(self, conf: model.ObjectSource, values: list[Value]) -> dict[str, Value]:
        fields = [Field(f.name, v.type) for f, v in zip(conf.object_fields, values, strict=True)]
        source = self.sources.add((conf.name,), fields, is_computed=True)
        source.resolved = {
            f.name for f, v in zip(fields, values, strict=True) if v.is_resolved is True
        }
        return {column.label: value for column, value in zip(source.columns, values, strict=True)}

    def _add_generated(self, conf: model.ObjectSource) -> None:
        classes, as_rows = self.scope.job.settings.classes, self.sources.as_rows()
        generate = find_class(conf, "fieldsValuesGenerator", conf.fields_values_generator, classes)
        given = {field.name: field.value for field in conf.object_fields}

        def value(field: model.ObjectField) -> Value:
            own = Value(lambda rows: rows[f"made.{field.name}"], TYPES["string"])
            return Transformers(self.scope, self.sources, field, "name").finished(field, own)

        labels = self._add_computed(conf, list(map(value, conf.object_fields)))

        def stage(rows: pl.DataFrame) -> pl.DataFrame:
            made = [generate(row, dict(given)) or {} for row in as_rows(rows)]
            own = {f"made.{name}": series_of(row.get(name) for row in made) for name in given}
            rows = self._with_values(rows.with_columns(**own), labels).drop(*own)
            rows = rows.with_columns(pl.Series(FOUND, map(bool, made), pl.Boolean))
            return self._checked(rows, conf, conf.name, conf.required)

        self.stages.append(stage)
