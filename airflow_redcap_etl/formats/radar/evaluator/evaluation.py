"""The value of an expression, for all rows at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal

import polars as pl

from airflow_redcap_etl.core.errors import ConfigError, EtlError, counted, suggestion
from airflow_redcap_etl.formats.radar.evaluator.casts import cast
from airflow_redcap_etl.formats.radar.evaluator.containers import CONTAINER_FUNCTIONS, kept
from airflow_redcap_etl.formats.radar.evaluator.decimals import quotient_as_double
from airflow_redcap_etl.formats.radar.evaluator.operators import OPERATORS, is_exact
from airflow_redcap_etl.formats.radar.evaluator.text import TEXT_FUNCTIONS
from airflow_redcap_etl.formats.radar.evaluator.times import TIME_FUNCTIONS
from airflow_redcap_etl.formats.radar.evaluator.types import (
    QueryError,
    computed,
    dtype_of,
    entries,
    flattened,
    kind_of,
    only_where,
    parent_indices,
    regrouped,
    sizes,
    unified,
)
from airflow_redcap_etl.formats.radar.ksql.syntax import (
    MAX_DIGITS,
    Call,
    Cast,
    Expression,
    Lambda,
    Literal,
    Member,
    Name,
)

FUNCTIONS = OPERATORS | TEXT_FUNCTIONS | TIME_FUNCTIONS | CONTAINER_FUNCTIONS
_WITH_LAMBDAS = ("TRANSFORM", "FILTER", "REDUCE")


@dataclass(frozen=True)
class Scope:
    """A scope has the columns that expressions can name. In a lambda, a row is a list's item."""

    columns: Mapping[str, pl.Series]
    height: int
    sources: tuple[str, ...]  # what may stand before a column's name
    exploded: Mapping[int, pl.Series] = field(default_factory=dict)  # by the call's id

    def gathered(self, rows: pl.Series, *users: Expression) -> "Scope":
        """Return these rows of the columns that those expressions name."""
        names = {part.name for user in users for part in user.walk() if isinstance(part, Name)}
        # A check runs over no rows. It keeps every column, for its errors' suggestions.
        wanted = (name for name in self.columns if name in names or not self.height)
        columns = {name: self.columns[name].gather(rows) for name in wanted}
        return Scope(columns, len(rows), self.sources)

    def value(self, node: Expression) -> pl.Series:
        try:
            return self._value(node)
        except ConfigError:
            raise
        except (QueryError, EtlError) as error:
            raise node.place.error(str(error)) from None
        except (pl.exceptions.PolarsError, TypeError, OverflowError):  # may quote a value
            what = node.name if isinstance(node, Call) else "This"
            fix = "Check their types, and any pattern: look-around is not supported."
            raise node.place.error(f"{what} cannot work with these arguments.", fix) from None

    def condition(self, node: Expression) -> pl.Series:
        value = self.value(node)
        if value.dtype != pl.Boolean:
            raise node.place.error(f"A condition is needed here, not {kind_of(value.dtype)}.")
        return value

    def _value(self, node: Expression) -> pl.Series:
        match node:
            case Literal(value=Decimal() as number):
                _, digits, exponent = number.as_tuple()
                exact = pl.Decimal(max(len(digits), -int(exponent)), -int(exponent))
                return pl.Series([number], dtype=exact).new_from_index(0, self.height)
            case Literal(value=value):
                is_long = type(value) is int and abs(value) >= 2**31
                dtype = pl.Int64 if is_long else None
                return pl.repeat(value, self.height, dtype=dtype, eager=True)
            case Name():
                return self._column(node)
            case Member():
                return _member(self.value(node.parts[0]), node.name)
            case Cast():
                return cast(self.value(node.parts[0]), dtype_of(node.type))
            case Call():
                return self._call(node)
        raise QueryError(f"Only {', '.join(_WITH_LAMBDAS)} take a lambda, after their values.")

    def _column(self, node: Name) -> pl.Series:
        if node.source and node.source not in self.sources:
            raise QueryError(f"There is no stream {node.source} here. For a field, write ->.")
        if node.name not in self.columns:
            fix = suggestion(node.name, self.columns) or "A select cannot use its own aliases."
            raise QueryError(f"There is no column {node.name}. {fix}")
        return self.columns[node.name]

    def _call(self, call: Call) -> pl.Series:
        if id(call) in self.exploded:
            return self.exploded[id(call)]
        if call.name == "EXPLODE":
            raise QueryError("EXPLODE belongs in the select list, outside lambdas and EXPLODEs.")
        if call.name in _WITH_LAMBDAS:
            return self._with_lambdas(call)
        if call.name not in (*FUNCTIONS, "STRUCT"):
            near = suggestion(call.name, [*FUNCTIONS, *_WITH_LAMBDAS, "EXPLODE"])
            raise QueryError(f"The function {call.name} is not supported. {near}")
        arguments = [self.value(part) for part in call.parts]
        if call.name == "STRUCT":
            names = [str(part.value) for part in call.parts[::2] if isinstance(part, Literal)]
            if not names:
                raise QueryError("A STRUCT needs at least one field.")
            return pl.DataFrame(dict(zip(names, arguments[1::2], strict=True))).to_struct()
        if call.name == "/" and is_exact(*arguments) and not _has_own_scale(call, arguments):
            return quotient_as_double(*arguments)
        return FUNCTIONS[call.name].apply(call, arguments)

    def _with_lambdas(self, call: Call) -> pl.Series:
        lists = self.value(call.parts[0]) if call.parts else pl.Series()
        if (kind := kind_of(lists.dtype)) not in ("ARRAY", "MAP"):
            raise QueryError(f"{call.name} takes an ARRAY or a MAP, not {kind}.")
        if call.name == "REDUCE":
            return self._reduce(call, lists)
        lambdas = _lambdas(call, 1, count=2 if (call.name, kind) == ("TRANSFORM", "MAP") else 1)
        lengths, given = sizes(lists), _parameters(flattened(lists), kind)
        inner = self.gathered(parent_indices(lengths), *lambdas)
        if call.name == "FILTER":
            return kept(lists, inner._bound(lambdas[0], given).condition(lambdas[0].parts[0]))
        results = [inner._bound(each, given).value(each.parts[0]) for each in lambdas]
        return regrouped(entries(*results) if kind == "MAP" else results[0], lengths)

    def _reduce(self, call: Call, lists: pl.Series) -> pl.Series:
        """Step through the positions, each for every list at once."""
        (step,) = _lambdas(call, 2, count=1)
        state, lengths = self.value(call.parts[1]), sizes(lists).fill_null(0)
        for position in range(max(lengths.unique(), default=0) or 1):
            items = _parameters(lists.list.get(position, null_on_oob=True), kind_of(lists.dtype))
            after = self._bound(step, [state, *items]).value(step.parts[0])
            after, state = unified([after, state])
            state = computed(pl.when(lengths > position).then(after).otherwise(state))
        if isinstance(state.dtype, pl.Decimal):  # or its type would depend on the longest list
            return state.cast(pl.Decimal(MAX_DIGITS, state.dtype.scale))
        return state

    def _bound(self, function: Lambda, values: list[pl.Series]) -> "Scope":
        if len(function.parameters) != len(values):
            raise QueryError(f"The lambda must have {counted(len(values), 'parameter')}.")
        given = dict(zip(function.parameters, values, strict=True))
        return replace(self, columns={**self.columns, **given}, exploded={})


