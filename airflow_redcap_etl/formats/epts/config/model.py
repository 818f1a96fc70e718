"""A process file's keys. A field's key is its name in camel case, odd spellings and all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from airflow_redcap_etl.config.binder import Place
from airflow_redcap_etl.core.errors import ConfigError, Problem

Action = Literal["CREATE", "UPDATE", "DELETE"]
AfterAction = Literal["UNDEFINED", Action, "MOVE_TO_STAGE_AREA", "MOVE_TO_STAGE_AREA_ON_SUCCESS"]
Output = Literal["db", "csv", "json", "dump", "console"]
KeyHandling = Literal["AS_SCHEMA_DEFINED", "IGNORE_SCHEMA_DEFINITION"]
CountStrategy = Literal[
    "COUNT_ONCE", "COUNT_ALWAYS", "USE_MAX_RECORD_ID_AS_COUNT", "USE_PROVIDED_COUNT"
]
Threading = Literal[
    "MULTI", "MULTITHREAD", "MULTI_THREAD", "SINGLE", "SINGLETHREAD", "SINGLE_THREAD"
]
ProcessType = Literal["ETL", "DB_EXTRACT"]
ValueType = Literal["int", "long", "double", "string", "date", "boolean"]
Resolution = Literal["RESOLVE", "SKIP", "VALIDATE_ONLY"]
ConnectionName = Literal["srcConnInfo", "dstConnInfo", "mainConnInfo"]
OnFailure = Literal["ABORT_PROCESS", "MARK_RECORD_AS_FAILED"]
OnIncomplete = Literal["ABORT_PROCESS", "DISCARD_MAPPING"]
OnUnmapped = Literal["ABORT_PROCESS", "IGNORE", "USE_DEFAULT"]
MappingStrategy = Literal["MANUAL_ONLY", "AUTO_ONLY", "MANUAL_THEN_AUTO", "MANUAL_WITH_DEFAULTS"]
RuleType = Literal[
    "EQUALS", "NOT_EQUALS", "IS_NULL", "NOT_NULL", "GREATER_THAN", "LESS_THAN", "EXISTS", "IN"
]


class Node(Struct, frozen=True, kw_only=True, eq=False):
    at: Place
    placeholders: dict[str, str] = {}  # what ${name} means in the scripts that it names

    def problem(self, key: str, cause: str, fix: str = "", is_warning: bool = False) -> Problem:
        return self.at.problem(key, cause, fix, is_warning)

    def missing(self, key: str) -> Problem:
        return self.problem(key, "This is required.", "Fill it in.")

    def error(self, key: str, cause: str, fix: str = "") -> ConfigError:
        return ConfigError(self.problem(key, cause, fix))

    def __repr__(self) -> str:  # it may hold a password
        return f"{type(self).__name__}({self.at.path})"


@contextmanager
def collecting(problems: list[Problem]) -> Iterator[None]:
    """Add the problems that the block raises to the list, so that all are reported together."""
    try:
        yield
    except ConfigError as error:
        problems += error.problems


def nodes(value: object) -> Iterator[Node]:
    """Yield this node and all that are written within it."""
    if isinstance(value, Node):
        yield value
        for name in value.__struct_fields__:
            yield from nodes(getattr(value, name)) if name != "parent" else ()
    elif type(value) is tuple:
        for each in value:
            yield from nodes(each)


class Computed(Node, frozen=True, kw_only=True):
    """The keys that say how a field's or a mapping's value is made."""

    transformer: str = ""
    data_type: ValueType | None = None
    default_value: str | None = None
    override_trigger_value: str | None = None
    null_value_behavior: (
        Literal["ALLOW", "IGNORE", "MARK_RECORD_AS_FAILED", "ABORT_PROCESS"] | None
    ) = None


class ObjectField(Computed, frozen=True, kw_only=True):
    name: str = ""
    value: str | None = None


class Rule(Node, frozen=True, kw_only=True):
    type: RuleType = "EQUALS"
    expected_value: tuple[str, ...] = ()


class Validator(Node, frozen=True, kw_only=True):
    name: str = ""
    value: ObjectField | None = None
    rule: Rule | None = None
    message: str = ""
    phase: Literal["BEFORE_LOAD", "AFTER_LOAD"] = "BEFORE_LOAD"
    behavior: Literal["ABORT_PROCESS", "MARK_RECORD_AS_FAILED", "IGNORE"] = "ABORT_PROCESS"
    connection_to_use: ConnectionName = "srcConnInfo"
    disabled: bool = False


class Connection(Node, frozen=True, kw_only=True):
    connection_uri: str = ""
    data_base_user_name: str = ""
    data_base_user_password: str = ""
    schema: str = ""
    database_schema_path: str = ""


class NamedValue(Node, frozen=True, kw_only=True):
    name: str = ""
    value: str | None = None


class Key(Node, frozen=True, kw_only=True):
    fields: tuple[NamedValue, ...] = ()
    key_name: str = ""


class Fallback(Node, frozen=True, kw_only=True):
    default_value_due_inconsistency: str | None = None
    set_null_due_inconsistency: bool = False


class RefMapping(Fallback, frozen=True, kw_only=True):
    child_field_name: str = ""
    parent_field_name: str = ""


class Parent(Fallback, frozen=True, kw_only=True):
    table_name: str = ""
    ref_mapping: tuple[RefMapping, ...] = ()
    conditional_fields: tuple[NamedValue, ...] = ()


class KeyOptions(Node, frozen=True, kw_only=True):
    """The options for primary keys. A table's win over its item's, and those over the file's."""

    manual_map_primary_key_on_field: str = ""
    auto_increment_handling_type: KeyHandling | None = None
    primary_key_initial_increment_value: int | None = None


