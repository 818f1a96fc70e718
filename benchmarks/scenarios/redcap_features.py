"""Suffix rules, & rules and label views."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.measure import Result
from benchmarks.redcap import Race, generated_rules, served

ROOT = "TABLE,main,main_id,ROOT"


def run(bench: Bench) -> Iterator[Result]:
    for name, race in races(bench, needs_peer=True):
        result = race.run()
        yield replace(result, case=f"{name}, {result.case}")


def races(bench: Bench, needs_peer: bool) -> Iterator[tuple[str, Race]]:
    for kind in bench.destinations("postgresql"):
        with served(bench, "classic", needs_peer=needs_peer) as project:
            lines = generated_rules(bench, project)
            yield "suffix rules", Race(bench, project, kind, rules=_by_suffix(lines))
            # REDCap-ETL's views lose the labels of upper-case codes, which these fields have.
            rules = "\n".join(line for line in lines if not line.startswith("FIELD,code_"))
            race = Race(bench, project, kind, rules=rules, properties={"label_views": True})
            yield "label views", race
        with served(bench, "longitudinal", needs_peer=needs_peer) as project:
            rules = _all_rows_together(generated_rules(bench, project))
            yield "& rules", Race(bench, project, kind, rules=rules)


def _by_suffix(lines: list[str]) -> str:
    """The stand-in numbers its fields, so each kind of field makes a table with a row for each."""
    numbers = defaultdict(list)
    for line in lines:
        if found := re.fullmatch(r"FIELD,([a-z0-9]+)(_\d+),(.*)", line):
            numbers[found[1], found[3]].append(found[2])
    tables = (
        f"TABLE,{stem}_rows,main,{';'.join(suffixes)}\nFIELD,{stem},{type_},{stem}_value"
        for (stem, type_), suffixes in numbers.items()
    )
    return "\n".join([ROOT, "FIELD,redcap_data_access_group,string", *tables])


def _all_rows_together(lines: list[str]) -> str:
    """A table for each form, whether its rows are of events or repeats."""
    rows_types = "EVENTS & REPEATING_EVENTS & REPEATING_INSTRUMENTS"
    return "\n".join(re.sub(r",(REPEATING_\w+|EVENTS)$", f",{rows_types}", line) for line in lines)