def _has_own_scale(call: Call, arguments: list[pl.Series]) -> bool:
    """Return whether a DECIMAL other than a constant takes part: ``n / 3.0`` wants all digits."""
    pairs = zip(call.parts, arguments, strict=True)
    return any(value.dtype.is_decimal() and not isinstance(part, Literal) for part, value in pairs)


def _lambdas(call: Call, first: int, count: int) -> list[Lambda]:
    found = [part for part in call.parts[first:] if isinstance(part, Lambda)]
    if not len(found) == len(call.parts) - first == count:
        values, lambdas = counted(first, "value"), counted(count, "lambda")
        raise QueryError(f"This {call.name} takes {values} and then {lambdas}.")
    return found


def _parameters(items: pl.Series, kind: str) -> list[pl.Series]:
    return items.struct.unnest().get_columns() if kind == "MAP" else [items]


def _member(structs: pl.Series, name: str) -> pl.Series:
    if (kind := kind_of(structs.dtype)) != "STRUCT":
        raise QueryError(f"-> takes a STRUCT, not {kind}.")
    if name not in structs.struct.fields:
        raise QueryError(f"There is no field {name}. {suggestion(name, structs.struct.fields)}")
    values = structs.struct.field(name)
    return only_where(structs.is_not_null(), values) if structs.has_nulls() else values
