"""Decides which rows are new, overwrite a duplicate or give way, as if taken one by one."""

from functools import reduce
from operator import and_, or_
from typing import Any

import polars as pl

from airflow_redcap_etl.formats.epts.load.key_map import KeyMap
from airflow_redcap_etl.formats.epts.load.outcomes import INSERTED, KEPT, REJECTED, UPDATED
from airflow_redcap_etl.formats.epts.load.table import DestinationTable
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.keys import OUTCOME, TARGET
from airflow_redcap_etl.formats.epts.plan.routes import OverwriteRule

CLASH = "a unique key belongs to another row"


def next_wave(table: DestinationTable, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows that can be decided together, with their outcomes, and those that wait."""
    route, rule = table.route, table.route.overwrite_rule
    rows = rows.with_columns(keys.NO_TEXT.alias(TARGET), pl.lit(INSERTED).alias(OUTCOME))
    compared, mapped = KeyMap(table).with_keys(rows)
    if not (duplicate_keys := [*route.duplicate_keys, *mapped]):
        return rows, rows.clear()
    every_key = list(dict.fromkeys([*duplicate_keys, *route.enforced_keys]))
    with table.staged(compared, [*every_key, rule.dates]) as stage:
        matches = {key: stage.matches(key, rule.dates) for key in every_key}
        targets = {key: found[TARGET] for key, found in matches.items()}
        target = pl.select(pl.coalesce(targets[key] for key in duplicate_keys)).to_series()
        is_new = target.is_null()
        # An overwrite may change the other keys, and so whom a later row duplicates.
        changes_keys = bool(rule) and len(every_key) > 1
        has_effect = is_new | changes_keys
        groups = [stage.duplicate_groups(key) for key in every_key] if has_effect.any() else []
    waits = reduce(or_, (_follows(g, has_effect) for g in groups), is_new & False)
    if changes_keys:
        waits |= _share_a_target(list(targets.values()))
    owners = (found for key, found in targets.items() if key not in mapped)
    clashes = reduce(or_, (o.is_not_null() & o.ne_missing(target) for o in owners), is_new & False)
    dates = _dates([matches[key] for key in duplicate_keys], target)
    wins = _wins(rule, rows, dates, ~(is_new | waits))
    rows = keys.rejected(rows, clashes & (is_new | wins) & ~waits, reason=pl.lit(CLASH))
    outcome = (
        pl.when(pl.col(keys.REASON).is_not_null())
        .then(pl.lit(REJECTED))
        .when(is_new)
        .then(pl.lit(INSERTED))
        .when(wins)
        .then(pl.lit(UPDATED))
        .otherwise(pl.lit(KEPT))
    )
    # Children follow a row that gave way to its unique key's owner, not its primary key's.
    owner = pl.coalesce(targets[key] for key in (*route.identifying_keys, *mapped))
    rows = rows.with_columns(
        outcome.alias(OUTCOME), pl.when(wins).then(target).otherwise(owner).alias(TARGET)
    )
    return rows.filter(~waits), rows.filter(waits)


def _follows(group: pl.Series, has_effect: pl.Series) -> pl.Series:
    """Say whether an earlier row of its group has an effect."""
    if not group.is_duplicated().any():
        return has_effect & False
    frame = pl.DataFrame({"group": group, "effect": has_effect})
    return frame.select(pl.col("effect").cum_sum().over("group") > pl.col("effect")).to_series()


def _share_a_target(targets: list[pl.Series]) -> pl.Series:
    numbered = pl.concat(
        [found.to_frame(TARGET).with_row_index() for found in targets]
    ).drop_nulls()
    later = numbered.filter(pl.col("index") > pl.col("index").min().over(TARGET))["index"]
    return pl.int_range(len(targets[0]), eager=True).is_in(later.cast(pl.Int64).implode())


def _dates(matches: list[pl.DataFrame], target: pl.Series) -> pl.DataFrame:
    """Return the incoming dates and then the existing ones, for the match that counts."""
    chosen = [
        found.with_row_index().filter(found[TARGET].eq_missing(target) & target.is_not_null())
        for found in matches
    ]
    found = pl.concat([c for c in chosen if c.height] or chosen[:1], how="vertical_relaxed")
    return found.unique("index").sort("index")


def _wins(
    rule: OverwriteRule, rows: pl.DataFrame, dates: pl.DataFrame, contends: pl.Series
) -> pl.Series:
    nobody = contends & False
    if not rule.dates:
        passed = (
            reduce(and_, (keys.equals_text(rows[name], text) for name, text in test), contends)
            for test in rule.tests
        )
        return reduce(or_, passed, nobody)
    # Several rows may contend for one, and each must beat the winner before it.
    count, winners = len(rule.dates), []
    holding: dict[str, list[Any]] = {}
    for index, key, *times in dates.filter(contends.gather(dates["index"])).iter_rows():
        incoming, existing = times[:count], holding.get(key) or times[count:]
        pairs = zip(incoming, existing, strict=True)
        if any(new is not None and (old is None or old < new) for new, old in pairs):
            holding[key] = incoming
            winners.append(index)
    return nobody.scatter(winners, True) if winners else nobody
