"""``application.yml``: Spring's properties, and the folders that they name."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from airflow_redcap_etl.config.yaml_files import read_maps
from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.petl.config.variables import is_secret, substitute

FILE_NAMES = ("application.yml", "application.yaml")
# ${name} or ${name:default}, whose default may hold one more.
_PLACEHOLDER = re.compile(r"\$\{((?:[^{}]|\{[^{}]*\})*)\}")
_PLAIN = re.compile(r"[A-Za-z_]{,15}")
_PROFILE_KEYS = ("spring.profiles", "spring.config.activate.on-profile")


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield values by their full keys: ``a.b`` for a map's entries and ``a[0]`` for a list's."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from flatten(inner, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from flatten(inner, f"{name}[{index}]")
    else:
        yield name, "" if value is None else str(value)


def find_application(job: Path) -> Path | None:
    candidates = (folder / name for folder in job.parents for name in FILE_NAMES)
    return next(filter(os.path.isfile, candidates), None)


@lru_cache(maxsize=16)
def _documents(path: Path, text: str) -> list[dict[str, str]]:
    """Parse the file once for each ``text``, as it is consulted for every job under it."""
    return [dict(flatten(document)) for document in read_maps(path)]


def _relaxed(name: str) -> str:
    """Normalise a name as Spring does: ``petl.jobDir`` is ``petl.job-dir``, ``PETL_JOB_DIR``."""
    return re.sub(r"[\W_]", "", name).lower()


class Application:
    """Properties come from the ``overrides`` setting, or else the environment, or else the file."""

    def __init__(self, job: Path, overrides: Mapping[str, Any] = {}, timezone: str = "UTC") -> None:
        if (path := find_application(job)) is None:
            fix = "Put PETL's application.yml in this folder or one above it."
            raise ConfigError(Problem("There is no application.yml above this job.", fix, job))
        self.path, self._job = path, job
        self.overrides = dict(flatten(dict(overrides)))
        self._environment = dict(os.environ)
        self._written = {"user.timezone": timezone, "user.home": os.path.expanduser("~")}  # noqa: PTH111
        for document in _documents(path, read_text(path)):
            profile = next(filter(None, map(document.get, _PROFILE_KEYS)), None)
            active = (self._raw("spring.profiles.active") or "default").replace(" ", "").split(",")
            if profile is None or profile in active:
                self._written |= document

    def _raw(self, name: str, *, always_relaxed: bool = False) -> str | None:
        names = [name]
        # A bare name is not relaxed: in PETL, a job's ${user} does not take $USER.
        if always_relaxed or "." in name or name in self._written:
            plain = re.sub(r"[.\[]", "_", name).replace("]", "").upper()
            names += [plain.replace("-", ""), plain.replace("-", "_")]
        values = (
            self.overrides.get(name),
            *map(self._environment.get, names),
            self._written.get(name),
        )
        return next((value for value in values if value is not None), None)

    def _placeholder(self, text: str) -> str | None:
        name, has_default, default = text.partition(":")
        value = self._raw(name, always_relaxed=True)
        return default if value is None and has_default else value

    def get(self, name: str) -> str | None:
        raw = self._raw(name)
        return raw and substitute(raw, self._placeholder, _PLACEHOLDER)

    def fill(self, text: str) -> str:
        return substitute(text, self.get)

    @cached_property
    def secrets(self) -> list[str]:
        found = []
        for name in filter(is_secret, (*self._written, *self.overrides)):
            with suppress(EtlError):  # a cycle, which is reported where the property is used
                found.append(self.get(name) or "")
        return found

    def has_secret(self, text: str) -> bool:
        """Return whether a text uses a secret property, through others too, or spells one out."""
        # A plain word may be a password and, by chance, a table's name as well.
        unusual = (each for each in self.secrets if len(each) > 6 and not _PLAIN.fullmatch(each))
        if any(re.search(rf"(?<!\w){re.escape(each)}(?!\w)", text) for each in unusual):
            return True
        texts, names = [text], set()
        while texts:
            for placeholder in _PLACEHOLDER.findall(texts.pop()):
                name, _, default = placeholder.partition(":")
                if name not in names:
                    names.add(name)
                    texts.append(self._raw(name, always_relaxed=True) or default)
        return any(map(is_secret, names))

    @cached_property
    def _own_names(self) -> dict[str, str]:
        names = (*self._written, *self._environment, *self.overrides)
        return {_relaxed(name): name for name in names if name.lower().startswith("petl")}

    def _own(self, name: str) -> str:
        """Return one of PETL's own properties, however it is spelled."""
        try:
            return (self.get(self._own_names.get(_relaxed(name), name)) or "").strip()
        except EtlError as error:
            raise ConfigError(Problem(str(error), file=self.path, key=name)) from None

    def _folder(self, key: str, name: str, otherwise: Path) -> Path:
        here = self.path.parent
        if given := self._own(key):
            if not (here / given).is_dir():
                fix = f"Correct it, or set {key.upper().replace('.', '_')} in the environment."
                raise ConfigError(Problem(f"There is no folder {given}.", fix, self.path, key=key))
            return (here / given).resolve()
        homes = (here / (self._own("petl.homeDir") or "/home/petl"), here)
        usual = (home / "config" / name for home in homes)
        return next(filter(os.path.isdir, usual), otherwise).resolve()

    @cached_property
    def job_dir(self) -> Path:
        return self._folder("petl.jobDir", "jobs", self._job.parent)

    @cached_property
    def datasource_dir(self) -> Path:
        return self._folder("petl.datasourceDir", "datasources", self.path.parent / "datasources")

    def startup_jobs(self) -> list[Path]:
        names = self._own("petl.startup.jobs").split(",")
        while name := self._own(f"petl.startup.jobs[{len(names) - 1}]"):
            names.append(name)
        return [(self.job_dir / name.strip()).resolve() for name in names if name]
