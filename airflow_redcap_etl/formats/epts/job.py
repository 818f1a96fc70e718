"""Holds all that is known of one process file before a database is opened."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.errors import ConfigError, EtlError, suggestion
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.core.urls import parse_database_url
from airflow_redcap_etl.core.values import time_zone
from airflow_redcap_etl.engine.job import Job, NamedLock
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.epts.config.binder import key_of
from airflow_redcap_etl.formats.epts.config.model import (
    Config,
    Connection,
    ConnectionName,
    Item,
    Node,
    Operation,
    Output,
)
from airflow_redcap_etl.formats.epts.config.placeholders import filled
from airflow_redcap_etl.formats.epts.config.templates import beside
from airflow_redcap_etl.formats.epts.settings import EptsSettings

PARAMETER = re.compile(r"@([^\W\d]\w*)")
TIME_PARAMETERS = ("previousCutoff", "newCutoff", "startDate", "endDate")
NO_START = {"previousCutoff": "1900-01-01 00:00:00", "startDate": "1900-01-01"}  # NULL selects none
USUAL_BATCH = 1000  # epts-etl's default, which suits work done row by row
ROWS_PER_COMMIT = 25_000
PARALLEL_TASKS = 4
MERGE_LOCK = "epts merge"
_STEP_NAMES = ("plan", "verify", "delete_source", "update_source")  # which no item's group may have


def unresolved(name: str, known: Iterable[str]) -> EtlError:
    return EtlError(f"@{name} has no value.", suggestion(name, known) or "Add it to params.")


def substitute(text: str, values: Mapping[str, Any]) -> str:
    """Fill in the parameters of a text that is not SQL. A name without a value is left as it is."""

    def value(found: re.Match[str]) -> str:
        return found[0] if values.get(found[1]) is None else str(values[found[1]])

    return PARAMETER.sub(value, text)


@dataclass(frozen=True)
class Pass:
    """An operation that is to run, as one pass over the items."""

    name: str
    operation: Operation
    after: str | None  # the pass that it is the child of
    items: Mapping[str, Item]  # the enabled ones, by their group's name

    @property
    def is_parallel(self) -> bool:
        """Say whether items run side by side. Rows are only deleted in order, children first."""
        operation = self.operation
        return operation.processing_mode == "PARALLEL" and operation.action_type != "DELETE"

    def outputs_of(self, item: Item) -> set[Output]:
        return {self.operation.output_of(item, each) for each in item.destinations}

    def tasks_at_once(self, item: Item) -> int:
        threading = item.threading_mode or self.operation.threading_mode
        if not self.is_parallel or threading.startswith("SINGLE"):
            return 1
        return self.operation.max_supported_processors or PARALLEL_TASKS


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EptsJob(Job):
    """A process, one of its children, or its copy for one row of a dynamic source."""

    config: Config
    settings: EptsSettings
    prefix: str = ""  # begins the ids of a child process's steps
    row: Mapping[str, Any] | None = None  # the dynamic source's row, in a copy

    @property
    def is_dynamic(self) -> bool:
        """Say whether it loads nothing itself, but runs a copy for each row of a table."""
        return self.config.dynamic_src_conf is not None and self.row is None

    @property
    def is_incremental(self) -> bool:
        return self.settings.incremental and not self.is_dynamic

    def copy_for(self, key: str, row: Mapping[str, Any]) -> "EptsJob":
        return replace(self, id=f"{self.id}[{key}]", prefix="", row=row)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """Return the top-level keys, overlaid by ``params`` and then by the dynamic row."""
        config, row = self.config, self.row or {}
        keys = {key_of(name): getattr(config, name) for name in config.__struct_fields__}
        written = {key: text for key, text in keys.items() if text and isinstance(text, str)}
        filled = {name: substitute(text, row) for name, text in (written | config.params).items()}
        return {**filled, **row}

    @property
    def origin(self) -> str:
        return substitute(self.config.origin_app_location_code, self.parameters)

    @property
    def stage_schema(self) -> str:
        return substitute(self.config.sync_stage_schema, self.parameters).lower()

    def local(self, moment: datetime) -> datetime:
        """Return a moment as the source's clock shows it, which is the ``timezone`` setting."""
        return moment.astimezone(time_zone(self.settings.timezone)).replace(tzinfo=None)

    def path(self, written: str) -> Path:
        """Return a path. A dynamic row may not lead to another folder, also by way of a param."""
        marked = {
            name: "\0" if re.search(r"[/\\\0]|\A\.+\Z", str(value)) else value
            for name, value in (self.row or {}).items()
        }
        if "\0" in (text := substitute(written, replace(self, row=marked).parameters)):
            raise EtlError(f"The dynamic row's value in '{written}' cannot be part of a path.")
        return beside(self.config.at.file, text)

    @property
    def root(self) -> Path:
        return self.path(self.config.etl_root_directory)

    def script(self, node: Node, name: str, given: Mapping[str, str] | None = None) -> str:
        """Return the text of a file in dump-scripts, with each known ``${name}`` filled in."""
        text = read_text(self.root / "dump-scripts" / name)
        return filled(text, {**os.environ, **node.placeholders, **(given or {})})

    @property
    def startup_scripts(self) -> list[Path]:
        folder = self.root / "dump-scripts" / "startup"
        if self.config.startup_scripts or not folder.is_dir():
            return [folder / name for name in self.config.startup_scripts]
        return sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")

    def address(self, connection: Connection) -> Address:
        user = substitute(connection.data_base_user_name, self.parameters)
        password = substitute(connection.data_base_user_password, self.parameters)
        url = substitute(connection.connection_uri, self.parameters)
        schema = substitute(connection.schema, self.parameters)
        try:
            address = parse_database_url(url, self.config.at.file.parent)
        except EtlError as error:
            raise connection.error("connectionURI", str(error)) from None
        if not address.host:
            return address
        address = replace(address, user=user or address.user, password=password or address.password)
        return address.in_schema(schema) if schema else address

    def connection(self, name: ConnectionName) -> Connection:
        """Return the database under this key, which must be filled in."""
        found: Connection | None = getattr(self.config, name.replace("ConnInfo", "_conn_info"))
        if found is None:
            raise ConfigError(self.config.missing(name))
        return found

    @property
    def source(self) -> Connection:
        return self.connection("mainConnInfo" if self.is_dynamic else "srcConnInfo")

    @property
    def destination(self) -> Connection | None:
        """Return the database that the job itself merges into, if there is one."""
        is_used = self.writes_database and not self.is_dynamic
        return self.connection("dstConnInfo") if is_used else None

    @cached_property
    def homes(self) -> Sequence[Address]:
        """Return the destination, or else a file beside the output or the dynamic source."""
        if self.destination:
            return [self.address(self.destination)]
        if not self.is_dynamic:
            return [Address(kind="sqlite", database=str(self.root / "process_status" / "state.db"))]
        shared = self.config.dst_conn_info if self.writes_database else None
        if shared and not (shared.database_schema_path or self._depends_on_row(shared)):
            return [self.address(shared)]
        return [self.address(self.source)]

    @cached_property
    def locks(self) -> Sequence[NamedLock]:
        return [NamedLock(MERGE_LOCK, self.homes[0])] if self.destination else []

    def _depends_on_row(self, connection: Connection) -> bool:
        """Say whether a dynamic row fills it in. In a password, only a whole parameter counts."""
        texts = (connection.connection_uri.rpartition("://")[2], connection.schema)
        logins = (connection.data_base_user_name, connection.data_base_user_password)
        is_jdbc = connection.connection_uri.startswith("jdbc:")
        names = [name for text in texts for name in PARAMETER.findall(text)]
        names = names if is_jdbc or "@" not in texts[0].partition("/")[0] else names[1:]
        names += [found[1] for text in logins if (found := PARAMETER.fullmatch(text))]
        return any("@" in self.parameters.get(name, "@") for name in names)

    def own_run(self, run: Run) -> Run:
        """Return the run as this job takes part in it. A testing item makes it a dry run."""
        if self.config.testing_etl_item_configuration is None:
            return run
        return replace(run, options=replace(run.options, dry_run=True))

    @cached_property
    def items(self) -> tuple[Item, ...]:
        """Return the items, each followed by its children."""
        testing = self.config.testing_etl_item_configuration
        written = (testing,) if testing else self.config.etl_item_configuration
        return tuple(each for item in written for each in item.with_descendants())

    @cached_property
    def groups(self) -> dict[str, Item]:
        """Return every item, enabled or not, by the name of its group of steps."""
        groups: dict[str, Item] = {}
        for item in self.items:
            name = re.sub(r"[^\w-]+", "_", item.source.table_name.replace("@", ""))[:80] or "item"
            groups[_unused(name, [*groups, *_STEP_NAMES])] = item
        return groups

    @cached_property
    def passes(self) -> list[Pass]:
        enabled = [(name, item) for name, item in self.groups.items() if not item.disabled]
        passes: list[Pass] = []
        for top in self.config.operations:
            after = None
            for operation in () if top.disabled else _with_children(top):
                if not operation.disabled:
                    action = "prepare" if operation.only_prepares else operation.action_type.lower()
                    name = _unused(action, [each.name for each in passes])
                    items = dict(enabled[:1] if operation.run_once else enabled)
                    passes.append(Pass(name, operation, after, items))
                    after = name
        return passes

    @cached_property
    def _outputs(self) -> set[Output]:
        return {o for each in self.passes for i in each.items.values() for o in each.outputs_of(i)}

    @property
    def writes_database(self) -> bool:
        return "db" in self._outputs

    @property
    def writes_files(self) -> bool:
        return bool(self._outputs - {"db"})

    def rows_per_commit(self, operation: Operation) -> int:
        asked = operation.processing_batch
        usual = asked if 0 < asked < USUAL_BATCH else ROWS_PER_COMMIT
        return self.settings.rows_per_commit or usual


def _with_children(operation: Operation | None) -> Iterator[Operation]:
    while operation:
        yield operation
        operation = operation.child


def _unused(name: str, taken: list[str]) -> str:
    choices = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 3)))
    return next(choice for choice in choices if choice not in taken)
