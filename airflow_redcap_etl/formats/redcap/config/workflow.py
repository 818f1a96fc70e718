"""Task and workflow files: their layout, includes and precedence."""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow_redcap_etl.core.errors import ConfigError, Problem, raise_on_errors, suggestion
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.redcap.config import destination, properties
from airflow_redcap_etl.formats.redcap.config.entries import Entries, Entry, entry_from
from airflow_redcap_etl.formats.redcap.config.ini import parse_ini
from airflow_redcap_etl.formats.redcap.config.json_file import parse_json
from airflow_redcap_etl.formats.redcap.config.model import Workflow
from airflow_redcap_etl.formats.redcap.config.task import read_task

MAX_LINES = 100_000
MAX_TASKS = 1000
MAX_PROPERTIES = 1000  # of one task, known or not
_RECOGNISED_WITHIN = 256 * 1024
_TELLTALE = re.compile(
    r"(?:redcap_api_url|data_source_api_token|transform_rules_(?:source|file|text)"
    r"|task_config_file|global_properties|p(?:re|ost)_processing_sql(?:_file)?)[\"'\]]?\s*[=:]"
    rf"|db_connection[\"']?\s*[=:]\s*[\"']?(?:{'|'.join(destination.TYPES).lower()}):"
)


def recognises(path: Path) -> bool:
    """Say whether the file sets a property of REDCap-ETL's, even if its syntax is wrong."""
    if path.suffix.lower() not in (".ini", ".json"):
        return False
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return False
        with path.open("rb") as file:
            head = file.read(_RECOGNISED_WITHIN)
    except OSError:
        return True  # reading it properly will say what is wrong
    return _TELLTALE.search(head.replace(b"\0", b"").lower().decode("latin-1")) is not None


def read_workflow(path: Path, overrides: Mapping[str, Any]) -> Workflow:
    """Read a task or workflow file. An override is for every task, or as ``task.key`` for one."""
    path = path.parent.resolve() / path.name
    reader = _Reader(path)
    shared, tasks = reader.layout()
    scoped: dict[str, Entries] = {name: {} for name in ("", *(tasks or ()))}
    for written, value in overrides.items():
        scope, _, key = written.rpartition(".")
        if scope not in scoped:
            fix = suggestion(scope, scoped) or "Write 'property' or 'task.property'."
            reader.problems.append(Problem("There is no such task.", fix, path, key=written))
        scoped.get(scope, {})[key] = entry_from(key, value, path)
    forced = scoped[""]
    name = None
    if tasks is None:
        tasks = {"": Entry("", {}, path, 1)}
    else:
        named = [entries.pop("workflow_name", None) for entries in (shared, forced)]
        name = reader.text(named[1] or named[0]) or path.stem

    configs = []
    for number, task in enumerate(tasks.values(), start=1):
        own = dict(reader.members(task))
        included = reader.included(own)
        if included is None:  # errors for the properties that it lacks would only be noise
            continue
        entries = included | shared | own | forced | scoped[task.key]
        if len(entries) > MAX_PROPERTIES:
            cause = f"A task has over {MAX_PROPERTIES} properties."
            raise ConfigError(Problem(cause, "Is it the right file?", path, task.line))
        if config := read_task(task, number, entries, reader.problems):
            configs.append(config)
    reader.problems.sort(key=lambda found: (found.file != path, str(found.file), found.line or 0))
    return Workflow(
        name, path, tuple(configs), tuple(reader.files), raise_on_errors(reader.problems)
    )


