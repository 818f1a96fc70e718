"""The files that ``init`` writes. Configs stay where they are, as their paths are relative."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pendulum
import yaml
from pendulum.tz.local_timezone import get_local_timezone

from airflow_redcap_etl.catalog import discover
from airflow_redcap_etl.catalog.configs import glob_for, locate
from airflow_redcap_etl.catalog.settings_file import FILE_NAME
from airflow_redcap_etl.cli.crontab import CronJob, read_crontab, united
from airflow_redcap_etl.cli.output import complain, say
from airflow_redcap_etl.core.errors import Problem
from airflow_redcap_etl.files import open_private

if TYPE_CHECKING:
    from airflow_redcap_etl.formats.redcap.config.module_settings import ModuleConfig

DAG_FILES = {
    "etl.py": ("One Airflow DAG for each project and config.", "load_dags", ", globals()"),
    "etl_errors.py": (
        "Shows the configs that got no DAG as an import error in Airflow.",
        "report_broken_configs",
        "",
    ),
}
SETTINGS_HEADING = """\
# Projects, schedules and other settings. Paths start at this file, and later entries win.
# For example:
#   projects:
#     heart: {redcap: "airflow://heart", to: "airflow://warehouse", schedule: "0 2 * * *"}
#   processes:
#     "studies/*.ini": {schedule: "0 2 * * *", incremental: true, notify: [data@example.org]}
"""


def scaffold(folder: Path, crontab: Path | None, module: Path | None) -> None:
    from airflow_redcap_etl.formats.redcap.config.module_settings import read_module_settings

    problems: list[Problem] = []
    jobs = _one_per_config(crontab, problems) if crontab else {}
    stored = read_module_settings(module, problems) if module else []
    home = _home_of_configs(folder, module)
    entries: dict[Path, dict[str, Any]] = defaultdict(dict)
    for config, job in jobs.items():
        outermost = min(filter(config.is_relative_to, (home, *(each.parent for each in jobs))))
        settings_file, glob = glob_for(config, outermost)
        zone = job.timezone or _local_zone()
        entries[settings_file][glob] = {"schedule": job.schedule, "timezone": zone}
        mail = {"notify": list(job.notify), "mail_from": job.mail_from}
        entries[settings_file][glob] |= {name: value for name, value in mail.items() if value}
    if stored:
        settings_file, _ = glob_for(home / stored[0].file_name)
        entries[settings_file] |= _write_configs(stored, home)
    for settings_file, processes in (entries or {home / FILE_NAME: {}}).items():
        text = yaml.safe_dump({"processes": processes}, sort_keys=False, allow_unicode=True)
        defaults = f"defaults:\n  timezone: {_local_zone()}\n"
        if not _write_new(settings_file, SETTINGS_HEADING + defaults + text) and processes:
            say(f"Merge this into it:\n{text}")

    dags = folder / "dags"
    roots = sorted({file.parent for file in entries} or {home})
    roots = [root for root in roots if not set(root.parents) & set(roots)]
    paths = [os.path.relpath(r, dags) if r.is_relative_to(folder) else str(r) for r in roots]
    for name, (purpose, function, more) in DAG_FILES.items():
        calls = "".join(f"{function}({path!r}{more})\n" for path in paths)
        text = f'"""{purpose}"""\n\nfrom airflow_redcap_etl import {function}\n\n{calls}'
        _write_new(dags / name, text)

    for problem in problems:
        complain(f"Warning: {problem}")
    if crontab:
        if any(job.notify for job in jobs.values()):
            say("MAILTO became notify, which needs Airflow's SMTP connection or the smtp setting.")
        first = "See to the warnings above, then remove" if problems else "Remove"
        say(f"Schedules carried over: {len(jobs)}. {first} each from cron as you unpause it.")
    if module:
        scheduled = sum(bool(config.schedule) for config in stored)
        say(f"Configs carried over: {len(stored)}, of which {scheduled} with a schedule.")
        say(f"The schedules are in {_local_zone()} time. Set timezone if REDCap's is another.")
        say("The configs hold tokens and passwords, so only you can read them.")
        say(f"Delete {module}, which holds them too.")
    elif not crontab:
        say(f"Configs and projects go in {home}.")
    checks = "".join(f"\n  redcap-etl check {root}" for root in roots)
    say(f"Next:{checks}\n  export AIRFLOW__CORE__DAGS_FOLDER={dags}")


def _write_configs(configs: "list[ModuleConfig]", home: Path) -> dict[str, Any]:
    """Write the External Module's configs, and return their entries for the settings file."""
    entries = {}
    for config in configs:
        path = home / config.file_name
        _write_new(path, json.dumps(config.content, indent=2) + "\n", is_secret=True)
        settings_file, glob = glob_for(path)
        entry: dict[str, Any] = {} if settings_file.parent == home else {"dag_id": config.id}
        if config.schedule:  # it is enabled in so many words, as a workflow may include it too
            entry |= {"schedule": config.schedule, "timezone": _local_zone(), "enabled": True}
        if entry:
            entries[glob] = entry
    return entries


def _home_of_configs(folder: Path, module: Path | None) -> Path:
    """Return the folder itself if it has configs outside ``configs``."""
    usual = folder / "configs"
    if folder.is_dir():
        found = discover(folder)
        paths = [*found.broken, *(process.path for process in found.processes)]
        source = module and locate(module)  # which looks like a config
        if not all(path.is_relative_to(usual) or path == source for path in paths):
            return folder
    return usual


def _one_per_config(crontab: Path, problems: list[Problem]) -> dict[Path, CronJob]:
    jobs: dict[Path, CronJob] = {}
    for job in read_crontab(crontab, problems):
        first = jobs.setdefault(job.config, job)
        first = jobs[job.config] = first._replace(
            notify=tuple(dict.fromkeys(first.notify + job.notify))
        )
        if first.timezone == job.timezone and (schedule := united(first.schedule, job.schedule)):
            jobs[job.config] = first._replace(schedule=schedule)
        else:
            cause = f"A DAG has one schedule, and {job.config.name} has that of line {first.line}."
            fix = "Write one that covers both."
            problems.append(Problem(cause, fix, crontab, job.line, is_warning=True))
    return jobs


def _local_zone() -> str:
    """Cron keeps the machine's time, whereas Airflow's default is UTC."""
    zone = get_local_timezone()
    return zone.name if isinstance(zone, pendulum.Timezone) else "UTC"


def _write_new(path: Path, text: str, is_secret: bool = False) -> bool:
    if os.path.lexists(path):
        say(f"Kept {path} as it is")
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    # Airflow's own user must be able to read what holds no secret.
    with open_private(path, "x") if is_secret else path.open("x", encoding="utf-8") as file:
        file.write(text)
    say(f"Wrote {path}")
    return True
