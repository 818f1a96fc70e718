"""Runs a route's selects over a frame of messages."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from airflow_redcap_etl.core.errors import ConfigError, Problem, raise_on_errors, suggestion
from airflow_redcap_etl.formats.radar.evaluator.casts import cast
from airflow_redcap_etl.formats.radar.evaluator.evaluation import Scope
from airflow_redcap_etl.formats.radar.evaluator.types import (
    NUMBERS,
    QueryError,
    common_type,
    dtype_of,
    flattened,
    kind_of,
    only_where,
    parent_indices,
    sizes,
    widened,
)
from airflow_redcap_etl.formats.radar.ksql.script import Hop, Route, Script, Stream
from airflow_redcap_etl.formats.radar.ksql.syntax import (
    Call,
    Expression,
    Lambda,
    Literal,
    Name,
    Select,
)

MESSAGE = "message number"
ROWTIME = "ROWTIME"
# Every select passes these columns on, though * does not list them.
CARRIED = pl.Schema(
    {MESSAGE: pl.UInt32, ROWTIME: pl.Int64, "ROWPARTITION": pl.Int32, "ROWOFFSET": pl.Int64}
)


def run_route(route: Route, messages: pl.DataFrame) -> pl.DataFrame:
    """Map rows of the origin's columns to rows of the output's. Both have CARRIED too."""
    messages = _timed(messages, route.origin)
    for hop in route.hops:
        messages = _run_select(hop.select, messages)
        if hop.target.columns:
            messages = _conformed(messages, hop)
        messages = _timed(messages, hop.target)
    return messages


def _timed(frame: pl.DataFrame, stream: Stream) -> pl.DataFrame:
    """Return the rows with ROWTIME taken from the stream's TIMESTAMP column, if it names one."""
    if not stream.time_column:
        return frame
    place, scope = stream.place, Scope(frame.to_dict(), frame.height, ())
    time: Expression = Name(place, (), stream.time_column)
    if (kind := kind_of(scope.value(time).dtype)) == "VARCHAR" and stream.time_pattern:
        time = Call(place, (time, Literal(place, (), stream.time_pattern)), "STRINGTOTIMESTAMP")
    elif kind == "TIMESTAMP":
        time = Call(place, (time,), "UNIX_TIMESTAMP")
    elif kind != "BIGINT":
        fix = "Name a BIGINT, a TIMESTAMP, or a VARCHAR with a TIMESTAMP_FORMAT."
        raise place.error(f"{stream.time_column} cannot give ROWTIME, being {kind}.", fix)
    return frame.with_columns(scope.value(time).alias(ROWTIME))


def check_script(script: Script) -> None:
    """Raise ConfigError for wrong names and types, which need no rows to show."""
    problems: list[Problem] = []
    for route in script.routes:
        declared = {column.name: dtype_of(column.type) for column in route.origin.columns}
        try:
            run_route(route, pl.DataFrame(schema=declared | CARRIED))
        except ConfigError as error:
            problems += error.problems
    raise_on_errors(problems)


def _run_select(select: Select, frame: pl.DataFrame) -> pl.DataFrame:
    def scope_of(rows: pl.DataFrame) -> Scope:
        return Scope(rows.to_dict(), rows.height, (select.source, select.alias))

    if select.where:
        frame = frame.filter(scope_of(frame).condition(select.where))
    scope = scope_of(frame)
    for key in select.partition_by if frame.is_empty() else ():  # checked, but of no effect
        scope.value(key)
    items = list(_items(select, frame))
    items += [(name, Name(select.place, (), name)) for name in CARRIED]
    names = [name for name, _ in items]
    if twice := [name for name in names if names.count(name) > 1]:
        raise select.place.error(f"Two columns are called {twice[0]}.", "Give one an alias.")
    scope = _exploded(scope, [value for _, value in items])
    return pl.DataFrame({name: scope.value(value) for name, value in items})


def _items(select: Select, frame: pl.DataFrame) -> Iterator[tuple[str, Expression]]:
    for name, value in select.items:
        if value:
            yield name, value
        else:
            yield from ((n, Name(select.place, (), n)) for n in frame.columns if n not in CARRIED)


def _outside_explodes(node: Expression) -> Iterator[Expression]:
    """Find the EXPLODEs in an expression, and the names and lambdas around them."""
    if isinstance(node, Name | Lambda) or (isinstance(node, Call) and node.name == "EXPLODE"):
        yield node
    else:
        for part in node.parts:
            yield from _outside_explodes(part)


def _exploded(scope: Scope, values: list[Expression]) -> Scope:
    """Return a row for each position of the longest array. The others are padded with NULL."""
    found = [part for value in values for part in _outside_explodes(value)]
    arrays = {id(call): _array_in(call, scope) for call in found if isinstance(call, Call)}
    if not arrays:
        return scope
    lengths = {key: sizes(array).fill_null(0) for key, array in arrays.items()}
    longest = pl.DataFrame({str(key): each for key, each in lengths.items()}).max_horizontal()
    rows = parent_indices(longest)
    exploded = {}
    for key, array in arrays.items():
        exploded[key], own = flattened(array), lengths[key]
        if len(exploded[key]) < len(rows):
            position = pl.int_range(len(rows), eager=True) - _starts(longest).gather(rows)
            index = only_where(position < own.gather(rows), _starts(own).gather(rows) + position)
            exploded[key] = exploded[key].gather(index)
    others = (part for part in found if not isinstance(part, Call))
    return replace(scope.gathered(rows, *others), exploded=exploded)


def _starts(lengths: pl.Series) -> pl.Series:
    return lengths.cum_sum() - lengths


def _array_in(call: Call, scope: Scope) -> pl.Series:
    arguments = [scope.value(part) for part in call.parts]
    if [kind_of(argument.dtype) for argument in arguments] != ["ARRAY"]:
        raise call.place.error("EXPLODE takes one ARRAY.", "For a MAP, use ENTRIES(map, true).")
    return arguments[0]


def _conformed(frame: pl.DataFrame, hop: Hop) -> pl.DataFrame:
    """Return the target's columns by name. One that the select leaves out is NULL."""
    place, target = hop.select.place, hop.target
    wanted = {column.name: dtype_of(column.type) for column in target.columns} | CARRIED
    for given in frame.drop(CARRIED):
        if given.name not in wanted:
            fix = suggestion(given.name, wanted) or "Give it one of that stream's names, with AS."
            raise place.error(f"{target.name} has no column {given.name}.", fix)
        if wanted[given.name].is_decimal() and kind_of(given.dtype) in NUMBERS:
            numbers = cast(given, wanted[given.name]).alias(given.name)
            if numbers.null_count() > given.null_count():
                cause = f"A value of {given.name} is too large for its DECIMAL in {target.name}."
                raise place.error(cause, "Give that column more digits, or CAST the value.")
            frame = frame.with_columns(numbers)
            continue
        try:
            fits = common_type([given.dtype, wanted[given.name]])
        except QueryError:
            fits = given.dtype
        if fits != wanted[given.name]:
            kinds = f"{kind_of(wanted[given.name])} in {target.name}, not {kind_of(given.dtype)}"
            raise place.error(f"{given.name} is {kinds}.", "CAST it.")
    absent = {name: pl.lit(None) for name in wanted if name not in frame}
    frame = frame.with_columns(**absent)
    return pl.DataFrame([widened(frame[name], dtype) for name, dtype in wanted.items()])
