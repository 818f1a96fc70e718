"""Typed values from a job's YAML, and problems that say how the job was reached."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from airflow_redcap_etl.config.yaml_files import YamlMap
from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem, suggestion
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.petl.config.variables import Parameters


@dataclass(frozen=True)
class Section:
    """A map in a job file, with the parameters that apply to it."""

    written: YamlMap = field(repr=False)
    parameters: Parameters
    job_dir: Path
    chain: tuple[tuple[Path, int], ...] = ()  # the lines that led here, outermost first

    def reaching(self, written: YamlMap, key: str = "") -> "Section":
        """Return the job that this key, or else this map, leads to."""
        link = (self.written.file, self.written.lines.get(key, written.line))
        return replace(self, written=written, chain=(*self.chain, link))

    def problem(self, key: str, cause: str, fix: str = "") -> Problem:
        return self._traced(self.written.problem(key, cause, fix))

    def _traced(self, problem: Problem) -> Problem:
        links = [f"{os.path.relpath(file, self.job_dir)}:{line}" for file, line in self.chain]
        trail = f" Reached from {' > '.join(links)}." if links else ""
        return replace(problem, fix=(problem.fix + trail).strip())

    def error(self, key: str, cause: str, fix: str = "") -> ConfigError:
        return ConfigError(self.problem(key, cause, fix))

    @contextmanager
    def errors_at(self, key: str) -> Iterator[None]:
        """Locate the block's errors at this key. Those in another file say how it was reached."""
        try:
            yield
        except ConfigError as error:
            via, own = self.reaching(self.written, key), self.written.file
            traced = (p if p.file == own else via._traced(p) for p in error.problems)
            raise ConfigError(*traced) from None
        except EtlError as error:
            raise self.error(key, str(error)) from None

    def refuse_unknown_keys(self, keys: Collection[str]) -> None:
        for key in self.written:
            if key not in keys:
                known = f"Check its indentation. The keys here are: {', '.join(keys)}."
                fix = suggestion(key, keys) or known
                raise self.error(key, "There is no such key.", fix)

    def _typed(self, key: str, kind: type, name: str, required: bool = False) -> Any:
        value = self.written.get(key)
        if value is None and required:
            near = suggestion(key, self.written.keys() - {key})
            raise self.error(key, "This is missing.", "Check the spelling." if near else "Add it.")
        if value is not None and not isinstance(value, kind):
            raise self.error(key, f"This is not {name}.", "Check its dashes and indentation.")
        return value

    def section(self, key: str, required: bool = False) -> "Section":
        found = self._typed(key, YamlMap, "a map", required)
        line = self.written.lines.get(key, self.written.line)
        written = found or YamlMap(self.written.file, line)
        return Section(written, self.parameters, self.job_dir, self.chain)

    def sections(self, key: str, required: bool = False) -> list["Section"]:
        items = self._typed(key, list, "a list", required) or []
        if not all(isinstance(item, YamlMap) for item in items):
            raise self.error(key, "An entry is not a map.", "Write it as '- name: value'.")
        return [Section(item, self.parameters, self.job_dir, self.chain) for item in items]

    def raw(self, key: str, required: bool = False) -> str:
        return self._typed(key, str, "a single value", required) or ""

    def texts(self) -> dict[str, str]:
        """Return every value as it is written."""
        return {key: self.raw(key) for key in self.written}

    def fill(self, key: str, text: str) -> str:
        try:
            return self.parameters.fill(text)
        except EtlError as error:
            raise self.error(key, str(error)) from None

    def text(self, key: str, required: bool = False) -> str:
        text = self.fill(key, self.raw(key, required))
        if required and not text.strip():
            raise self.error(key, "This is blank.", "Give it a value.")
        return text

    def list_of_text(self, key: str, required: bool = False) -> list[str]:
        items = self._typed(key, list, "a list", required) or []
        if not all(isinstance(item, str) for item in items):
            raise self.error(key, "An entry is not a single value.", "Write it as '- name'.")
        return [self.fill(key, item) for item in items]

    def flag(self, key: str, default: bool = False) -> bool:
        """Return whether the value is "true". Trees rely on an unset variable being false."""
        return self.text(key).lower() == "true" if key in self.written else default

    def number(self, key: str, default: int) -> int:
        text = self.text(key).strip()
        if text and not re.fullmatch("[0-9]{1,8}", text):
            raise self.error(key, "This is not a whole number.", "Write up to eight digits.")
        return int(text) if text else default

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        """Return the choice that the key names, in upper or lower case."""
        text = self.text(key).strip().lower() or default.lower()
        for choice in (*choices, default):
            if choice.lower() == text:
                return choice
        raise self.error(key, "There is no such choice.", f"Use one of: {', '.join(choices)}.")

    def file(self, key: str) -> "JobFile | None":
        name = self.text(key)
        return JobFile(name, self, key) if name else None

    def required_file(self, key: str) -> "JobFile":
        return JobFile(self.text(key, required=True), self, key)


@dataclass(frozen=True)
class JobFile:
    """A SQL or Kettle file. It is read when its job runs."""

    name: str
    named_in: Section = field(repr=False)
    key: str

    @property
    def path(self) -> Path:
        return self.named_in.job_dir / self.name

    def require(self) -> Path:
        if not self.path.is_file():
            cause = f"There is no file '{self.name}' in {self.named_in.job_dir}."
            raise self.named_in.error(self.key, cause, "Paths start at that folder.")
        return self.path

    def read(self) -> str:
        return self.named_in.fill(self.key, read_text(self.require()))

    def read_without_secrets(self) -> str:
        return self.named_in.parameters.without_secrets().fill(read_text(self.require()))

    @contextmanager
    def at_line(self, line: int | None = None) -> Iterator[None]:
        """Say where in this file an error arose, and keep whether it is worth a retry."""
        try:
            yield
        except ConfigError:
            raise
        except EtlError as error:
            error.args = (str(Problem(str(error), file=self.path, line=line)),)
            raise
