"""Turns settings as written into a format's ``Settings``."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin

import msgspec

from airflow_redcap_etl.catalog.settings_file import Setting
from airflow_redcap_etl.core.errors import EtlError, Problem, raise_on_errors, suggestion
from airflow_redcap_etl.core.format import S
from airflow_redcap_etl.core.location import Location
from airflow_redcap_etl.core.values import parse_boolean, parse_duration, parse_time, time_zone

MAX_ID_LENGTH = 250  # Airflow's
_PRESETS = ("@once", "@hourly", "@daily", "@weekly", "@monthly", "@quarterly", "@yearly")
_ADDRESS = r"[^\s@,;:<>]+@[\w.-]+"
_CONNECTION = r"airflow://\S+"
_FORMS = {
    "notify": (
        rf"{_ADDRESS}|https?://\S+|{_CONNECTION}",
        "List mail addresses, and webhooks as https://... or airflow://<conn_id>.",
    ),
    "smtp": (
        rf"smtps?://([^\s/@\[\]?#]+@)?[\w.-]+(:\d{{1,5}})?/?|{_CONNECTION}",
        "Write smtp://host:port, smtps://user:password@host or airflow://<conn_id>.",
    ),
    "mail_from": (_ADDRESS, "Give one mail address."),
}


@cache
def _setting_types(model: type) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(model)}


def has_setting(model: type, name: str) -> bool:
    return name in _setting_types(model)


def given_settings(given: Mapping[str, Any]) -> list[Setting]:
    """Settings from ``--set``, where ``overrides.KEY`` reaches into a map."""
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
    # The zone comes first, because times without an offset are in it.
    for setting in sorted(written, key=lambda setting: setting.name != "timezone"):
        name = setting.name
        try:
            if name not in types:
                fix = suggestion(name, types) or "For a config's own property, use 'overrides'."
                raise EtlError("There is no such setting.", fix)
            if Location in get_args(types[name]):
                text = _convert(name, setting.value, str | None, "UTC")
                value = text and Location(text, name, setting.file, setting.line)
            else:
                value = _convert(name, setting.value, types[name], values.get("timezone", "UTC"))
        except EtlError as error:
            problems.append(setting.problem(str(error)))
        else:
            earlier = values.get(name)
            is_map = isinstance(value, dict) and isinstance(earlier, dict)
            values[name] = values[name] | value if is_map else value
    raise_on_errors(sorted(problems, key=lambda problem: problem.line or 0))
    return model(**values)


def _convert(name: str, value: Any, annotation: Any, zone: str) -> Any:
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = {
        get_origin(kind) or kind for kind in (get_args(annotation) if is_union else [annotation])
    }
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
    except msgspec.ValidationError as error:
        raise EtlError(f"{error}.", _choices(annotation)) from None
    if name in _FORMS:  # never quoted, as a URL may hold a secret
        pattern, fix = _FORMS[name]
        texts = converted if isinstance(converted, tuple) else [converted]
        if not all(re.fullmatch(pattern, text) for text in texts):
            raise EtlError("This is not in a known form.", fix)
    return converted


def _choices(annotation: Any) -> str:
    if get_origin(annotation) is tuple:
        annotation = get_args(annotation)[0]
    if get_origin(annotation) is Literal:
        return f"Use one of: {', '.join(map(str, get_args(annotation)))}."
    return "Correct the value."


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
