"""Chooses the fields and forms to export, where leaving the rest out cannot change a table."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from airflow_redcap_etl.formats.redcap.project import SURVEY_IDENTIFIER, Field, Project
from airflow_redcap_etl.formats.redcap.schema.model import Request, TablePlan

_MOST_NAMES = 400  # PHP drops a request's variables past 1,000, and record ids need the rest
_NEARLY_ALL = 0.8
# A timestamp comes only with its form, and what a checkbox exports depends on its neighbours.
_NEED_THEIR_FORM = ("timestamp", "box")


def narrowest_request(
    project: Project, plans: Sequence[TablePlan], read: Sequence[Field | None]
) -> Request:
    """``read`` has the field of each export column that the tables read; None for a row's key."""
    needed = [field for field in read if field]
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
    forms = [
        form
        for form, fields in by_form.items()
        if len(fields) >= _NEARLY_ALL * widths[form]
        or any(field.type in _NEED_THEIR_FORM for field in fields)
    ]
    named = sorted(by_form.keys() - forms, key=lambda form: (len(by_form[form]), form))
    while named and 1 + len(forms) + sum(len(by_form[form]) for form in named) > _MOST_NAMES:
        forms.append(named.pop())
    names = [project.record_id, *(field.name for form in named for field in by_form[form])]
    width = len(names) + sum(widths[form] for form in forms)
    if len(names) + len(forms) > _MOST_NAMES or width >= _NEARLY_ALL * widths.total():
        return Request()
    return Request(tuple(names), tuple(forms))


def _depends_on_blank_rows(plans: Sequence[TablePlan]) -> bool:
    """Whether a table would notice rows that hold none of the requested values coming or going."""
    sees_whole_record = set()
    for plan in plans:
        if plan.parent is None:
            sees_whole_record.add(plan.name)
        elif not plan.needs_data or (
            "SUFFIXES" in plan.rows_types and plan.parent in sees_whole_record  # reads the first
        ):
            return True
    return False
