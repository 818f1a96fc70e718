"""What the catalog needs to know about a family of config files."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.settings import Settings

S = TypeVar("S", bound=Settings)


def imported_on_use(name: str) -> Callable[..., Any]:
    """Stand in for the function ``module:function``, since every command lists all the formats."""
    return lambda *arguments: resolve_name(name)(*arguments)


@dataclass(frozen=True, kw_only=True)
class Format(Generic[S]):
    name: str
    files: str  # what its configs look like, for a user who gave something else
    settings: type[S]
    # Takes any file or folder. It is cheap, never raises, and says yes to a broken config too.
    recognises: Callable[[Path], bool]
    # Takes the config, the process's id and its settings. Raises ConfigError.
    compile: Callable[[Path, str, S], Process]
    # The configs that a broken one names, which are not to be taken for processes of their own.
    includes: Callable[[Path], Iterable[Path]] = lambda path: ()
    # The config that a named path stands for, such as the folder of a file within it.
    config_of: Callable[[Path], Path] = lambda path: path
    # For a config that another program writes anew for each run, the name that all its copies
    # share. Takes any path, and opens only a file that is named like such a copy.
    stable_name: Callable[[Path], str | None] = lambda path: None
    # Whether a config is a process when the settings do not say. Raises ConfigError.
    is_enabled: Callable[[Path, S], bool] = lambda path, settings: True
