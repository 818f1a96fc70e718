"""Turns the settings that REDCap-ETL's External Module stores into configs and schedules.

The settings hold tokens and passwords, so no problem quotes a value.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_redcap_etl.core.errors import ConfigError, Problem
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.redcap.config import properties
from airflow_redcap_etl.formats.redcap.config.external_module import plain_name

_DAYS = ("Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_SPACE = re.compile(r"\s*")
_HOW = 'The manual\'s page "Move in from the External Module" has the query to run.'
# What a server's settings put into each config that it runs.
_FROM_SERVER = {
    "dbSsl": "db_ssl",
    "dbSslVerify": "db_ssl_verify",
    "caCertFile": "ca_cert_file",
    "emailFromAddress": "email_from_address",
}
_MAIL_SWITCHES = {"enableErrorEmail": "email_errors", "enableSummaryEmail": "email_summary"}
_NOT_KEPT = ("cron_job", "log_file")  # which describe one run on the module's own server


@dataclass(frozen=True)
class ModuleConfig:
    """A config to write. Its id is the one that a run started by the module has."""

    id: str
    content: dict[str, Any]
    schedule: str | None

    @property
    def file_name(self) -> str:
        return f"{self.id}.json"


def read_module_settings(file: Path, problems: list[Problem]) -> list[ModuleConfig]:
    """Return the configs, and add to the problems whatever is not carried over."""
    reader = _Reader(file, problems)
    for line, value in _json_values(file):
        reader.collect(value, line)
    if not reader.tasks and not reader.workflows:
        raise ConfigError(Problem("This holds none of the module's configurations.", _HOW, file))
    return reader.configs()


def _json_values(file: Path) -> Iterator[tuple[int, Any]]:
    """Yield each of the JSON values that follow one another in the file, with its line."""
    text, decoder, position, line = read_text(file), json.JSONDecoder(), 0, 1
    while (gap := _SPACE.match(text, position)) and gap.end() < len(text):
        try:
            value, end = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            place = getattr(error, "lineno", line)
            raise ConfigError(Problem("The JSON is not valid.", _HOW, file, place)) from None
        yield line + gap[0].count("\n"), value
        position, line = end, line + text.count("\n", position, end)


class _Reader:
    def __init__(self, file: Path, problems: list[Problem]) -> None:
        self.file, self.problems = file, problems
        self.tasks: dict[str, tuple[int, dict[str, Any]]] = {}  # with their lines, by id
        self.workflows: dict[str, tuple[int, dict[str, Any]]] = {}  # likewise, by name
        self.servers: dict[str, dict[str, Any]] = {}

    def warn(self, line: int, name: str, cause: str, fix: str) -> None:
        self.problems.append(Problem(cause, fix, self.file, line, name, is_warning=True))

    def collect(self, value: Any, line: int, project: Any = None) -> None:
        """Keep each task, workflow and server in a value, which may be a list or a table's row."""
        if isinstance(value, list):
            for each in value:
                self.collect(each, line)
        elif not isinstance(value, dict):
            return
        elif "properties" in value and "name" in value:
            self._add_task(value, line, project)
        elif "workflows" in value:
            self.workflows |= {n: (line, _map(w)) for n, w in _map(value["workflows"]).items()}
        elif "etlCommand" in value:
            self.servers[str(value.get("name"))] = value
        elif isinstance(stored := value.get("value"), dict):
            self.collect(stored, line, value.get("project_id"))
        elif isinstance(stored, str) and stored.lstrip().startswith("{"):
            try:
                self.collect(json.loads(stored), line, value.get("project_id"))
            except ValueError:
                problem = Problem("This row's value is not valid JSON.", _HOW, self.file, line)
                raise ConfigError(problem) from None
        else:
            for each in value.values():
                self.collect(each, line)

    def _add_task(self, stored: dict[str, Any], line: int, project: Any) -> None:
        own = stored.get("projectId") or _map(stored["properties"]).get("project_id")
        id = _task_id(project or own, stored["name"])
        if project and own and str(project) != str(own):  # the module would drop its token too
            cause = f"It is a copy that still has the token of project {own}, so it is left out."
            self.warn(line, id, cause, "Give it a token in the module first, if it is wanted.")
        elif id in self.tasks:
            cause = "Two configurations of one project have this name."
            raise ConfigError(Problem(cause, "Remove one.", self.file, line, id))
        else:
            self.tasks[id] = line, stored | {"projectId": project or own}

    def configs(self) -> list[ModuleConfig]:
        tasks = {id: task for id in self.tasks if (task := self._task(id))}
        workflows = (self._workflow(name, tasks) for name in self.workflows)
        return [*tasks.values(), *filter(None, workflows)]

    def _task(self, id: str) -> ModuleConfig | None:
        line, stored = self.tasks[id]
        given = _map(stored["properties"])
        content = _known(given) | {"config_name": str(stored["name"])}
        if stored["projectId"]:
            content["project_id"] = str(stored["projectId"])
        if "label_views" not in given:  # as the module reads one that is older than label fields
            content |= {"label_views": True, "label_field_suffix": ""}
        if given.get("db_host") and given.get("db_name"):
            content["db_connection"] = _connection_string(given)
        elif re.search(r"^\w+::|:$", str(content.get("db_connection"))):
            del content["db_connection"]  # the module joins the parts even if they are blank
        needed = {"data_source_api_token": "API token", "db_connection": "database"}
        if missing := [words for key, words in needed.items() if key not in content]:
            cause = f"It has no {' and no '.join(missing)}, so it is left out."
            self.warn(line, id, cause, "Complete it in the module first, if it is wanted.")
            return None
        content = self._with_mail(content | self._from_server(given), line, id)
        return ModuleConfig(id, content, self._schedule(given, line, id))

    def _workflow(self, name: str, configs: dict[str, ModuleConfig]) -> ModuleConfig | None:
        (line, stored), id = self.workflows[name], plain_name(f"workflow_{name}")
        if _map(stored.get("metadata")).get("workflowStatus") == "Removed":
            return None
        tasks = {}
        for task in map(_map, _map(stored.get("tasks")).values()):
            config = configs.get(_task_id(task.get("projectId"), task.get("projectEtlConfig")))
            if not config:
                cause = f"Its task '{task.get('taskName')}' has no usable configuration here, so"
                fix = "Complete it in the module first, or add that configuration to this file."
                self.warn(line, id, f"{cause} the workflow is left out.", fix)
                return None
            tasks[str(task.get("taskName") or config.id)] = {"task_config_file": config.file_name}
        cron = _map(stored.get("cron"))
        # The module drops every global property that PHP takes for empty, false included.
        given = {k: v for k, v in _map(stored.get("globalProperties")).items() if v and v != "0"}
        shared = _known(given) | self._from_server(cron) | {"workflow_name": name}
        content = {
            "workflow": {"global_properties": self._with_mail(shared, line, id), "tasks": tasks}
        }
        return ModuleConfig(id, content, self._schedule(cron, line, id))

    def _server(self, cron: dict[str, Any]) -> dict[str, Any]:
        return self.servers.get(str(cron.get("cron_server")), {})

    def _from_server(self, cron: dict[str, Any]) -> dict[str, Any]:
        server = self._server(cron)
        found = {name: server[key] for key, name in _FROM_SERVER.items() if key in server}
        off = {name: False for key, name in _MAIL_SWITCHES.items() if not server.get(key, True)}
        return _known(found) | off

    def _with_mail(self, content: dict[str, Any], line: int, id: str) -> dict[str, Any]:
        """Put commas between the recipients, and give mail the sender that it must have."""
        if not (recipients := str(content.get("email_to_list", "")).replace(",", " ").split()):
            return content
        content = content | {"email_to_list": ", ".join(recipients)}
        is_on = any(content.get(name) for name in _MAIL_SWITCHES.values())
        if is_on and "email_from_address" not in content:
            cause = "No server here gives its mail a sender, so its first recipient is used."
            self.warn(line, id, cause, "Correct email_from_address in its config.")
            content["email_from_address"] = recipients[0]
        return content

    def _schedule(self, cron: dict[str, Any], line: int, id: str) -> str | None:
        """Return the cron form of the module's schedule, which has an hour for each weekday."""
        stored = _map(cron.get("cron_schedule"))
        texts = {day: str(stored.get(str(day))).strip() for day in range(len(_DAYS))}
        hours = {day: int(t) for day, t in texts.items() if re.fullmatch("[01]?[0-9]|2[0-3]", t)}
        if not hours:
            return None
        server = self._server(cron)
        if False in (server.get("isActive"), server.get("allowCronRun")):
            cause = "Its server runs no schedules, so its own is not carried over."
            self.warn(line, id, cause, "Give it a schedule, if it is to run.")
            return None
        [(usual, _)] = Counter(hours.values()).most_common(1)
        if odd := [f"{_DAYS[day]} at {hour}:00" for day, hour in hours.items() if hour != usual]:
            cause = (
                f"A DAG has one schedule, so what ran on {', '.join(odd)} now runs at {usual}:00."
            )
            self.warn(line, id, cause, "Correct the schedule if that does not suit.")
        return f"0 {usual} * * {'*' if len(hours) == len(_DAYS) else ','.join(map(str, hours))}"


