"""The transformation rules language: reading it, and writing it from a project's design."""

from airflow_redcap_etl.formats.redcap.rules.generator import generate_rules
from airflow_redcap_etl.formats.redcap.rules.parser import (
    FieldRule,
    RowsType,
    Rules,
    TableRule,
    parse_rules,
)

__all__ = ["FieldRule", "RowsType", "Rules", "TableRule", "generate_rules", "parse_rules"]
