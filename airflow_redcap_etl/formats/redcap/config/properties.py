"""Every property's name, and how its text becomes a value."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME
from airflow_redcap_etl.core.errors import EtlError, suggestion
from airflow_redcap_etl.core.urls import connection_id, local_path
from airflow_redcap_etl.core.values import parse_boolean, time_zone
from airflow_redcap_etl.databases.schema import StandardType
from airflow_redcap_etl.formats.redcap.config.pcre import compile_pcre
from airflow_redcap_etl.formats.redcap.declared import Column

_COLUMN_TYPES: dict[str, StandardType] = {
    "int": "int",
    "float": "float",
    "string": "text",
    "char": "char",
    "varchar": "varchar",
    "date": "date",
    "datetime": "datetime",
}
_ADDRESS = re.compile(r"[^\s@<>,;]+@[^\s@<>,;]+|[^\n@<>]*<[^\s@<>,;]+@[^\s@<>,;]+>")


def _word(text: str) -> str:
    if not re.fullmatch(r"\w+", text, re.ASCII):
        raise EtlError("This is not a plain name.", "Use only letters, digits and underscores.")
    return text


def _one_line(text: str) -> str:
    if "\n" in text or "\r" in text:
        raise EtlError("This value spans lines.", "Put it on one, and check its closing quote.")
    return text


def _whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,9}", text) or int(text) < least:
            raise EtlError(f"This is not a whole number of {least} or more.", "Use digits only.")
        return int(text)

    return parse


def _any_type(text: str) -> Column:
    match = re.fullmatch(r"(\w+)(?: *\(([0-9]{1,9})\))?", text)
    if not match or match[1] not in _COLUMN_TYPES:
        fix = "Use int, float, string, char(n), varchar(n), date or datetime."
        raise EtlError("This is not a column type.", fix)
    return Column("", _COLUMN_TYPES[match[1]], int(match[2]) if match[2] else None)


def _sized_type(text: str) -> Column:
    column = _any_type(text)
    if column.type in ("char", "varchar") and not column.size:
        raise EtlError("This type needs a size.", f'Write it like "{column.type}(255)".')
    return column


def _email_address(text: str) -> str:
    if not _ADDRESS.fullmatch(text):
        raise EtlError("This is not an e-mail address.", "Write name@host; separate with commas.")
    return text


def _email_addresses(text: str) -> tuple[str, ...]:
    return tuple(_email_address(part.strip()) for part in text.split(",") if part.strip())


def _path_to_write(text: str) -> str:
    return local_path(_one_line(text))


def _api_url(text: str) -> str:
    if text.startswith(AIRFLOW_SCHEME):
        return AIRFLOW_SCHEME + connection_id(text)
    try:
        url = urlsplit(text)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", text):
        fix = "Write it like https://redcap.example.org/api/, or as airflow://<conn_id>."
        raise EtlError("This is not a web address.", fix)
    return text


def _token(text: str) -> str:
    if not re.fullmatch("[0-9A-Fa-f]{32}", text):
        cause = f"A token is 32 hexadecimal digits, and these {len(text)} characters are not."
        raise EtlError(cause, "Copy it again from the project's API page.")
    return text


def _rules_source(text: str) -> str:
    if text not in ("1", "2", "3"):
        raise EtlError("This is not a source of rules.", RULES_SOURCES)
    return text


RULES_SOURCES = "Use 1 (transform_rules_text), 2 (transform_rules_file) or 3 (generated)."
AUTOGEN_FLAGS = (
    "autogen_include_survey_fields",
    "autogen_include_dag_fields",
    "autogen_include_complete_fields",
    "autogen_include_file_fields",
    "autogen_remove_notes_fields",
    "autogen_remove_identifier_fields",
)
# Each fills the TaskConfig field of its own name.
DIRECT: dict[str, Callable[[str], Any]] = {
    "batch_size": _whole_number(1),
    "calc_field_ignore_pattern": compile_pcre,
    "config_name": _one_line,
    "create_lookup_table": parse_boolean,
    "cron_job": parse_boolean,
    "db_event_log_table": _one_line,
    "db_foreign_keys": parse_boolean,
    "db_log_table": _one_line,
    "db_logging": parse_boolean,
    "db_primary_keys": parse_boolean,
    "email_errors": parse_boolean,
    "email_from_address": _email_address,
    "email_subject": _one_line,
    "email_summary": parse_boolean,
    "email_to_list": _email_addresses,
    "extract_filter_logic": str,
    "extracted_record_count_check": parse_boolean,
    "generated_label_type": lambda text: Column("", _any_type(text).type),
    "generated_name_type": _sized_type,
    "generated_record_id_type": _sized_type,
    "generated_suffix_type": _sized_type,
    "ignore_empty_incomplete_forms": parse_boolean,
    "label_field_suffix": _word,
    "label_view_suffix": _word,
    "label_views": parse_boolean,
    "lookup_table_name": _one_line,
    "print_logging": parse_boolean,
    "redcap_metadata_table": _one_line,
    "redcap_project_info_table": _one_line,
    "table_prefix": _word,
    "time_limit": _whole_number(0),
    "timezone": lambda text: time_zone(text).key,
}
PARSERS: dict[str, Callable[[str], Any]] = {
    **DIRECT,
    **dict.fromkeys(AUTOGEN_FLAGS, parse_boolean),
    "autogen_combine_non_repeating_fields": parse_boolean,
    "autogen_non_repeating_fields_table": _word,
    "ca_cert_file": _one_line,
    "config_owner": _one_line,
    "data_source_api_token": _token,
    "db_connection": _one_line,
    "db_ssl": parse_boolean,
    "db_ssl_verify": parse_boolean,
    "log_file": _path_to_write,
    "post_processing_sql": str,
    "post_processing_sql_file": _one_line,
    "pre_processing_sql": str,
    "pre_processing_sql_file": _one_line,
    "project_id": _one_line,
    "redcap_api_url": _api_url,
    "ssl_verify": parse_boolean,
    "transform_rules_check": str,
    "transform_rules_file": _one_line,
    "transform_rules_source": _rules_source,
    "transform_rules_text": str,
}
WORKFLOW_ONLY = {
    "workflow_name": "Put it among a workflow's global properties, or remove it.",
    "task_config": "Put it in one of the workflow's own tasks; includes do not nest.",
    "task_config_file": "Put it in one of the workflow's own tasks; includes do not nest.",
}
NAMES = (*PARSERS, *WORKFLOW_ONLY)
WITHOUT_EFFECT = ("generated_instance_type", "generated_key_type")  # REDCap-ETL never reads them
# REDCap's External Module writes these for its own use.
OF_EXTERNAL_MODULE = ("config_api_token", "data_export_right", "data_target", "db_schema")
# These keep data out of a load, so one that was meant and is not understood is an error.
SAFEGUARDS = (
    "extract_filter_logic",
    "autogen_remove_identifier_fields",
    "autogen_remove_notes_fields",
)
MAY_BE_LISTS = ("transform_rules_text", "pre_processing_sql", "post_processing_sql")
# For any other property, a blank means the default.
BLANK_MEANS = {"label_field_suffix": "", "extracted_record_count_check": False}


@lru_cache(maxsize=2048)
def safeguard_like(key: str) -> str | None:
    """Return the safeguard that a key spells or misspells, if there is one."""
    if key.startswith("#"):
        return None
    close = get_close_matches(key.lower()[:64], NAMES, n=1, cutoff=0.7)
    return close[0] if close and close[0] in SAFEGUARDS else None


@lru_cache(maxsize=2048)  # a global property is looked at once per task
def nearest(key: str) -> str:
    """Return a remedy that names the property most like this key, or a blank if none is."""
    return suggestion(key[:64], NAMES)
