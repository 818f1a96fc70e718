"""Decides which rows of an export become rows of each form's table."""

from collections import defaultdict

import polars as pl

from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT, Project
from airflow_redcap_etl.formats.redcap.schema.model import Source, TablePlan, TaskSchema
from airflow_redcap_etl.formats.redcap.tidy.forms import boxes
from airflow_redcap_etl.formats.redcap.tidy.tables import RECORD_ID
from airflow_redcap_etl.formats.redcap.transform.export import Export
from airflow_redcap_etl.formats.redcap.transform.frames import INVALID_VALUES

LEFT_OVER = "in an instance that the form no longer has"
_KEY = ("record", EVENT, INSTANCE)


class FormRows:
    """The rows of one chunk of records, form by form.

    ``keys`` has the columns of ``ROW_KEY`` for each row of the export, and ``rows`` has for each
    form the numbers of the export's rows that its table gets. No two of those share a key.
    """

    def __init__(self, schema: TaskSchema, export: Export) -> None:
        assert schema.project
        self.project: Project = schema.project
        self.export = export
        self.cells = export.read(
            [schema.record_id, EVENT, INSTRUMENT, INSTANCE], export.rows["row"]
        )
        instances = self.cells[INSTANCE].cast(pl.Int32, strict=False)
        self.keys = pl.DataFrame(
            {
                RECORD_ID.name: self.cells[schema.record_id],
                EVENT: self.cells[EVENT],
                INSTANCE: instances.fill_null(1),
            }
        )
        self._all = export.rows.hstack(self.keys).with_columns(
            instrument=self.cells[INSTRUMENT], is_instance=instances.is_not_null()
        )
        self._has_instances = instances.null_count() < len(instances)
        self.left_over: list[pl.DataFrame] = []  # the values that no row has room for
        self.plans: dict[str, list[TablePlan]] = defaultdict(list)  # a wide form has several
        for plan in schema.plans:
            if plan.form:
                self.plans[plan.form].append(plan)
        loaded = set(schema.export_columns)
        self.checkboxes = [
            field
            for field in self.project.fields.values()
            if field.type == "checkbox" and not loaded.isdisjoint(field.columns)
        ]
        self.rows = {form: self._place(form, plans) for form, plans in self.plans.items()}

    def _place(self, form: str, plans: list[TablePlan]) -> pl.Series:
        sources = [part.sources[0] for plan in plans for part in plan.columns[plan.natural_key :]]
        sources += (
            Source(name, "nonzero")
            for field in self.checkboxes
            if field.form == form
            for name in boxes(field, self.project)[1].values()
        )
        rows = self._all
        if not self._has_instances:
            return rows["row"].filter(self.export.have_data(sources, rows["row"]))
        rows = rows.filter(pl.col("instrument").is_in(["", form]))
        # An instance of a repeating form exists only once somebody has saved it.
        rows = rows.filter(self.export.have_data(sources, rows["row"]) | (rows["instrument"] != ""))
        is_designed = self._is_designed(form, rows)
        if is_designed.all():
            return rows["row"]
        preferred = pl.concat([rows.filter(is_designed), rows.filter(~is_designed)])
        if INSTANCE not in plans[0].table.names:
            preferred = preferred.filter(pl.col(INSTANCE) == 1)
        kept = preferred.unique(_KEY, keep="first")["row"].sort()
        self._leave_over(
            plans[0].name, sources, rows["row"].filter(~rows["row"].is_in(kept.implode()))
        )
        return kept

    def _is_designed(self, form: str, rows: pl.DataFrame) -> pl.Series:
        """Say for each row whether it repeats as the design does now. REDCap keeps older ones."""
        alone = rows[EVENT].is_in([e for e, name in self.project.repeats if name == form])
        with_event = rows[EVENT].is_in(self.project.repeating_events)
        by_form = rows["instrument"] != ""
        return (by_form == alone) & (rows["is_instance"] == (alone | with_event))

    def _leave_over(self, table: str, sources: list[Source], rows: pl.Series) -> None:
        cells = self.export.read([source.name for source in sources], rows)
        for source in sources if len(rows) else ():
            found = pl.DataFrame({"row": rows, "value": cells[source.name]})
            nothing = ["", "0"] if source.evidence == "nonzero" else [""]
            found = found.filter(~pl.col("value").is_in(nothing)).with_columns(
                table_name=pl.lit(table), field_name=pl.lit(source.name), reason=pl.lit(LEFT_OVER)
            )
            self.left_over.append(found.select(INVALID_VALUES.names()))