class Table(KeyOptions, frozen=True, kw_only=True):
    table_name: str = ""
    schema: str = ""
    table_alias: str = ""
    primary_key: Key | None = None
    unique_keys: tuple[Key, ...] = ()
    parents: tuple[Parent, ...] = ()
    share_pk_with: str = ""
    ignorable_fields: tuple[str, ...] = ()
    observation_date_fields: tuple[str, ...] = ()
    winning_record_fields_info: tuple[tuple[NamedValue, ...], ...] = ()
    on_conflict: Literal["MAKE_YOUR_DECISION", "KEEP_EXISTING", "UPDATE_EXISTING"] | None = None


class JoinField(Node, frozen=True, kw_only=True):
    src_field: str = ""  # of the joined table
    dst_field: str = ""  # of the table that it is joined to
    src_value: str | None = None
    dst_value: str | None = None

    @property
    def constant(self) -> str | None:
        """Return the value that its one column must have, if it does not pair two columns."""
        if self.src_field and self.dst_field:
            return None
        return self.src_value or self.dst_value or None


class Selection(Table, frozen=True, kw_only=True):
    extra_condition_for_extract: str = ""
    aux_extract_table: tuple["Joined", ...] = ()


class Joinable(Selection, frozen=True, kw_only=True):
    join_fields: tuple[JoinField, ...] = ()
    join_extra_condition: str = ""
    join_extra_condition_scope: Literal["JOIN_CLAUSE", "WHERE_CLAUSE"] = "JOIN_CLAUSE"
    do_not_use_as_datasource: bool = False


class Joined(Joinable, frozen=True, kw_only=True):
    join_type: Literal["INNER", "LEFT", "RIGHT"] | None = None


class Query(Node, frozen=True, kw_only=True):
    name: str = ""
    query: str = ""
    script: str = ""
    required: bool = False
    apply_condition: str = ""
    relationship_resolution_strategy: Resolution | None = None


class ObjectSource(Node, frozen=True, kw_only=True):
    name: str = ""
    object_fields: tuple[ObjectField, ...] = ()
    fields_values_generator: str = ""
    required: bool = False


class JsonOutput(Node, frozen=True, kw_only=True):
    name: str = ""
    fields: tuple[str, ...] = ()
    child_field: str = ""
    parent_output_data_source: tuple["JsonOutput", ...] = ()  # the Java's place for related ones


class JsonSource(Node, frozen=True, kw_only=True):
    name: str = ""
    payload: str = ""
    output_data_source: JsonOutput | None = None
    related_output_data_sources: tuple[JsonOutput, ...] = ()


class Ordering(Node, frozen=True, kw_only=True):
    fields: tuple[str, ...] = ()
    type: Literal["ASC", "DSC", "DESC"] = "ASC"


