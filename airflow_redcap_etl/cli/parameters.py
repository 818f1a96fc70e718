"""The arguments and options that several commands share, and how the help shows them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

UNCHECKED_PATH = click.Path(readable=False, path_type=Path)  # it may be a process's id


class _DescribedArgument(click.Argument):
    """An argument that the help explains. Click's own has no help before release 8.5."""

    help: str

    def __init__(self, names: Sequence[str], help: str, **settings: Any) -> None:
        super().__init__(names, **settings)
        self.help = help

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return self.human_readable_name, self.help


class OrderedGroup(click.Group):
    """Lists its commands in the order in which they were added."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


argument = partial(click.argument, cls=_DescribedArgument)
config_argument = argument(
    "config", type=UNCHECKED_PATH, help="A config's path, or a process's id."
)
_path_argument = partial(
    argument,
    "path",
    type=UNCHECKED_PATH,
    help="A config's path, a process's id, a folder of configs, or a redcap-etl.yaml.",
)
path_argument = _path_argument()
optional_path_argument = _path_argument(required=False)
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a setting for this command alone, such as retries=0. For one of the config's"
    " own properties, write overrides.KEY=VALUE.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
