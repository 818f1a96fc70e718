"""The page on settings, from each format's ``Settings``."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo, fields

from airflow_redcap_etl.catalog.formats import FORMATS
from airflow_redcap_etl.catalog.projects import PROJECTS
from airflow_redcap_etl.config.binder import alternatives, is_model
from airflow_redcap_etl.core.export_settings import ExportSettings
from airflow_redcap_etl.core.settings import Settings
from scripts.reference.markdown import document, sentences, table

INTRODUCTION = """
# Settings

These go in [the settings file](settings-file.md), or after `--set`. A dot means that a setting is
nested: `files.to` is written `files: {to: uploads}`, or `--set files.to=uploads`.

## Kinds of value

| Kind | Written as |
|---|---|
| flag | `true`, `yes`, `on` or `1`; `false`, `no`, `off` or `0` |
| length of time | `90s`, `30m`, `26h`, `7d`, `2w`, `7 days` or `1h 30m`. The unit is required |
| time | `2026-01-31`, `2026-01-31T14:00` or `2026-01-31T14:00-06:00` |
| time zone | An IANA name, such as `America/Chicago` |
| list | `[a, b]`, or `a,b` |
| map | `{name: value}` |
| text | As you type it, so `no` stays a word and `007` keeps its zeros |

YAML's anchors, aliases and `<<` work. A blank value clears a setting whose default is none.
"""
# By the format's name. Each table leaves out what an earlier one has said.
TITLES = {
    "redcap": "REDCap configs and projects",
    "epts": "epts-etl",
    "petl": "PETL",
    "avni": "Avni",
    "radar": "RADAR-base",
}
_KINDS = {bool: "flag", int: "integer", timedelta: "length of time", datetime: "time", dict: "map"}
_UNITS = {"d": timedelta(days=1), "h": timedelta(hours=1), "m": timedelta(minutes=1)}


def page() -> str:
    blocks = [INTRODUCTION, "## Every process", _table(Settings), "## Exports"]
    blocks += ["These go under an export's name, as in `exports: {share: {to: share.duckdb}}`."]
    blocks += [_table(ExportSettings)]
    for format in sorted(FORMATS, key=lambda format: list(TITLES).index(format.name)):
        blocks += [f"## {TITLES[format.name]}", _table(format.settings)]
        if format.name == PROJECTS.name:
            blocks += ["## REDCap projects", "An entry under `projects` also takes these."]
            blocks += [_table(PROJECTS.settings)]
    return document(blocks)


def _table(model: type[msgspec.Struct]) -> str:
    return table(("Setting", "Kind", "Default", "Meaning"), _rows(model))


def _rows(model: type[msgspec.Struct], prefix: str = "") -> Iterator[tuple[str, ...]]:
    """Yield a row for each setting that the model itself defines, and for those nested in it."""
    for field in fields(model):
        if field.name not in model.__annotations__:
            continue
        name, about = prefix + field.name, _about(field)
        where = f"described(...), in {model.__module__}"
        meaning = sentences(about.description, f"The setting '{name}'", where)
        default = (about.extra or {}).get("default") or _default(field)
        yield f"`{name}`", _kind(field.name, field.type), default, meaning
        for nested in filter(is_model, alternatives(field.type)):
            yield from _rows(nested, f"{name}.")


def _about(field: FieldInfo) -> msgspec.Meta:
    metas = getattr(field.type, "__metadata__", ())
    return next((meta for meta in metas if meta.description), msgspec.Meta())


def _kind(name: str, hint: Any) -> str:
    if name.endswith("timezone"):
        return "time zone"
    kinds = []
    for kind in alternatives(hint):
        origin = dict if is_model(kind) else get_origin(kind) or kind
        if origin is Literal:
            kinds.append(", ".join(f"`{choice}`" for choice in get_args(kind)))
        elif origin is tuple:
            items = _kind("", get_args(kind)[0])
            kinds.append("list" if items == "text" else f"list of {items}")
        elif origin is not type(None):
            kinds.append(_KINDS.get(origin, "text"))
    return " or ".join(sorted(kinds))


def _default(field: FieldInfo) -> str:
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    if value in (None, (), {}):
        return "none"
    if isinstance(value, timedelta):
        whole = (f"{value // size}{unit}" for unit, size in _UNITS.items() if not value % size)
        return f"`{next(whole, f'{value.total_seconds():g}s')}`"
    if isinstance(value, tuple):
        return f"`[{', '.join(value)}]`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"
