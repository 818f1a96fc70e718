"""Checks ``extract_filter_logic``. REDCap does not: a mistake there selects everyone or no one."""

from airflow_redcap_etl.core.errors import Problem
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.logic import LogicSyntaxError, find_mistakes, parse_logic
from airflow_redcap_etl.formats.redcap.logic.checks import ReadGroups
from airflow_redcap_etl.formats.redcap.logic.parser import with_plain_spaces
from airflow_redcap_etl.formats.redcap.logic.syntax import Variable, walk
from airflow_redcap_etl.formats.redcap.project import Project


def filter_to_send(task: TaskConfig) -> str:
    return with_plain_spaces(task.extract_filter_logic or "")


def filter_problems(
    task: TaskConfig, project: Project | None = None, read_groups: ReadGroups = lambda: None
) -> list[Problem]:
    """Return the filter's mistakes. Without the project, only its language is checked."""
    if not (task.endpoint and task.filter_entry and task.extract_filter_logic):
        return []
    problem = task.filter_entry.problem
    try:
        tree = parse_logic(task.extract_filter_logic)
    except LogicSyntaxError as error:
        return [problem(str(error))]
    if tree is None or not any(isinstance(node, Variable) for node in walk(tree)):
        cause = "The filter names no field, so REDCap would export every record."
        return [problem(cause, "Write a condition such as [consent] = '1', or remove the filter.")]
    return [problem(text) for text in find_mistakes(tree, project, read_groups)]
