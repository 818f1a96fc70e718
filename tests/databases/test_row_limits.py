"""The adapters' limits on rows, against what the servers really accept."""

from bisect import bisect_left
from random import Random

import polars as pl
import pytest

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.redcap.declared import Column, Table
from airflow_redcap_etl.formats.redcap.transform.row_sizes import widest_row
from tests.support.sweeps import EXHAUSTIVE

SEEDS = 30 if EXHAUSTIVE else 3
FIXED = {"int": 1, "float": 1.5, "date": "2024-01-01", "datetime": "2024-01-01 10:00"}
SIZED = [("varchar", size) for size in (1, 9, 36, 63, 64, 255)]
TYPES = [*((kind, None) for kind in [*FIXED, "text", "text"]), *SIZED]


def random_columns(rng):
    types, stem = rng.sample(TYPES, 3), "c" * rng.choice([1, 58])
    return [Column(f"{stem}{number}", *rng.choice(types)) for number in range(1700)]


def most(is_accepted):
    return bisect_left(range(1, 1701), True, key=lambda count: not is_accepted(count))


def create(db, columns, row=None):
    with db.translating_errors(), db.transaction() as connection:
        db.drop_tables(connection, ["t"])
        db.create_table(connection, Table("t", tuple(columns)).schema)
        if row is not None:
            db.write(connection, "t", row)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_mariadb_creates_exactly_the_tables_that_its_limits_allow(adapter, seed):
    columns = random_columns(Random(seed))
    db = adapter("mysql")
    count = most(lambda count: db.limits.can_create(columns[:count], False))
    create(db, columns[:count])
    with pytest.raises(EtlError, match="too wide"):
        create(db, columns[: count + 1])


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_row_that_is_measured_to_fit_is_written(adapter, kind, seed):
    rng = Random(seed)
    columns, length = random_columns(rng), rng.choice([9, 20, 23, 40, 200])
    row = pl.DataFrame(
        {
            c.name: [FIXED.get(c.type) or rng.randbytes(length).hex()[:length][: c.size]]
            for c in columns
        }
    )
    db = adapter(kind)
    limits = db.limits

    def fits(count):
        table = Table("t", tuple(columns[:count]))
        is_narrow = widest_row(row, table, limits.stored_row) <= limits.stored_row.room(
            count, False
        )
        assert is_narrow or limits.may_overflow(table.columns, False)
        return is_narrow and limits.can_create(table.columns, False)

    count = most(fits)
    create(db, columns[:count], row[:, :count])
    assert count > 20
    with db.reading() as connection:
        assert db.count(connection, "t") == 1