class Source(Joinable, frozen=True, kw_only=True):
    """A srcConf. It has a join's keys, because a child item's is joined to its parent's."""

    extra_table_data_source: tuple[Joined, ...] = ()
    extra_query_data_source: tuple[Query, ...] = ()
    extra_object_data_source: tuple[ObjectSource, ...] = ()
    extra_json_data_source: tuple[JsonSource, ...] = ()
    expansion_query_data_source: Query | None = None
    expansion_table_data_source: Joined | None = None
    missing_required_object_behavior: OnFailure | None = None
    query_ordering_info: Ordering | None = None
    track_processing_state: bool = False
    validators: tuple[Validator, ...] = ()
    dst_type: Output | None = None


class Mapping(Computed, frozen=True, kw_only=True):
    dst_field: str = ""
    src_field: str = ""
    data_source_name: str = ""
    map_to_null_value: bool = False
    src_value: str | None = None
    apply_condition: str = ""
    skip_relationship_resolution: bool = False
    relationship_resolution_strategy: Resolution | None = None
    incomplete_mapping_behavior: OnIncomplete | None = None
    validators: tuple[Validator, ...] = ()

    @property
    def resolution(self) -> Resolution | None:
        is_skipped = self.skip_relationship_resolution
        return "SKIP" if is_skipped else self.relationship_resolution_strategy

    @property
    def is_incomplete(self) -> bool:
        """Say whether it lacks a column or a value, as after a template's blank parameter."""
        has_field = self.src_field and "" not in self.src_field.split(".")
        has_value = self.src_value or self.transformer or self.default_value
        return not (self.dst_field and (has_field or has_value or self.map_to_null_value))


class Destination(Table, frozen=True, kw_only=True):
    mapping: tuple[Mapping, ...] = ()
    prefferred_data_source: tuple[str, ...] = ()
    ignore_unmapped_fields: bool = False
    include_all_fields_from_data_source: bool = False
    dst_type: Output | None = None
    transformer: str = ""
    unmapped_field_behavior: OnUnmapped | None = None
    mapping_resolution_strategy: MappingStrategy = "MANUAL_THEN_AUTO"
    allow_duplicate_destination_mappings: bool = False
    incomplete_mapping_behavior: OnIncomplete | None = None
    skip_relationship_resolution: bool = False
    src_object_condition: str = ""
    identified_record_action: Literal["UPDATE", "PATCH_EXISTING"] | None = None
    patch_fields: tuple[str, ...] = ()
    validators: tuple[Validator, ...] = ()

    def on_incomplete(self, mapping: Mapping) -> OnIncomplete | None:
        """Return what is to be done with a mapping if it is incomplete, or None if it is not."""
        behavior = mapping.incomplete_mapping_behavior or self.incomplete_mapping_behavior
        return behavior if mapping.is_incomplete else None

    @property
    def mappings(self) -> list[Mapping]:
        """Return the mappings that apply."""
        if self.mapping_resolution_strategy == "AUTO_ONLY":
            return []
        return [each for each in self.mapping if self.on_incomplete(each) != "DISCARD_MAPPING"]


class Item(KeyOptions, frozen=True, kw_only=True):
    src_conf: Source | None = None
    dst_conf: tuple[Destination, ...] = ()
    etl_item_src_conf: Source | None = None
    disabled: bool = False
    create_dst_table_if_not_exists: bool = False
    threading_mode: Threading | None = None
    validators: tuple[Validator, ...] = ()
    child_item_conf: tuple["ChildItem", ...] = ()

    def with_descendants(self) -> Iterator["Item"]:
        """Yield the item and then its descendants, each with the keys that it inherits."""
        yield self
        for child in self.child_item_conf:
            source = child.source
            if not source.table_name or source.do_not_use_as_datasource:
                own = {"table_name": self.source.table_name, "schema": self.source.schema}
                source = replace(source, **own, do_not_use_as_datasource=True)
            yield from replace(
                child,
                parent=self,
                src_conf=source,
                disabled=self.disabled or child.disabled,
                etl_item_src_conf=self.etl_item_src_conf,
            ).with_descendants()

    @property
    def source(self) -> Source:
        return self.src_conf or Source(at=self.at)

    @property
    def destinations(self) -> tuple[Destination, ...]:
        """Return the dstConf or else the table of the source's name, under the source's rules."""
        source = self.source
        inherited = {
            name: getattr(source, name)
            for name in Table.__struct_fields__
            if name not in ("table_name", "schema")
        }
        name = source.table_name.rpartition(".")[2]
        return self.dst_conf or (Destination(table_name=name, **inherited),)


