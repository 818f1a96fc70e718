"""Fills a typed model from a parsed file, and finds every wrong key with its line."""

import re
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec

from airflow_redcap_etl.core.errors import EtlError, Problem, suggestion

M = TypeVar("M", bound=msgspec.Struct)


class Place(NamedTuple):
    """Where an object stands in a user's file."""

    file: Path
    path: str  # such as etlItemConfiguration[0].srcConf
    lines: dict[str, int | None]  # by key; the object's own under ""

    def to(self, key: str) -> str:
        return ".".join(filter(None, (self.path, key)))

    def problem(self, key: str, cause: str, fix: str = "", is_warning: bool = False) -> Problem:
        line = self.lines.get(key) or self.lines.get("")
        return Problem(cause, fix, self.file, line, self.to(key), is_warning)


@cache
def _fields(model: type[msgspec.Struct]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(model)


def alternatives(hint: Any) -> list[Any]:
    """Return the types that a hint allows, without their descriptions and constraints."""
    if get_origin(hint) is Annotated:
        return alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [each for part in get_args(hint) for each in alternatives(part)]
    return [hint]


def is_model(hint: Any) -> bool:
    return get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, msgspec.Struct)


class Binder:
    """Fills a msgspec ``Struct`` from parsed values. A ``Place`` field gets its object's place.

    A null is the same as no key, and a single value may stand for a list. A format subclasses
    this where its original tool reads a file differently.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self.problems: list[Problem] = []

    def bind(self, model: type[M], written: dict[str, Any], path: str = "") -> M:
        """Return the model, which is of no use if ``problems`` has gained an error."""
        place = self.place_of(written, path)
        fields = {self.key_of(field): field for field in _fields(model) if field.type is not Place}
        values: dict[str, Any] = {f.name: place for f in _fields(model) if f.type is Place}
        for key, value in written.items():
            try:
                if key not in fields:
                    self.unknown_key(model, place, key, list(fields))
                elif self.is_given(fields[key].name, value):
                    values[fields[key].name] = self.convert(fields[key].type, value, place.to(key))
            except EtlError as error:
                self.problems.append(place.problem(key, str(error)))
        for key, field in fields.items():
            if field.required and field.name not in values:
                values[field.name] = None
                if written.get(key) is None:
                    self.problems.append(place.problem(key, "This key is missing.", "Add it."))
        return model(**values)

    def place_of(self, written: dict[str, Any], path: str) -> Place:
        lines = {"": getattr(written, "line", None), **getattr(written, "lines", {})}
        return Place(self.file, path, lines)

    def key_of(self, field: msgspec.structs.FieldInfo) -> str:
        return field.encode_name

    def is_given(self, field: str, value: Any) -> bool:
        return value is not None

    def unknown_key(self, model: type[Any], place: Place, key: str, known: list[str]) -> None:
        raise EtlError("There is no such key.", suggestion(key, known) or "Remove it.")

    def convert(self, hint: Any, value: Any, path: str) -> Any:
        hint = next(each for each in alternatives(hint) if each is not NoneType)  # only the first
        origin = get_origin(hint)
        if origin in (tuple, list):
            items = enumerate(value if isinstance(value, list) else [value])
            return origin(self.convert(get_args(hint)[0], v, f"{path}[{n}]") for n, v in items)
        if not (is_model(hint) or origin is dict):
            return self.scalar(hint, value)
        if not isinstance(value, dict):
            raise EtlError("This must be an object.", "Write it in { }.")
        if is_model(hint):
            return self.bind(hint, value, path)
        given = ((name, each) for name, each in value.items() if each is not None)
        return {name: self.convert(get_args(hint)[1], v, f"{path}.{name}") for name, v in given}

    def scalar(self, hint: Any, value: Any) -> Any:
        text = self.text(value)
        if get_origin(hint) is Literal:
            return choice(text, get_args(hint))
        if hint is bool:
            return choice(text.lower(), ("true", "false")) == "true"
        if hint is int and not re.fullmatch("-?[0-9]{1,18}", text.strip()):
            raise EtlError("This must be a whole number.")
        return hint(text)

    def text(self, value: Any) -> str:
        if value is None or isinstance(value, dict | list):
            raise EtlError("This must be a single value.", "Write it in double quotes.")
        return str(value).lower() if isinstance(value, bool) else str(value)


def choice(text: str, choices: tuple[str, ...]) -> str:
    if text not in choices:
        raise EtlError(f"'{text}' is not supported.", f"Use one of: {', '.join(choices)}.")
    return text
