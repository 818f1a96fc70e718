"""A small part of REDCap's logic: ``[field] > 5`` or ``[box(2)] = '1'``, joined by and/or."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_redcap_etl.demo.messages import Refused
from airflow_redcap_etl.demo.project import checkbox_column

OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
COMPARISON = re.compile(
    r"\s*\[(?P<field>\w+)(?:\((?P<code>[^)]+)\))?\]"
    rf"\s*(?P<operator>{'|'.join(OPERATORS)})\s*"
    r"""(?P<value>'[^']*'|"[^"]*"|-?[\d.]+)\s*(?:(?P<joint>and|or)\b(?=.)|$)""",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Comparison:
    column: str
    operator: str
    value: str

    def holds(self, row: Mapping[str, str]) -> bool:
        cell, compare = row.get(self.column, ""), OPERATORS[self.operator]
        try:
            return compare(float(cell), float(self.value))
        except ValueError:
            is_ordering = compare not in (operator.eq, operator.ne)
            return compare(cell, self.value) and not (is_ordering and cell == "")


def parse(logic: str, columns: set[str]) -> Callable[[Mapping[str, str]], bool]:
    alternatives: list[list[Comparison]] = [[]]
    position = 0
    while position < len(logic):
        match = COMPARISON.match(logic, position)
        if not match:
            raise Refused("This server only knows comparisons joined by 'and' and 'or'")
        column = checkbox_column(match["field"], match["code"]) if match["code"] else match["field"]
        if column not in columns:
            raise Refused(f"The filter logic names an unknown field: {column}")
        value = match["value"][1:-1] if match["value"][0] in "'\"" else match["value"]
        alternatives[-1].append(Comparison(column, match["operator"], value))
        if (match["joint"] or "").lower() == "or":
            alternatives.append([])
        position = match.end()
    return lambda row: any(all(test.holds(row) for test in tests) for tests in alternatives)