class ChildItem(Item, frozen=True, kw_only=True):
    related_parent_dst_conf_name: str = ""
    src_object_condition: str = ""
    parent: Item | None = None

    def parent_destination(self) -> int:
        """Return the number of the parent's dstConf that this item's rows belong to."""
        assert self.parent
        name, known = self.related_parent_dst_conf_name.lower(), self.parent.destinations
        by_alias = [n for n, each in enumerate(known) if name and each.table_alias.lower() == name]
        by_table = [n for n, each in enumerate(known) if name in ("", each.table_name.lower())]
        if len(found := by_alias or by_table) != 1:
            names = ", ".join(each.table_alias or each.table_name for each in known)
            cause = "This must name one dstConf of the parent item, by its tableAlias or tableName."
            raise self.error("relatedParentDstConfName", cause, f"Use one of: {names}.")
        return found[0]


class Operation(Node, frozen=True, kw_only=True):
    operation_type: Literal["ETL", "DB_EXTRACT", "DB_PREPARATION"] = "ETL"
    action_type: Action = "CREATE"
    after_etl_action_type: AfterAction = "UNDEFINED"
    dst_type: Output = "db"
    processing_batch: int = 1000
    processing_mode: Literal["SERIAL", "PARALLEL"] = "SERIAL"
    threading_mode: Threading = "MULTI"
    max_supported_processors: int | None = None
    processor_full_class_name: str = ""
    skip_final_data_verification: bool = False
    do_not_write_operation_history: bool = False
    disabled: bool = False
    run_once: bool = False
    child: "Operation | None" = None
    total_count_strategy: CountStrategy = "COUNT_ONCE"
    total_avaliable_records_to_process: int | None = None
    finish_on_no_remain_records_to_process: bool = False

    @property
    def deletes_source(self) -> bool:
        return self.after_etl_action_type == "DELETE" or self.moves_source

    @property
    def moves_source(self) -> bool:
        return self.after_etl_action_type.startswith("MOVE_TO_STAGE_AREA")

    @property
    def row_limit(self) -> int | None:
        """Return the number of rows after which an item stops, if the file gives one."""
        is_limited = self.finish_on_no_remain_records_to_process
        return self.total_avaliable_records_to_process if is_limited else None

    @property
    def only_prepares(self) -> bool:
        return self.operation_type == "DB_PREPARATION"

    def output_of(self, item: Item, destination: Destination) -> Output:
        return destination.dst_type or item.source.dst_type or self.dst_type


class Finalizer(Node, frozen=True, kw_only=True):
    finalizer_full_class_name: str = ""
    sql_finalizer_query: str = ""
    connection_to_use: ConnectionName = "srcConnInfo"


class Config(KeyOptions, frozen=True, kw_only=True):
    process_type: ProcessType | None = None
    etl_root_directory: str = ""
    origin_app_location_code: str = ""
    sync_stage_schema: str = "sync_stage_area"
    src_conn_info: Connection | None = None
    dst_conn_info: Connection | None = None
    main_conn_info: Connection | None = None
    params: dict[str, str] = {}
    operations: tuple[Operation, ...] = ()
    etl_item_configuration: tuple[Item, ...] = ()
    testing_etl_item_configuration: Item | None = None
    manual_start: bool = False
    disabled: bool = False
    re_runable: bool = False
    child_config_file_path: str = ""
    do_not_transforms_primary_keys: bool | None = None  # None: by the type of the process
    do_not_resolve_relationship: bool = False
    startup_scripts: tuple[str, ...] = ()
    finalizer: Finalizer | None = None
    dynamic_src_conf: Selection | None = None
    etl_templates_file_path: str = ""
    etl_conf_dir: str = ""
    related_etl_src_tables: tuple[str, ...] = ()
    relationship_resolution_strategy: Resolution = "RESOLVE"
    default_inconsistency_behavior: (
        Literal["MARK_RECORD_AS_FAILED", "SET_TO_NULL", "ABORT_PROCESS"] | None
    ) = None
    default_exception_behavior: Literal["LOG", "MARK_RECORD_AS_FAILED", "ABORT_PROCESS"] | None = (
        None
    )
    default_missing_required_object_behavior: OnFailure | None = None
    default_field_values: dict[str, str] = {}
    validators: tuple[Validator, ...] = ()

    @property
    def resolution(self) -> Resolution:
        """Return what is done with a reference unless its mapping says otherwise."""
        return "SKIP" if self.do_not_resolve_relationship else self.relationship_resolution_strategy
