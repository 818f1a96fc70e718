"""Small REDCap projects, and the edits that people make to them.

study = project(
    field("age", form="visit", validation="integer", limits=(0, 99)),
    field("pain", "checkbox", form="visit", choices="1, Head | 2, Back"),
    repeating_forms=["visit"],
    records=[{"record_id": "1", "redcap_repeat_instance": 2, "age": "5", "pain": ["2"]}],
)
study.save("1", {"age": "6"}, instance=2, at="2024-03-01 09:00")
"""

import dataclasses

from airflow_redcap_etl.demo.project import Place, Project, field

__all__ = ["EditableProject", "editable", "field", "project"]

CREATED = "2024-01-01 09:00:00"


@dataclasses.dataclass(kw_only=True)
class EditableProject(Project):
    url: str = ""  # set when a server takes the project
    hidden: set[str] = dataclasses.field(default_factory=set)

    def delete_record(self, record_id):
        del self.records[record_id]

    def rename(self, record_id, new_id, *, at=None):
        self.records[new_id] = self.records.pop(record_id)
        self.records[new_id].changes.append(self.moment(at))

    def delete_instance(self, record_id, form, instance, *, event="", at=None, logged=True):
        """``form`` is "" for a repeating event. Whether REDCap logs this is unknown: try both."""
        record = self.records[record_id]
        del record.rows[Place(event, form, instance)]
        if logged:
            record.changes.append(self.moment(at))

    # Neither the dictionary nor export rights count as a change to any record.

    def set_field(self, row):
        """Replace the field of that name, or add it at the end of its form."""
        by_name = {old["field_name"]: old for old in self.fields} | {row["field_name"]: row}
        forms = [*self.forms, row["form_name"]]
        self.fields = sorted(by_name.values(), key=lambda each: forms.index(each["form_name"]))

    def delete_field(self, name):
        self.fields = [row for row in self.fields if row["field_name"] != name]

    def hide(self, *names):
        """Drop these fields or forms from record exports only, as lost export rights do."""
        self.hidden.update(names)


def project(*fields, records=(), repeating_forms=(), id_field="record_id", **layout):
    """A project whose first form, ``main``, holds the record id; ``layout`` is as in Project.

    A record is a row as exported. A repeating form is its name, or ``(event, form)``.
    """
    if not any(row["field_name"] == id_field for row in fields):
        fields = (field(id_field), *fields)
    events = layout.get("events") or {"": repeating_forms}
    pairs = [
        (event, form)
        for event, forms in events.items()
        for form in forms
        if form in repeating_forms or (event, form) in repeating_forms
    ]
    made = EditableProject(fields=list(fields), repeating_forms=tuple(pairs), **layout)
    for record in records:
        values = dict(record)
        values.pop("redcap_repeat_instrument", None)  # follows from the fields
        made.save(
            str(values.pop(id_field)),
            event=values.pop("redcap_event_name", ""),
            instance=int(values.pop("redcap_repeat_instance", "") or 1),
            group=values.pop("redcap_data_access_group", None),
            values=values,
            at=CREATED,
        )
    return made


def editable(plain):
    """The same project with the edits above, for instance the demo's study."""
    return EditableProject(**vars(plain))
