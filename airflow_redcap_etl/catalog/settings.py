"""Turns settings as written into a format's ``Settings``."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, timedelta
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, Literal, cast, get_args, get_origin

import msgspec

from airflow_redcap_etl.catalog.formats import FORMATS
from airflow_redcap_etl.catalog.projects import PROJECTS
from airflow_redcap_etl.catalog.settings_file import Setting
from airflow_redcap_etl.config.binder import Binder, Place, alternatives, is_model
from airflow_redcap_etl.core.errors import EtlError, Problem, raise_on_errors, suggestion
from airflow_redcap_etl.core.export_settings import ExportSettings
from airflow_redcap_etl.core.format import S
from airflow_redcap_etl.core.location import Location
from airflow_redcap_etl.core.values import parse_boolean, parse_duration, parse_time, time_zone

MAX_ID_LENGTH = 250  # Airflow's
_PRESETS = ("@once", "@hourly", "@daily", "@weekly", "@monthly", "@quarterly", "@yearly")
MAIL_ADDRESS = r"[^\s@,;:<>]+@[\w.-]+"
_CONNECTION = r"airflow://\S+"
_DEIDENTIFY = re.compile(r"exports\..+\.deidentify")
_FORMS = {
    "notify": (
        rf"{MAIL_ADDRESS}|https?://\S+|{_CONNECTION}",
        "List mail addresses, and webhooks as https://... or airflow://<conn_id>.",
    ),
    "smtp": (
        rf"smtps?://([^\s/@\[\]?#]+@)?[\w.-]+(:\d{{1,5}})?/?|{_CONNECTION}",
        "Write smtp://host:port, smtps://user:password@host or airflow://<conn_id>.",
    ),
    "mail_from": (MAIL_ADDRESS, "Give one mail address."),
}


@cache
def _setting_types(model: type) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(model)}


def has_setting(model: type, name: str) -> bool:
    return name in _setting_types(model)


def given_settings(given: Mapping[str, Any]) -> list[Setting]:
    """Return the settings from ``--set``, where ``overrides.KEY`` reaches into a map."""
    settings = []
    for name, value in given.items():
        name, dot, key = name.partition(".")
        settings.append(Setting(name, {key: value} if dot else value))
    return settings


def build_settings(model: type[S], written: Iterable[Setting]) -> S:
    """Later settings win, and maps are merged key by key."""
    types = _setting_types(cast(type, model))
    values: dict[str, Any] = {}
    problems: list[Problem] = []
    nested = _Section()
    # The zone comes first, because times without an offset are in it.
    for setting in sorted(written, key=lambda setting: setting.name != "timezone"):
        name = setting.name
        try:
            if name not in types:
                raise _unknown_setting(name, types)
            if _section_type(types[name]):
                nested.add(name, setting)
                continue
            value = _read(setting, types[name], values.get("timezone", "UTC"))
        except EtlError as error:
            problems.append(setting.problem(str(error)))
        else:
            earlier = values.get(name)
            is_map = isinstance(value, dict) and isinstance(earlier, dict)
            values[name] = values[name] | value if is_map else value
    binder = _SectionBinder(values.get("timezone", "UTC"))
    for name, section in nested.items():
        values[name] = binder.convert(types[name], section, name)
    raise_on_errors(sorted(problems + binder.problems, key=lambda problem: problem.line or 0))
    return model(**values)


def _unknown_setting(name: str, known: Iterable[str]) -> EtlError:
    owners = [f"{format.name} configs" for format in FORMATS if has_setting(format.settings, name)]
    if has_setting(PROJECTS.settings, name):
        owners.append("entries under 'projects'")
    if owners:
        return EtlError(f"This setting is only for {' and '.join(owners)}.", "Remove it here.")
    if has_setting(ExportSettings, name):
        fix = f"Put it under one, as in exports: {{share: {{to: share.duckdb, {name}: ...}}}}."
        return EtlError("This is a setting of an export.", fix)
    fix = "The manual lists every setting. A config's own property goes under 'overrides'."
    return EtlError("There is no such setting.", suggestion(name, known) or fix)


def _section_type(annotation: Any) -> Any:
    """Return the model, or map of models, that a setting may hold. A plain setting has none."""
    for kind in alternatives(annotation):
        if is_model(kind) or (get_origin(kind) is dict and _section_type(get_args(kind)[1])):
            return kind
    return None


class _Section(dict[str, "Setting | _Section"]):
    """The keys of a nested setting, merged from every place that gives some."""

    def __init__(self) -> None:
        super().__init__()
        self.origin = Setting("", None)  # the last place that gave any

    def add(self, key: str, setting: Setting) -> None:
        # A blank is a way to do without something that the defaults give. It must never be what
        # turns de-identification off, as when all the lines below that key are commented out.
        if setting.value is None and not _DEIDENTIFY.fullmatch(setting.name):
            self.pop(key, None)
        elif not isinstance(setting.value, dict):
            self[key] = setting
        else:
            earlier = self.get(key)
            section = self[key] = earlier if isinstance(earlier, _Section) else _Section()
            section.origin = setting
            for name, value in setting.value.items():
                if setting.file is None and "." in name:  # as in --set exports.lake.to=...
                    name, _, rest = name.partition(".")
                    value = {rest: value}
                line = getattr(setting.value, "lines", {}).get(name)
                section.add(name, Setting(f"{setting.name}.{name}", value, setting.file, line))


class _SectionBinder(Binder):
    """Reads each value of a nested setting as a plain setting is read, and keeps its place."""

    def __init__(self, zone: str) -> None:
        super().__init__(Path())
        self.zone = zone

    def place_of(self, written: dict[str, Any], path: str) -> Place:
        origin = cast(_Section, written).origin
        lines = {key: getattr(value, "origin", value).line for key, value in written.items()}
        return Place(origin.file or Path("--set"), path, {"": origin.line, **lines})

    def convert(self, hint: Any, value: "Setting | _Section", path: str) -> Any:
        kind = _section_type(hint)
        if isinstance(value, _Section) and kind:
            return super().convert(kind, value, path)
        setting = _as_written(value)
        try:
            if kind and set(alternatives(hint)) <= {kind, NoneType}:
                raise EtlError("This is not a map.", "Write it like {name: value}.")
            return _read(setting, hint, self.zone)
        except EtlError as error:
            self.problems.append(setting.problem(str(error)))
            return None


def _as_written(value: "Setting | _Section") -> Setting:
    if isinstance(value, Setting):
        return value
    return replace(value.origin, value={key: _as_written(v).value for key, v in value.items()})


def _read(setting: Setting, annotation: Any, zone: str) -> Any:
    name, kinds = setting.name, alternatives(annotation)
    if Location not in kinds:
        return _convert(name, setting.value, annotation, zone)
    text = _convert(name, setting.value or None, str | None if NoneType in kinds else str, zone)
    return text and Location(text, name, setting.file, setting.line)


def _convert(name: str, value: Any, annotation: Any, zone: str) -> Any:
    kinds = {get_origin(kind) or kind for kind in alternatives(annotation)}
    if value in (None, "") and NoneType in kinds:
        return None
    if value is None:
        raise EtlError("This has no value.", "Give it one, or remove it.")
    if isinstance(value, date):
        value = value.isoformat()
    if timedelta in kinds and not isinstance(value, timedelta):
        return parse_duration(str(value).strip())
    if isinstance(value, str):
        if datetime in kinds:
            return parse_time(value, zone)
        if bool in kinds:
            return parse_boolean(value)
        if tuple in kinds and str not in kinds:
            value = [item.strip() for item in value.split(",") if item.strip()]
        elif name.endswith("timezone"):
            return time_zone(value).key
        elif name == "schedule":
            _check_schedule(value)
        elif name == "dag_id" and not re.fullmatch(rf"[\w.-]{{1,{MAX_ID_LENGTH}}}", value):
            fix = f"Use up to {MAX_ID_LENGTH} letters, digits, dots, dashes and underscores."
            raise EtlError("Airflow would refuse this id.", fix)
    try:
        converted = msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError:
        raise EtlError("This value is not allowed.", f"Give {_expected(annotation)}.") from None
    if name in _FORMS:  # never quoted, as a URL may hold a secret
        pattern, fix = _FORMS[name]
        texts = converted if isinstance(converted, tuple) else [converted]
        if not all(re.fullmatch(pattern, text) for text in texts):
            raise EtlError("This is not in a known form.", fix)
    return converted


def _expected(annotation: Any) -> str:
    """Say in plain words what a setting of this type takes."""
    found = msgspec.inspect.type_info(annotation)
    while isinstance(found, msgspec.inspect.Metadata | msgspec.inspect.UnionType):
        found = found.type if isinstance(found, msgspec.inspect.Metadata) else found.types[0]
    if isinstance(found, msgspec.inspect.IntType):
        return f"a whole number, {found.ge} or more"
    kind = alternatives(annotation)[0]
    if get_origin(kind) is tuple:
        return f"a list, in which each item is {_expected(get_args(kind)[0])}"
    if get_origin(kind) is Literal:
        return f"one of: {', '.join(get_args(kind))}"
    if get_origin(kind) is dict:
        return "a map, as in {name: value}"
    return "true or false" if kind is bool else "a single value, in quotes if it has brackets"


@cache
def _check_schedule(schedule: str) -> None:
    if schedule in _PRESETS:
        return
    from croniter import croniter  # type: ignore[import-untyped]  # slow to import

    with suppress(ValueError):  # also raised for a day that never comes, such as 30 February
        if len(schedule.split()) == 5:
            croniter(schedule).get_next()
            return
    fix = suggestion(schedule, _PRESETS) or "Give five fields, as in '0 2 * * *', or '@daily'."
    raise EtlError("This is not a cron schedule.", fix)
