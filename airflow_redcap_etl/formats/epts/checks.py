"""Finds what is wrong with a process file, as far as that can be seen without a database."""

import re
from collections.abc import Iterator

from airflow_redcap_etl.core.errors import EtlError, Problem
from airflow_redcap_etl.core.urls import local_path
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.epts.classes import find_class, is_sql_finalizer
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.config.binder import key_of
from airflow_redcap_etl.formats.epts.config.expressions import calls_within
from airflow_redcap_etl.formats.epts.job import (
    PARAMETER,
    TIME_PARAMETERS,
    EptsJob,
    substitute,
    unresolved,
)

_REQUIRED: dict[type[model.Node], str] = {
    model.Config: "process_type etl_root_directory origin_app_location_code src_conn_info"
    " operations",
    model.Connection: "connection_uri",
    model.Table: "table_name",
    model.Parent: "table_name",
    model.RefMapping: "child_field_name",
    model.JsonSource: "payload output_data_source",
    model.JsonOutput: "name fields",
    model.Validator: "name value rule",
    model.Key: "fields",
    model.NamedValue: "name",
    model.Query: "name",
    model.ObjectSource: "name object_fields",
}
_CLASS_KEYS = ("fields_values_generator", "processor_full_class_name", "finalizer_full_class_name")
_FOR_LOADED_ROWS = (
    "validators",
    "track_processing_state",
    "expansion_query_data_source",
    "expansion_table_data_source",
)
_MAY_BE_CALLS = ("transformer", "value", "src_field", "src_value")
# Roughly; the exact rules depend on the database, and are applied once it is known.
_NOT_CODE = re.compile(r"'(?:[^'\\]|\\.)*'|\"[^\"]*\"|`[^`]*`|(?:--|#)[^\n]*|/\*.*?\*/|@@\w+", re.S)


def file_problems(job: EptsJob) -> list[Problem]:
    problems: list[Problem] = []
    for node in model.nodes(job.config):
        blank = ((owner, name) for owner, name in _required(node) if not getattr(owner, name))
        problems += (owner.missing(key_of(name)) for owner, name in blank)
        with model.collecting(problems):
            problems += _node_problems(job, node)
    for item in job.items:
        with model.collecting(problems):
            problems += _item_problems(job, item)
    problems += _process_problems(job)
    for script in () if job.is_dynamic else job.startup_scripts:
        with model.collecting(problems):
            read_text(script)
    return problems


def _required(node: model.Node) -> Iterator[tuple[model.Node, str]]:
    """Yield the fields that must be filled in, of this node or of its parts."""
    if not (isinstance(node, model.Source) and node.do_not_use_as_datasource):
        for kind, names in _REQUIRED.items():
            yield from ((node, name) for name in names.split() if isinstance(node, kind))
    if type(node) is model.Item:
        yield node, "src_conf"
    elif isinstance(node, model.JoinField):
        if node.constant is None or not (node.src_field or node.dst_field):
            yield from ((node, "src_field"), (node, "dst_field"))
    elif isinstance(node, model.ObjectSource):
        yield from ((field, "name") for field in node.object_fields)
    elif isinstance(node, model.Destination):
        yield from ((mapping, "dst_field") for mapping in node.mappings)
        if node.identified_record_action == "PATCH_EXISTING":
            yield node, "patch_fields"
    elif isinstance(node, model.JsonSource):
        yield from ((each, "child_field") for each in node.related_output_data_sources)
    elif isinstance(node, model.Rule) and node.type not in ("IS_NULL", "NOT_NULL", "EXISTS"):
        yield node, "expected_value"


def _transformer_problems(job: EptsJob, node: model.Computed) -> Iterator[Problem]:
    for name in _MAY_BE_CALLS:
        text, is_transformer = getattr(node, name, None) or "", name == "transformer"
        try:
            calls = list(calls_within(text, may_be_bare=is_transformer))
        except EtlError as error:
            yield node.problem(key_of(name), str(error))
            continue
        if text and is_transformer and not calls:
            find_class(node, name, text, job.settings.classes)


def _mapping_problems(conf: model.Destination) -> Iterator[Problem]:
    names = [mapping.dst_field.lower() for mapping in conf.mappings]
    for mapping in conf.mappings:
        if conf.on_incomplete(mapping):
            fix = "Complete it, or set incompleteMappingBehavior to DISCARD_MAPPING."
            yield mapping.problem("", "This mapping has no column or no value.", fix)
        if names.count(mapping.dst_field.lower()) == 1:
            continue
        cause = f"'{mapping.dst_field}' is mapped more than once."
        if conf.allow_duplicate_destination_mappings and not mapping.apply_condition:
            yield mapping.problem("applyCondition", cause, "Give each mapping a condition.")
        elif mapping.apply_condition and not conf.allow_duplicate_destination_mappings:
            yield mapping.problem("dstField", cause, "Set allowDuplicateDestinationMappings.")


