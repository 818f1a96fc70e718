"""Finds the cells that a variable names, which may be in another event, form or instance."""

from collections.abc import Container, Sequence
from functools import cached_property
from typing import Protocol

import polars as pl

from airflow_redcap_etl.formats.redcap.logic import vocabulary
from airflow_redcap_etl.formats.redcap.logic.checks import CLASSIC_EVENT
from airflow_redcap_etl.formats.redcap.logic.syntax import FieldReference, SmartVariable, Variable
from airflow_redcap_etl.formats.redcap.logic.values import UnsupportedLogicError, Values
from airflow_redcap_etl.formats.redcap.project import (
    EVENT,
    GROUP,
    INSTANCE,
    INSTRUMENT,
    Field,
    Project,
    status_field,
)

_Event = str | SmartVariable | None
_Instance = int | SmartVariable | None
_STEPS = {"previous-instance": -1, "current-instance": 0, "next-instance": 1}
_ENDS = {"first-instance": pl.col("instance").min(), "last-instance": pl.col("instance").max()}
_PLACE = ["record", "event", "instrument"]


class Cells(Protocol):
    """The rows of whole records, as the transform's ``Export`` holds them."""

    rows: pl.DataFrame  # each ``row``, numbered from 0, and its ``record``

    def read(self, names: Sequence[str], rows: pl.Series) -> dict[str, pl.Series]: ...


