"""Chooses the fields and forms to export, where leaving the rest out cannot change a table."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from airflow_redcap_etl.formats.redcap.project import SURVEY_IDENTIFIER, Field, Project
from airflow_redcap_etl.formats.redcap.schema.model import Request, TablePlan

_MOST_NAMES = 400  # PHP drops a request's variables past 1,000, and record ids need the rest
_NEARLY_ALL = 0.8


def narrowest_request(
    project: Project, plans: Sequence[TablePlan], read: Sequence[Field | None], keeps_blanks: bool
) -> Request:
    """Return the smallest request that gives the same tables as a whole export.

    ``read`` has the field of each export column that the tables read, or None for a row's key.
    ``keeps_blanks`` says that the destination stores a blank checkbox as such, and not as 0.
    """
    needed = [field for field in read if field]
    # Where the first form repeats, which rows a record has depends on the fields asked for.
    if project.fields[project.record_id].form in project.repeating_forms:
        return Request()
    has_many_rows = project.is_longitudinal or project.has_repeats
    if any(field.name == SURVEY_IDENTIFIER for field in needed) or (
        has_many_rows and _depends_on_blank_rows(plans)
    ):
        return Request()
    widths = Counter(project.forms)  # each has a status
    for field in project.fields.values():
        widths[field.form] += len(field.columns)
    by_form: dict[str, list[Field]] = defaultdict(list)
    for field in needed:
        if field.form and field.name != project.record_id:
            by_form[field.form].append(field)
    # A timestamp comes only with its form. Without its form, an unticked box may come blank.
    exact = set(_telling_blank_from_zero(plans, keeps_blanks, has_many_rows))
    forms = [
        form
        for form, fields in by_form.items()
        if len(fields) >= _NEARLY_ALL * widths[form]
        or any(f.type == "timestamp" or (f.type == "box" and f.name in exact) for f in fields)
    ]
    owners = {box: f.name for f in project.fields.values() for box in f.boxes.values()}
    asked = {
        form: list(dict.fromkeys(owners.get(field.name, field.name) for field in fields))
        for form, fields in by_form.items()
    }
    named = sorted(asked.keys() - forms, key=lambda form: (len(asked[form]), form))
    while named and 1 + len(forms) + sum(len(asked[form]) for form in named) > _MOST_NAMES:
        forms.append(named.pop())
    names = [project.record_id, *(name for form in named for name in asked[form])]
    width = 1 + sum(widths[form] for form in forms) + sum(len(by_form[form]) for form in named)
    if len(names) + len(forms) > _MOST_NAMES or width >= _NEARLY_ALL * widths.total():
        return Request()
    return Request(tuple(names), tuple(forms))


def _telling_blank_from_zero(
    plans: Sequence[TablePlan], keeps_blanks: bool, has_many_rows: bool
) -> Iterator[str]:
    """Return the export columns in which a table could notice a blank in place of a 0."""
    parents = {plan.parent for plan in plans}
    for plan in plans:
        # An empty root row is read from the first row that has any value of its fields.
        chooses_a_row = has_many_rows and plan.parent is None and plan.name in parents
        for column in plan.columns:
            if keeps_blanks or chooses_a_row or not column.is_checkbox:
                yield from (source.name for source in column.sources)


def _depends_on_blank_rows(plans: Sequence[TablePlan]) -> bool:
    """Say whether a table would notice if rows without any requested value came or went."""
    sees_whole_record = set()
    for plan in plans:
        if plan.parent is None:
            sees_whole_record.add(plan.name)
        elif not plan.needs_data or (
            "SUFFIXES" in plan.rows_types and plan.parent in sees_whole_record  # reads the first
        ):
            return True
    return False