def _item_problems(job: EptsJob, item: model.Item) -> Iterator[Problem]:
    source = item.source
    if item.disabled:
        return
    is_placed = ("db" in each.outputs_of(item) for each in job.passes)
    if source.track_processing_state and not any(is_placed):
        cause = "Only rows that go to a database are tracked."
        yield source.problem("trackProcessingState", cause, "Remove it.")
    expansions = [source.expansion_query_data_source, source.expansion_table_data_source]
    if all(expansions):
        cause = "A srcConf can have only one expansion data source."
        yield source.problem("expansionTableDataSource", cause, "Keep one.")
    if item.child_item_conf and any(expansions):
        cause = "An expanded row has several destination rows, so a child has no single parent."
        yield item.problem("childItemConf", cause, "Read the expansion's table in a child item.")
    for table in source.extra_table_data_source if len(source.aux_extract_table) < 2 else ():
        if not table.join_type:
            cause = "Rows without a match here are left out, though the 2026 release keeps them."
            yield table.problem("joinType", cause, "Write INNER or LEFT.", is_warning=True)
    for node in model.nodes((source, item.dst_conf, item.validators)):
        if isinstance(node, model.Validator) and node.phase == "AFTER_LOAD":
            fix = "Use BEFORE_LOAD, or move it to the process's level."
            yield node.problem("phase", "A row cannot be checked once it is committed.", fix)
    if isinstance(item, model.ChildItem):
        item.parent_destination()
    elif source.join_fields or source.join_extra_condition:
        cause = "Only a child item's srcConf is joined to something."
        yield source.problem("joinFields", cause, "Use extraConditionForExtract.")
    elif listing := item.etl_item_src_conf:
        cause, fix = "An etlItemSrcConf only lists items, and loads no rows.", "Move it to srcConf."
        given = (name for name in _FOR_LOADED_ROWS if getattr(listing, name))
        yield from (listing.problem(key_of(name), cause, fix) for name in given)
    elif not job.is_dynamic:
        yield from _unresolved(job, item)


def _node_problems(job: EptsJob, node: model.Node) -> Iterator[Problem]:
    for name in _CLASS_KEYS:
        if (java_class := getattr(node, name, "")) and not is_sql_finalizer(java_class):
            find_class(node, key_of(name), java_class, job.settings.classes)
    if isinstance(node, model.Finalizer | model.Validator) and not job.is_dynamic:
        if node.connection_to_use != "srcConnInfo":
            job.connection(node.connection_to_use)
    elif isinstance(node, model.Computed):
        yield from _transformer_problems(job, node)
    elif isinstance(node, model.Destination):
        yield from _mapping_problems(node)
        if node.transformer:
            find_class(node, "transformer", node.transformer, job.settings.classes)
    if isinstance(node, model.Operation):
        is_needed = node.total_count_strategy == "USE_PROVIDED_COUNT"
        if is_needed and node.total_avaliable_records_to_process is None:
            cause = "USE_PROVIDED_COUNT needs this."
            yield node.problem("totalAvaliableRecordsToProcess", cause, "Give the count.")
    elif isinstance(node, model.Query) and not (node.query.strip() or node.script):
        yield node.problem("query", "There is neither a query nor a script.", "Give one.")
    elif job.is_dynamic:
        return
    elif isinstance(node, model.Query) and not node.query.strip():
        job.script(node, node.script)
    elif isinstance(node, model.Connection) and node.connection_uri:
        job.address(node)
        if node.database_schema_path and node is not job.config.dst_conn_info:
            yield node.problem("databaseSchemaPath", "This has no effect here.", is_warning=True)
        elif node.database_schema_path:
            read_text(job.path(node.database_schema_path))


def _unresolved(job: EptsJob, item: model.Item) -> Iterator[Problem]:
    """Yield the unknown parameters in the main query, which has no row to take values from."""
    known = [*job.parameters, *TIME_PARAMETERS]
    for node in (item.source, *model.nodes(item.source.aux_extract_table)):
        for name in ("table_name", "extra_condition_for_extract", "join_extra_condition"):
            for parameter in PARAMETER.findall(_NOT_CODE.sub(" ", getattr(node, name, ""))):
                if parameter not in known:
                    yield node.problem(key_of(name), str(unresolved(parameter, known)))


def _process_problems(job: EptsJob) -> Iterator[Problem]:
    config = job.config
    if not job.items:
        yield config.missing("etlItemConfiguration")
    if job.writes_database and not config.dst_conn_info:
        yield config.problem("dstConnInfo", "Output to a database needs this.", "Fill it in.")
    if config.dynamic_src_conf and not config.main_conn_info:
        yield config.problem("mainConnInfo", "dynamicSrcConf is read through this.", "Fill it in.")
    is_numbered_by_schema = config.auto_increment_handling_type == "AS_SCHEMA_DEFINED"
    if is_numbered_by_schema and config.primary_key_initial_increment_value:
        cause, fix = "This contradicts AS_SCHEMA_DEFINED.", "Use IGNORE_SCHEMA_DEFINITION."
        yield config.problem("primaryKeyInitialIncrementValue", cause, fix)
    if job.settings.incremental and job.writes_files:
        cause = "An incremental run reads some rows again, so a file would hold them twice."
        yield config.problem("operations", cause, "Select by @previousCutoff in the items instead.")
    for validator in config.validators:
        if validator.behavior == "MARK_RECORD_AS_FAILED":
            cause = "A validator of the whole process has no row to mark."
            yield validator.problem("behavior", cause, "Use ABORT_PROCESS, or move it to an item.")
    if job.is_dynamic:
        return
    if re.search(r"[/\\\0]|^\.\.$", job.origin):
        cause = "This names a folder, so it cannot hold a slash or be '..'."
        yield config.problem("originAppLocationCode", cause, "Change it.")
    try:  # the root may be any path if no file is written there
        if job.writes_files or not job.writes_database:
            local_path(substitute(config.etl_root_directory, job.parameters))
    except EtlError as error:
        yield config.problem("etlRootDirectory", str(error))