class Variables:
    """Reads variables as they are seen from some rows of one form."""

    def __init__(
        self, project: Project, cells: Cells, exported: Container[str], form: str, rows: pl.Series
    ) -> None:
        self._exported = exported
        self._project, self._cells, self._form, self._rows = project, cells, form, rows
        self._events = project.events if project.is_longitudinal else {"": project.forms}
        self._own_events = [event for event, forms in self._events.items() if form in forms]
        self._repeats = set(project.repeats)
        self._values: dict[Variable | str | bool, Values] = {}
        self._targets: dict[tuple[str, _Event, _Instance], pl.Series] = {}

    def constant(self, value: str | bool) -> Values:
        if value not in self._values:
            self._values[value] = Values(pl.Series([value]).new_from_index(0, len(self._rows)))
        return self._values[value]

    def read(self, variable: Variable) -> Values:
        if variable not in self._values:
            if isinstance(variable, FieldReference):
                self._values[variable] = self._field(variable)
            else:
                self._values[variable] = self._smart(variable)
        return self._values[variable]

    def _column(self, name: str, rows: pl.Series) -> pl.Series:
        """Read a column, which is blank where the row is null."""
        if name not in self._exported:
            raise UnsupportedLogicError(f"reads '{name}', which REDCap does not export")
        if not rows.has_nulls():
            return self._cells.read([name], rows)[name]
        return self._cells.read([name], rows.fill_null(0))[name].set(rows.is_null(), "")

    def _smart(self, variable: SmartVariable) -> Values:
        name, project = variable.name, self._project
        if variable == SmartVariable(name):
            columns = {"record-name": project.record_id, "record-dag-name": GROUP}
            if column := (columns | {"current-instance": INSTANCE}).get(name):
                return Values(self._column(column, self._rows))
            if name == "instrument-name":
                return self.constant(self._form)
            if project.is_longitudinal and name in (*vocabulary.EVENT_NAMES, "arm-number"):
                found = {
                    here: _arm(here) if name == "arm-number" else self._event(variable, here, None)
                    for here in self._own_events
                }
                return Values(_mapped(self._column(EVENT, self._rows), found).fill_null(""))
        raise UnsupportedLogicError(f"uses the smart variable [{name}]")

    def _field(self, reference: FieldReference) -> Values:
        field = self._definition(reference.name)
        column = _column_of(field, reference)
        if field.name == self._project.record_id:
            return Values(self._column(column, self._rows))
        key = (field.form, reference.event, reference.instance)
        if key not in self._targets:
            self._targets[key] = self._target_rows(*key)
        cells = self._column(column, self._targets[key])
        if field.type == "checkbox" or field.name not in self._project.fields:
            return Values(cells.set(cells == "", "0"))  # a box or status that was never saved
        codes = tuple(self._project.missing_codes) if field.takes_missing_codes else ()
        return Values(cells, codes, "comma_decimal" in field.validation)

    def _definition(self, name: str) -> Field:
        if field := self._project.fields.get(name):
            return field
        if (form := name.removesuffix("_complete")) != name and form in self._project.forms:
            return status_field(form)
        raise UnsupportedLogicError(f"names the field '{name}', which the project does not have")

    def _event(self, event: _Event, here: str, form: str | None) -> str | None:
        """Return the event that is meant. A relative one is among those that have the form."""
        is_classic = not self._project.is_longitudinal
        if event in (None, SmartVariable("event-name")) or (is_classic and event == CLASSIC_EVENT):
            return here
        if isinstance(event, str) and event in self._events:
            return event
        if not isinstance(event, SmartVariable) or event.name not in vocabulary.EVENT_NAMES:
            raise UnsupportedLogicError("names an event that the project does not have")
        arm = [name for name in self._events if _arm(name) == _arm(here)]
        position = arm.index(here)
        candidates = {
            "first-event-name": arm,
            "last-event-name": arm[::-1],
            "previous-event-name": arm[:position][::-1],
            "next-event-name": arm[position + 1 :],
        }[event.name]
        return next((e for e in candidates if form is None or form in self._events[e]), None)

    def _series(self, event: str, form: str) -> tuple[str, str] | None:
        """Return the event and instrument under which a form's instances are, if it has any."""
        return next((key for key in ((event, ""), (event, form)) if key in self._repeats), None)

    def _target_rows(self, form: str, event: _Event, instance: _Instance) -> pl.Series:
        """Return the row that holds the form for each of our rows, or null if there is none."""
        name = instance.name if isinstance(instance, SmartVariable) else None
        if name and name not in _STEPS | _ENDS:
            raise UnsupportedLogicError(f"uses the smart variable [{name}]")
        routes, stays = [], instance is None
        for here in self._own_events:
            there = self._event(event, here, form)
            if there is None or form not in self._events[there]:
                stays = False
                continue
            own, series = self._series(here, self._form), self._series(there, form)
            if series and series != own and (instance is None or (name in _STEPS and not own)):
                raise UnsupportedLogicError(f"does not say which instance of '{form}' it means")
            stays &= there == here and series == own
            routes.append((here, there, series[1] if series else "", series is not None))
        return self._rows if stays else self._follow(routes, instance)

    def _follow(self, routes: list[tuple[str, str, str, bool]], instance: _Instance) -> pl.Series:
        columns = dict.fromkeys(("here", "event", "instrument"), pl.String)
        table = pl.DataFrame(routes, columns | {"repeats": pl.Boolean}, orient="row")
        places = self._places
        wanted = places[self._rows].select("record", "instance", here="event")
        wanted = wanted.join(table, on="here", how="left", maintain_order="left")
        name = instance.name if isinstance(instance, SmartVariable) else "current-instance"
        if isinstance(instance, int):
            wanted = wanted.with_columns(instance=pl.lit(instance, pl.Int64))
        elif name in _STEPS:
            current = pl.when("repeats").then("instance").otherwise(1)
            wanted = wanted.with_columns(instance=current + _STEPS[name])
        else:
            ends = places.group_by(_PLACE).agg(_ENDS[name])
            wanted = wanted.drop("instance").join(ends, _PLACE, "left", maintain_order="left")
        key = [*_PLACE, "instance"]
        places = places.unique(key, keep="first")
        return wanted.join(places, key, "left", maintain_order="left")["row"]

    @cached_property
    def _places(self) -> pl.DataFrame:
        """Return where each row is. What does not repeat counts as instance 1."""
        keys = self._cells.read([EVENT, INSTRUMENT, INSTANCE], self._cells.rows["row"])
        return self._cells.rows.with_columns(
            event=keys[EVENT],
            instrument=keys[INSTRUMENT],
            instance=keys[INSTANCE].cast(pl.Int64, strict=False).fill_null(1),
        )


def _column_of(field: Field, reference: FieldReference) -> str:
    if set(reference.modifiers) - {"value"}:
        raise UnsupportedLogicError(f"asks for more than the value of '{field.name}'")
    if reference.code in field.boxes:
        return field.boxes[reference.code]
    if reference.code is not None or field.columns != [field.name]:
        raise UnsupportedLogicError(f"names no value that the field '{field.name}' has")
    return field.name


def _arm(event: str) -> str:
    """Return an arm's number. REDCap adds a letter to it where two events would share a name."""
    return event.rpartition("_arm_")[2].rstrip("abcdefghijklmnopqrstuvwxyz")


def _mapped(names: pl.Series, mapping: dict[str, str | None]) -> pl.Series:
    return names.replace_strict(mapping or {"": None}, default=None, return_dtype=pl.String)
