"""Reads a process file, with its templates, fragments and overrides, into its keys."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow_redcap_etl.config.json_files import Object, parse_object
from airflow_redcap_etl.core.errors import EtlError, Problem, raise_on_errors
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.epts.config import overrides, spellings
from airflow_redcap_etl.formats.epts.config.binder import EptsBinder
from airflow_redcap_etl.formats.epts.config.model import ChildItem, Config, Node
from airflow_redcap_etl.formats.epts.config.templates import SYNTAX, Templates, beside

MAX_ITEMS = 1000


def _read(path: Path) -> Object:
    return parse_object(read_text(path), path, SYNTAX)


def _templates(path: Path, written: Object, properties: Mapping[str, str]) -> Templates:
    file, folder = (str(written.get(key) or "") for key in ("etlTemplatesFilePath", "etlConfDir"))
    return Templates(path, file, folder, properties)


def included_files(path: Path) -> Iterator[Path]:
    """Yield the files that are parts of this one, and so are no processes of their own."""
    with suppress(EtlError):
        written = _read(path)
        if (child := written.get("childConfigFilePath")) and isinstance(child, str):
            yield beside(path, child)
        templates = _templates(path, written, {})
        with suppress(EtlError):
            templates.expand(written)
        yield from templates.files


def read_template_item(config: Config, node: Node, name: str, given: dict[str, str]) -> ChildItem:
    """Return the item that a transformer's ``template`` argument names."""
    file = config.at.file
    templates = Templates(
        file, config.etl_templates_file_path, config.etl_conf_dir, config.placeholders
    )
    written = templates.instance({"name": name, "parameters": given})
    templates.expand(written)
    binder = EptsBinder(file, node.placeholders)
    item = binder.bind(ChildItem, written, name)
    raise_on_errors(binder.problems)
    return item


def read_config(
    path: Path, overridden: Mapping[str, Any], properties: Mapping[str, str]
) -> tuple[Config, tuple[Problem, ...], list[Path]]:
    """Return a file's keys, warnings and included files. A blank key is not yet an error."""
    written, binder = _read(path), EptsBinder(path, properties)
    repeated = list(spellings.respell(Config, written))  # so that overrides use today's keys
    changes = list(overrides.flattened(overridden))
    for change in (each for each in changes if each.precedes_templates):
        overrides.apply(written, change)
    templates = _templates(path, written, properties)
    templates.expand(written)
    for change in (each for each in changes if not each.precedes_templates):
        overrides.apply(written, change)
    templates.expand(written)  # in what the overrides have added
    config = binder.bind(Config, written)
    problems = binder.problems
    problems += (config.problem(key, *spellings.TWO_SPELLINGS) for key in repeated)
    if len(config.etl_item_configuration) > MAX_ITEMS:
        cause = f"There are over {MAX_ITEMS} items."
        problems.append(config.problem("etlItemConfiguration", cause, "Split the process."))
    if config.dynamic_src_conf and config.child_config_file_path:
        cause = "A process with a dynamicSrcConf cannot have a child."
        problems.append(config.problem("childConfigFilePath", cause, "Remove one of the two."))
    if unused := binder.without_effect:
        cause = f"These keys have no effect here: {', '.join(unused)}."
        problems.append(Problem(cause, "", path, next(iter(unused.values())), "", True))
    warnings = raise_on_errors(sorted(problems, key=lambda problem: problem.line or 0))
    return config, warnings, sorted(templates.files)
