"""The configs that a crontab runs, and when. Its lines may hold passwords, so none is quoted."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import NamedTuple

from airflow_redcap_etl.catalog.formats import FORMATS
from airflow_redcap_etl.core.errors import Problem
from airflow_redcap_etl.files import read_text

_VARIABLE = re.compile(r"""(\w+)\s*=\s*(['"]?)(.*)\2""")
_JOB = re.compile(r"(@\w+|(?:\S+\s+){4}\S+)\s+(.+)")
_SAME_AS = {"@midnight": "@daily", "@annually": "@yearly"}


class CronJob(NamedTuple):
    config: Path
    schedule: str
    timezone: str | None
    line: int


def read_crontab(file: Path, problems: list[Problem]) -> Iterator[CronJob]:
    variables = {"HOME": str(Path.home())}
    for number, line in enumerate(map(str.strip, read_text(file).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if variable := _VARIABLE.fullmatch(line):
            variables[variable[1]] = variable[3]
            continue
        job = _JOB.fullmatch(line)
        configs = list(_configs(job[2], variables)) if job else []
        note = None
        if not job or not configs:
            note = (
                "This line names no config that exists here.",
                "If a script runs one, schedule it by hand.",
            )
        elif job[1] == "@reboot":
            note = "Airflow has no schedule like @reboot.", "Trigger that DAG yourself."
        else:
            schedule = _SAME_AS.get(job[1], " ".join(job[1].split()))
            yield from (
                CronJob(each, schedule, variables.get("CRON_TZ"), number) for each in configs
            )
            if len(configs) > 1:
                note = (
                    "These configs ran in turn, and now start together.",
                    "If order matters, chain their EtlTaskGroups.",
                )
        if note:
            problems.append(Problem(*note, file, number, is_warning=True))


def _configs(command: str, variables: dict[str, str]) -> Iterator[Path]:
    command = re.split(r"(?<!\\)%", command)[0]  # the rest is cron's standard input
    yield from dict.fromkeys(_walk(Template(command).safe_substitute(variables), variables["HOME"]))


def _walk(command: str, home: str) -> Iterator[Path]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:
        return
    folder = Path(home)  # where cron starts
    for before, word in zip(["", *words], words, strict=False):
        path = folder / re.sub(r"^~(?=/|$)", lambda _: home, word)
        if before == "cd":
            folder = path
        elif os.path.isfile(path):  # noqa: PTH113 (never raises, whatever the word)
            if ">" not in before and any(each.recognises(path) for each in FORMATS):
                yield path.parent.resolve() / path.name
        elif re.fullmatch("-l?c", before) and " " in word:  # sh -c '...'
            yield from _walk(f"cd {shlex.quote(str(folder))}; {word}", home)


def united(first: str, second: str) -> str | None:
    """One schedule that fires when either does, if cron can say so."""
    fields = list(zip(first.split(), second.split(), strict=False))
    differing = [index for index, (a, b) in enumerate(fields) if a != b]
    if not differing:
        return first
    if (
        len(fields) != 5
        or len(differing) > 1
        or any("*" in field for field in fields[differing[0]])
    ):
        return None
    return " ".join(a if a == b else f"{a},{b}" for a, b in fields)