def _task_id(project: Any, name: Any) -> str:
    return plain_name(f"project_{project}_{name}" if project else str(name))


def _map(value: Any) -> dict[str, Any]:
    """Return a PHP array as a map. PHP writes it as a list until one of its items is removed."""
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def _known(given: dict[str, Any]) -> dict[str, Any]:
    """Return REDCap-ETL's own properties, without blanks that only mean the default."""
    known: dict[str, Any] = {}
    for key, value in given.items():
        if key not in properties.PARSERS or key in _NOT_KEPT or value is None:
            continue
        if key in properties.MAY_BE_LISTS and isinstance(value, str) and value.strip():
            known[key] = re.split(r"\r\n|\n|\r", value)
        elif str(value).strip() or key in properties.BLANK_MEANS:
            known[key] = value
    return known


def _connection_string(given: dict[str, Any]) -> str:
    """Join the parts anew, as the module does whenever it reads a configuration."""
    kind = given.get("db_type") or "MySQL"
    keys = ["db_host", "db_username", "db_password", "db_name"]
    keys += ["db_schema", "db_port"] if kind == "PostgreSQL" else ["db_port"]
    parts = [re.sub(r"[\\:]", r"\\\g<0>", str(given.get(key) or "").strip()) for key in keys]
    while not parts[-1]:
        parts.pop()
    return ":".join([str(kind), *parts])
