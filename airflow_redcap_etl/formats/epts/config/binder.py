"""Reads a process file's keys as leniently as epts-etl does."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from airflow_redcap_etl.config.binder import Binder, M, Place
from airflow_redcap_etl.config.json_files import Object
from airflow_redcap_etl.core.errors import EtlError, suggestion
from airflow_redcap_etl.formats.epts.config import model, spellings
from airflow_redcap_etl.formats.epts.config.placeholders import resolved

_KEEPS_BLANK = ("value", "src_value")  # for other keys, "" means that none is given
_NO_KEYS = ("placeholders", "parent")  # fields that no file sets


def key_of(field: str) -> str:
    return re.sub("_(.)", lambda found: found[1].upper(), field).replace("Uri", "URI")


class EptsBinder(Binder):
    def __init__(self, file: Path, properties: Mapping[str, str]) -> None:
        super().__init__(file)
        self._placeholders = dict(properties)  # with the parameters of the templates around
        self.without_effect: dict[str, int | None] = {}  # such keys, and each one's first line

    def bind(self, model: type[M], written: dict[str, Any], path: str = "") -> M:
        assert isinstance(written, Object)
        for key in spellings.respell(model, written):
            self.problems.append(
                self.place_of(written, path).problem(key, *spellings.TWO_SPELLINGS)
            )
        for key in spellings.REFUSED:
            if written.get(key) in (False, "false", ""):  # it asks for nothing
                del written[key]
        outer = self._placeholders
        if parameters := getattr(written, "parameters", None):
            self._placeholders = outer | {n: resolved(v, outer) for n, v in parameters.items()}
        bound = msgspec.structs.replace(
            super().bind(model, written, path), placeholders=self._placeholders
        )
        self._placeholders = outer
        return bound

    def place_of(self, written: dict[str, Any], path: str) -> Place:
        return super().place_of(written, path)._replace(file=getattr(written, "file", self.file))

    def key_of(self, field: msgspec.structs.FieldInfo) -> str:
        return " " * len(field.name) if field.name in _NO_KEYS else key_of(field.name)

    def is_given(self, field: str, value: Any) -> bool:
        return value is not None and (value != "" or field in _KEEPS_BLANK)

    def unknown_key(self, model: type[Any], place: Place, key: str, known: list[str]) -> None:
        if key.endswith("_") or key in spellings.keys_of(model, spellings.WITHOUT_EFFECT):
            self.without_effect.setdefault(key, place.lines.get(key))
        elif key in spellings.REFUSED:
            raise EtlError(f"'{key}' is not supported.", spellings.REFUSED[key])
        elif key not in spellings.keys_of(model, spellings.REDUNDANT):
            fix = suggestion(key, known) or "Remove it, or end its name with _."
            raise EtlError("There is no such key.", fix)

    def scalar(self, hint: Any, value: Any) -> Any:
        if hint is int and not re.fullmatch("[0-9]{1,18}", self.text(value).strip()):
            raise EtlError("This must be a whole number, not below 0.")
        return super().scalar(hint, self.text(value).lower() if hint == model.ValueType else value)

    def text(self, value: Any) -> str:
        return resolved(super().text(value), self._placeholders)
