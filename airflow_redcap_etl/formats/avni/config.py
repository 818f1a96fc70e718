"""An organisation's config, with every list in the order in which it runs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from airflow_redcap_etl.core.errors import ConfigError, Problem, suggestion
from airflow_redcap_etl.files import read_text

FILE_NAME = "post-etl-sync-processing-config.json"


class _Ordered(Struct, kw_only=True):
    order: int = 0


T = TypeVar("T", bound=_Ordered)


def _in_order(entries: list[T]) -> list[T]:
    return sorted(entries, key=lambda entry: entry.order)


class Ddl(_Ordered, kw_only=True):
    table: str
    sql: str
    exists_check: str = ""


class Source(_Ordered, kw_only=True):
    label: str = field(default="", name="sourceTableName")
    insert: str = field(default="", name="insert-sql")
    updates: list[str] = field(default_factory=list, name="update-sqls")
    params: list[str | int] = field(default_factory=list, name="sql-params")

    @property
    def files(self) -> list[str]:
        return [name for name in (self.insert, *self.updates) if name.strip()]


class Dml(_Ordered, kw_only=True):
    table: str = ""
    sqls: list[Source] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sqls = _in_order(self.sqls)


class Config(Struct):
    ddl: list[Ddl] = field(default_factory=list)
    dml: list[Dml] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.ddl, self.dml = _in_order(self.ddl), _in_order(self.dml)

    @property
    def tables(self) -> list[str]:
        named = [entry.table for entry in self.ddl] + [entry.table for entry in self.dml]
        return list(dict.fromkeys(filter(None, named)))


_CONTENTS: dict[str, type[Struct]] = {"ddl": Ddl, "dml": Dml, "sqls": Source}


def read_config(path: Path, overrides: dict[str, Any]) -> tuple[Config, list[Problem]]:
    """The config, and warnings about the keys that mean nothing."""
    text = read_text(path)
    try:
        # As in Avni, a null is the same as no key.
        written = json.loads(
            text, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v is not None}
        )
        written = written | overrides if isinstance(written, dict) else written
        config = msgspec.convert(written, Config, strict=False)
    except json.JSONDecodeError as error:
        cause = f"The JSON is not valid at column {error.colno}: {error.msg}."
        fix = "Look for a missing or extra comma, quote or bracket."
        raise ConfigError(Problem(cause, fix, path, error.lineno)) from None
    except msgspec.ValidationError as error:
        raise ConfigError(Problem(f"{error}.", "Correct that entry.", path)) from None
    except (RecursionError, ValueError):
        cause = "The JSON nests too deeply, or holds an enormous number."
        raise ConfigError(Problem(cause, "Is it the right file?", path)) from None
    warnings = []
    for key, fix in dict(_unknown_keys(written, Config)).items():
        before, is_written, _ = text.partition(f'"{key}"')
        line = before.count("\n") + 1 if is_written else None
        warnings.append(Problem("This key has no effect.", fix, path, line, key, is_warning=True))
    return config, warnings


def _unknown_keys(entry: dict[str, Any], model: type[Struct]) -> Iterator[tuple[str, str]]:
    known = model.__struct_encode_fields__
    for key, value in entry.items():
        if key not in known:
            yield key, suggestion(key, known)
        elif key in _CONTENTS:
            for each in value:
                yield from _unknown_keys(each, _CONTENTS[key])
