"""An organisation's config, with every list in the order in which it runs."""

from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct, field

from airflow_redcap_etl.config.binder import Binder, Place
from airflow_redcap_etl.config.json_files import parse_object
from airflow_redcap_etl.core.errors import Problem, raise_on_errors, suggestion
from airflow_redcap_etl.files import read_text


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
    params: list[str] = field(default_factory=list, name="sql-params")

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


class _AvniBinder(Binder):
    def unknown_key(self, model: type[Any], place: Place, key: str, known: list[str]) -> None:
        """Warn once of each unknown key, as Avni ignores them."""
        if not any(problem.key == key for problem in self.problems):
            cause, fix = "This key has no effect.", suggestion(key, known)
            self.problems.append(Problem(cause, fix, self.file, place.lines.get(key), key, True))


def read_config(path: Path, overrides: dict[str, Any]) -> tuple[Config, tuple[Problem, ...]]:
    """Return the config, and warnings about the keys that mean nothing."""
    written, binder = parse_object(read_text(path), path), _AvniBinder(path)
    written.update(overrides)
    config = binder.bind(Config, written)
    return config, raise_on_errors(binder.problems)
