"""One task's properties, checked alone and against each other."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME, Address, RedcapEndpoint, Tls
from airflow_redcap_etl.core.errors import EtlError, Problem
from airflow_redcap_etl.core.urls import is_url
from airflow_redcap_etl.core.values import parse_boolean
from airflow_redcap_etl.formats.redcap.config import properties
from airflow_redcap_etl.formats.redcap.config.destination import parse_destination
from airflow_redcap_etl.formats.redcap.config.entries import Entries, Entry
from airflow_redcap_etl.formats.redcap.config.model import Autogen, TaskConfig, TextSource

_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")
_ON_UNLESS_FALSE = (
    "db_ssl",
    "db_logging",
    "print_logging",
    "ssl_verify",
    "db_primary_keys",
    "db_foreign_keys",
)
_HEED_NUMBERS = (
    "ssl_verify",
    "db_primary_keys",
    "db_foreign_keys",
    "create_lookup_table",
    "extracted_record_count_check",
)


def read_task(
    task: Entry, number: int, entries: Entries, problems: list[Problem]
) -> TaskConfig | None:
    """Read the task that ``task`` names. The result is usable only if no error was added."""
    return _TaskReader(task, entries, problems).read(number)


class _TaskReader:
    def __init__(self, task: Entry, entries: Entries, problems: list[Problem]) -> None:
        self.task, self.entries, self.problems = task, entries, problems
        self.base = task.file.parent  # even for paths written in an included file
        self.values: dict[str, Any] = {}
        self.invalid: set[str] = set()
        for key, entry in entries.items():
            try:
                self._parse(entry)
            except EtlError as error:
                self.invalid.add(key)
                problems.append(entry.problem(str(error)))

    def _parse(self, entry: Entry) -> None:
        key = entry.key
        if key in properties.WORKFLOW_ONLY:
            raise EtlError("This property cannot be used here.", properties.WORKFLOW_ONLY[key])
        if key in properties.OF_EXTERNAL_MODULE and entry.line is not None:
            return
        if key not in properties.PARSERS:
            self.problems.append(_unknown(entry, self.entries))
            return
        if entry.unset_variables and key in properties.SAFEGUARDS:
            raise EtlError(
                f"The environment variable {entry.unset_variables[0]} is not set, and a blank"
                " here could load data that is meant to be left out.",
                "Set it.",
            )
        if not isinstance(entry.value, str) or (
            entry.form == "lines" and key not in properties.MAY_BE_LISTS
        ):
            raise EtlError("This is a list or a map.", "Give one value.")
        if _NOT_TEXT.search(entry.value):
            raise EtlError("This holds a \\u escape that is not a character.", "Remove it.")
        parse, text = properties.PARSERS[key], entry.value.strip()
        if parse is parse_boolean and (text or entry.form == "off"):
            self.values[key] = flag = parse(text or "off")
            if flag != _flag_in_original(entry, text):
                cause = (
                    f"This is {'on' if flag else 'off'}, though REDCap-ETL would not read it so."
                )
                fix = f'Write "{int(flag)}", in quotes, to mean the same in both.'
                self.problems.append(entry.warning(cause, fix))
        elif text:
            self.values[key] = parse(text)
        elif key in properties.BLANK_MEANS:
            self.values[key] = properties.BLANK_MEANS[key]
        elif key.startswith("generated_"):
            raise EtlError("The type is blank.", "Give one, or remove the property.")

    def read(self, number: int) -> TaskConfig | None:
        pre_sql, post_sql = self._sql("pre_processing_sql"), self._sql("post_processing_sql")
        has_sql = bool(pre_sql or post_sql)
        endpoint = self._endpoint(has_sql)
        rules = self._rules() if endpoint else None
        autogen = self._autogen()
        destination = self._destination(has_sql)
        self._check_combinations()
        if destination is None:
            return None
        return TaskConfig(
            name=self.task.key,
            number=number,
            path=self.task.file,
            endpoint=endpoint,
            destination=destination,
            rules=rules,
            autogen=autogen,
            pre_sql=pre_sql,
            post_sql=post_sql,
            log_file=self._path("log_file"),
            filter_entry=self.entries.get("extract_filter_logic"),
            **{key: value for key, value in self.values.items() if key in properties.DIRECT},
        )

    def _is_given(self, key: str) -> bool:
        return bool(self.values.get(key)) or key in self.invalid

    def _require(self, key: str, cause: str, fix: str) -> None:
        if self._is_given(key):
            return
        entry = self.entries.get(key) or replace(self.task, key=key)
        if entry.unset_variables:
            fix = f"Set the environment variable {entry.unset_variables[0]}."
        strays = [name for name in self.entries if name not in properties.NAMES]
        for name in strays:
            if properties.nearest(name) == properties.nearest(key):
                entry, fix = self.entries[name], properties.nearest(key)
        where = f" for task '{self.task.key}'" if self.task.key else ""
        self.problems.append(entry.problem(f"{cause}{where}.", fix))

    def _refuse(self, key: str, cause: str, fix: str) -> None:
        self.problems.append(self.entries[key].problem(cause, fix))

    def _path(self, key: str) -> Path | None:
        return self.base / self.values[key] if key in self.values else None

    def _inline(self, key: str) -> TextSource | None:
        if key not in self.values:
            return None
        entry = self.entries[key]
        place = entry.file if entry.line else Path(f"overrides.{key}")  # it is not in the config
        return TextSource(place, key, entry.line or 1, str(entry.value))

    def _file(self, key: str) -> TextSource | None:
        path = self._path(key)
        return TextSource(path, key) if path else None

    def _sql(self, key: str) -> tuple[TextSource, ...]:
        return tuple(filter(None, (self._inline(key), self._file(key + "_file"))))

    def _endpoint(self, has_sql: bool) -> RedcapEndpoint | None:
        url_key, token_key = "redcap_api_url", "data_source_api_token"
        url = self.values.get(url_key, "")
        needed = [url_key] if url.startswith(AIRFLOW_SCHEME) else [url_key, token_key]
        missing = [key for key in needed if not self._is_given(key)]
        # A forgotten environment variable must not turn a load into a task that only runs SQL.
        by_accident = any(self.entries[k].unset_variables for k in missing if k in self.entries)
        if has_sql and missing and not by_accident:
            if len(missing) == 1 and "transform_rules_source" in self.values:
                cause = f"With no {missing[0]}, this task only runs its SQL and loads nothing."
                self.problems.append(self.task.warning(cause, "Set it, if it should load."))
            return None
        self._require(url_key, "No REDCap API URL was specified", f"Set {url_key}.")
        if token_key in needed:
            self._require(token_key, "No API token was found", f"Set {token_key}.")
        verify = self.values.get("ssl_verify", True)
        return RedcapEndpoint(
            url, self.values.get(token_key, ""), verify, self._path("ca_cert_file")
        )

    def _rules(self) -> TextSource | None:
        key, cause = "transform_rules_source", "No transformation rules were specified"
        self._require(key, cause, properties.RULES_SOURCES)
        match self.values.get(key):
            case "1":
                self._require("transform_rules_text", cause, f"Write them, or change {key}.")
                return self._inline("transform_rules_text")
            case "2":
                self._require("transform_rules_file", cause, f"Name their file, or change {key}.")
                return self._file("transform_rules_file")
        return None

    def _autogen(self) -> Autogen:
        if self.values.get("transform_rules_source") != "3":
            return Autogen()
        table = None
        if self.values.get("autogen_combine_non_repeating_fields"):
            key = "autogen_non_repeating_fields_table"
            self._require(key, "The combined table has no name", f"Set {key}.")
            table = self.values.get(key)
        flags = {
            key.removeprefix("autogen_"): self.values.get(key, False)
            for key in properties.AUTOGEN_FLAGS
        }
        return Autogen(**flags, non_repeating_fields_table=table)

    def _destination(self, has_sql: bool) -> Address | None:
        key = "db_connection"
        self._require(key, "No database connection was specified", f"Set {key}.")
        if key not in self.values:
            return None
        try:
            address = parse_destination(self.values[key], self.base)
        except EtlError as error:
            self.problems.append(self.entries[key].problem(str(error)))
            return None
        if (files := {"csv": "CSV", "parquet": "Parquet"}.get(address.kind)) and has_sql:
            self._refuse(
                key, f"SQL cannot run on {files} files.", "Remove the SQL, or use a database."
            )
        if files or address.kind == "sqlite":
            for name in self.entries[key].unset_variables:
                cause = f"The environment variable {name} is not set, so this is another path."
                self._refuse(key, cause, "Set it.")
            return address
        verify = self.values.get("db_ssl_verify", False)
        if not self.values.get("db_ssl", verify or not is_url(self.values[key])):
            if verify:
                cause = "This has no effect while db_ssl is off."
                self.problems.append(self.entries["db_ssl_verify"].warning(cause, "Turn that on."))
            return address
        return replace(address, tls=Tls(True, verify, self._path("ca_cert_file")))

    def _check_combinations(self) -> None:
        values = self.values
        if values.get("db_ssl_verify"):
            cause = "db_ssl_verify needs a certificate authority, and none is named"
            self._require("ca_cert_file", cause, "Set ca_cert_file.")
        wants_foreign_keys = values.get("db_foreign_keys", "db_foreign_keys" not in self.invalid)
        if wants_foreign_keys and not values.get("db_primary_keys", True):
            cause = "Foreign keys need primary keys."
            self._refuse("db_primary_keys", cause, "Turn this on, or db_foreign_keys off.")
        if values.get("email_errors") or values.get("email_summary"):
            for key in ("email_from_address", "email_to_list"):
                self._require(key, "E-mail is turned on, but an address is missing", f"Set {key}.")


def _unknown(entry: Entry, entries: Entries) -> Problem:
    if entry.key in properties.WITHOUT_EFFECT:
        return entry.warning("This has no effect, here or in REDCap-ETL.", "Remove it.")
    fix = properties.nearest(entry.key) or "Remove it."
    if entry.line is None:  # an override is written for us alone, so it can only be a mistake
        return entry.problem("There is no such property.", fix)
    if (meant := properties.safeguard_like(entry.key)) and meant not in entries:
        cause = "There is no such property, and ignoring it could load data that it leaves out."
        return entry.problem(cause, f"Did you mean '{meant}'?")
    return entry.warning("There is no such property, so it is ignored.", fix)


def _flag_in_original(entry: Entry, text: str) -> bool:
    """Read a flag as REDCap-ETL does: it knows few spellings, and takes a bare false as blank."""
    if entry.line is None or entry.key == "cron_job":
        return parse_boolean(text or "off")
    if entry.key.startswith("autogen_"):
        return text.lower() not in ("", "0", "false")
    if entry.form == "number" and entry.key not in _HEED_NUMBERS:
        text = ""
    if entry.key in _ON_UNLESS_FALSE:
        return text.lower() not in ("0", "false")
    return text.lower() in ("1", "true")