def included_files(path: Path) -> tuple[Path, ...]:
    """Return the task files that a workflow names, as far as a broken one can be read."""
    reader = _Reader(path)
    with suppress(ConfigError):
        for task in (reader.layout()[1] or {}).values():
            reader.included(dict(reader.members(task)))
    return tuple(reader.files)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.problems: list[Problem] = []
        self.files: dict[Path, Entries | None] = {}

    def _parse(self, path: Path) -> Entries:
        parse = parse_json if path.suffix.lower() == ".json" else parse_ini
        text = read_text(path)
        if text.count("\n") > MAX_LINES:
            cause = f"The config is over {MAX_LINES} lines long."
            raise ConfigError(Problem(cause, "Move rules and SQL to files of their own.", path))
        return parse(text, path, self.problems)

    def text(self, entry: Entry | None) -> str:
        if entry and not isinstance(entry.value, str):
            self.problems.append(entry.problem("This is a list or a map.", "Give one value."))
        return entry.value.strip() if entry and isinstance(entry.value, str) else ""

    def members(self, entry: Entry) -> Entries:
        if isinstance(entry.value, dict):
            return entry.value
        if entry.value or entry.form != "lines":  # PHP writes an empty map as []
            self.problems.append(entry.problem("This is one value.", "Give a map of properties."))
        return {}

    def layout(self) -> tuple[Entries, Entries | None]:
        """Return the global properties and the tasks, which for a task file are None."""
        top = self._parse(self.path)
        if self.path.suffix.lower() == ".json":
            if "workflow" not in top:
                return top, None
            shared, tasks = self._json_workflow(top)
        else:
            tasks = {key: entry for key, entry in top.items() if isinstance(entry.value, dict)}
            if not tasks:
                return top, None
            shared = {key: entry for key, entry in top.items() if key not in tasks}
            for name in [name for name in tasks if name in properties.NAMES]:
                cause = "A task cannot have the name of a property."
                self.problems.append(tasks.pop(name).problem(cause, "Rename the task."))
        if len(tasks) > MAX_TASKS:
            cause = f"The workflow has over {MAX_TASKS} tasks."
            raise ConfigError(Problem(cause, "Split it.", self.path))
        if "" in tasks:
            self.problems.append(tasks[""].problem("This task has no name.", "Give it one."))
        return shared, tasks

    def _json_workflow(self, top: Entries) -> tuple[Entries, Entries]:
        workflow = top.pop("workflow")
        for entry in top.values():
            fix = "Move it into global_properties or a task."
            self.problems.append(entry.problem("Nothing may stand beside 'workflow'.", fix))
        parts, known = self.members(workflow), ("global_properties", "tasks")
        for key in parts.keys() - known:
            fix = suggestion(key, known) or "Move it into global_properties or a task."
            self.problems.append(parts[key].problem("A workflow has no such part.", fix))
        shared, tasks = (self.members(parts[key]) if key in parts else {} for key in known)
        if not tasks:
            self.problems.append(workflow.problem("There are no tasks.", "Add them as 'tasks'."))
        return shared, tasks

    def included(self, own: Entries) -> Entries | None:
        """Take the include out of a task's properties and read it; None if that fails."""
        nested, named = own.pop("task_config", None), own.pop("task_config_file", None)
        if nested and named:
            self.problems.append(named.problem("The task has task_config too.", "Keep just one."))
        if named and (name := self.text(named)):
            return self._included_file(self.path.parent / name, named)
        return self.members(nested) if nested else {}

    def _included_file(self, path: Path, named: Entry) -> Entries | None:
        if not os.path.isfile(path):  # noqa: PTH113 (unlike Path's test, it never raises)
            self.problems.append(named.problem(f"There is no file {path}.", "Correct the path."))
            return None
        path = path.resolve()
        if path not in self.files:
            self.files[path] = None
            try:
                self.files[path] = _flattened(self._parse(path))
            except ConfigError as error:
                self.problems += error.problems
        return self.files[path]


def _flattened(entries: Entries) -> Entries:
    """Return an included file's properties. Its sections are only headings."""
    flat: Entries = {}
    for key, entry in entries.items():
        is_section = entry.file.suffix.lower() != ".json" and key not in properties.NAMES
        flat |= entry.value if is_section and isinstance(entry.value, dict) else {key: entry}
    return flat
