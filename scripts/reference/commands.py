"""The page on commands, from the help that ``redcap-etl`` prints."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from importlib import import_module
from inspect import cleandoc
from typing import Any

from airflow_redcap_etl.catalog.formats import FORMATS
from airflow_redcap_etl.cli import DONE, FAILED, WRONG_USAGE, app
from airflow_redcap_etl.core.option_names import as_flag
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import RunOptions
from scripts.reference.markdown import document, sentences, table

INTRODUCTION = f"""
# Commands

`redcap-etl --help` lists the commands, and `redcap-etl run --help` explains one.

| Exit status | Meaning |
|---|---|
| {DONE} | The command is done. It may have printed warnings |
| {WRONG_USAGE} | The command line is wrong, and nothing was run |
| {FAILED} | Something failed, `check` found an error, or `verify` or `compare` found a difference |

Many commands share these arguments. All but `init` and `demo` take any [setting](settings.md) by
`--set`.
"""
# What would be read as Markdown, and what a reader would type.
_CODE = re.compile(
    r"(?<![\w-])--[a-z-]+|\w+://[^\s,]*[^\s,.]|[\w.]+=\w+|\b\w+(?:_\w+)+\b|redcap-etl\.yaml"
)
_HEADINGS = ("Argument or option", "Meaning")
_COMMON = 4  # an argument or option of so many commands is described once


def page() -> str:
    commands = dict(_commands(app))
    rows = {
        name: [_row(name, each) for each in sorted(command.params, key=_is_option)]
        for name, command in commands.items()
    }
    uses = Counter(row for each in rows.values() for row in each)
    common = [row for row, count in uses.items() if count >= _COMMON]
    blocks = [INTRODUCTION, table(_HEADINGS, common)]
    for name, command in commands.items():
        own = [row for row in rows[name] if row not in common]
        as_run = [row for row in own if name != "run" and row in rows.get("run", ())]
        blocks += [f"## {name}", f"`{_usage(name, sorted(command.params, key=_is_option))}`"]
        blocks += [" ".join(_paragraphs(name, command))]
        if own := [row for row in own if row not in as_run]:
            blocks += [table(_HEADINGS, own)]
        if as_run:
            blocks += [f"It also takes {', '.join(row[0] for row in as_run)}, as `run` does."]
        if name == "run":
            blocks += ["A format refuses any option that it cannot honour.", _options_by_format()]
    return document(blocks)


def _commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _paragraphs(name: str, command: Any) -> list[str]:
    text = sentences(
        cleandoc(command.help or ""), f"The command '{name}'", "its function's docstring"
    )
    return [_marked_up(" ".join(each.split())) for each in text.split("\n\n")]


def _marked_up(text: str) -> str:
    return _CODE.sub(r"`\g<0>`", text)


def _is_option(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "option")


def _spelling(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.upper()
    if not _is_option(parameter):
        return str(value)
    return ", ".join(parameter.opts) + ("" if parameter.is_flag else f" {value}")


def _usage(name: str, parameters: list[Any]) -> str:
    arguments = (each for each in parameters if not _is_option(each) or each.required)
    words = (_spelling(each) if each.required else f"[{_spelling(each)}]" for each in arguments)
    return " ".join(["redcap-etl", name, *words, "[OPTIONS]"])


def _row(command: str, parameter: Any) -> tuple[str, str]:
    subject = f"'{_spelling(parameter)}' of the command '{command}'"
    text = _marked_up(sentences(parameter.help, subject, "its help="))
    if _is_option(parameter) and parameter.show_default:
        text += f" The default is `{parameter.default}`."
    if parameter.multiple:
        text += " It may be repeated."
    return f"`{_spelling(parameter)}`", text


def _options_by_format() -> str:
    flags = {field.name: as_flag(field.name) for field in fields(RunOptions)}
    offered = {flag for parameter in app.commands["run"].params for flag in parameter.opts}
    rows = []
    for format in FORMATS:
        taken = [flags[option] for option in _process_class(format.name).options]
        rows.append((f"`{format.name}`", ", ".join(f"`{f}`" for f in taken if f in offered)))
    return table(("Format", "Options that it takes"), rows)


def _process_class(format: str) -> type[Process]:
    module = import_module(f"airflow_redcap_etl.formats.{format}.process")
    classes = (each for each in vars(module).values() if isinstance(each, type))
    return next(c for c in classes if issubclass(c, Process) and vars(c).get("format") == format)
