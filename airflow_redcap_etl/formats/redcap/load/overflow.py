"""Finds the tables that a database can create, but that have a row too wide for it."""

from airflow_redcap_etl.formats.redcap.extraction import Extraction
from airflow_redcap_etl.formats.redcap.layouts import transform
from airflow_redcap_etl.formats.redcap.load.connections import Context, LoadDatabase, client_of
from airflow_redcap_etl.formats.redcap.load.plan import Plan
from airflow_redcap_etl.formats.redcap.load.run_log import logged_under
from airflow_redcap_etl.formats.redcap.transform.row_sizes import widest_row


def overflowing_tables(context: Context, database: LoadDatabase, plan: Plan) -> set[str]:
    """Return the tables that have too wide a row, by their names in the rules.

    Most wide forms are thinly filled and load whole, and only the values can tell. So the records
    to be loaded are exported an extra time, but only if some table could overflow.
    """
    db = database.db
    limit, has_key = db.limits.stored_row, plan.layout.primary_keys
    at_risk = {t.name: t for t in plan.layout.tables if db.limits.may_overflow(t.columns, has_key)}
    found: set[str] = set()
    for task in database.sources:
        source = plan.sources[task.name]
        names = (at_risk.keys() & {each.name for each in source.schema.plans}) - found
        names -= source.schema.project_rows.keys()
        ids = plan.selected_ids(task.name)
        if not limit or not names or not ids:
            continue
        context.log(
            f"Measuring the rows of wide tables: {', '.join(sorted(names))}", task=task.name
        )
        client, size = client_of(context, task), source.records_per_page
        with (
            logged_under(task),
            Extraction(client, source.schema, source.exported, ids, size, False) as extraction,
        ):
            for pages in extraction.chunks():
                frames = transform(source.schema, pages, db.capabilities.storage).tables
                for table in (at_risk[name] for name in names - found):
                    room = limit.room(len(table.columns), has_key)
                    if widest_row(frames[table.name], table, limit) > room:
                        found.add(table.name)
                if names <= found:
                    break
    full_names = {short: full for full, short in plan.stored.stored_names.relations.items()}
    return {full_names.get(name, name) for name in found}
