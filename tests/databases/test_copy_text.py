"""Both ways of escaping COPY's text give PostgreSQL the values as they are."""

import random

import pytest

from airflow_redcap_etl.databases.postgres.copy_text import TALL_FRAME_ROWS
from tests.databases.helpers import rows, run, write

PIECES = ["\\", "\n", "\r", "\t", "\\.", "\\N", '"', "é😀", "a", ""]


@pytest.mark.parametrize("height", [200, TALL_FRAME_ROWS])
@pytest.mark.parametrize("mark", ["", "\x1d", "\x1e", "\x1f"])
def test_values_arrive_as_they_are(adapter, height, mark):
    db, dice = adapter("postgresql"), random.Random(height)
    mixed = ["".join(dice.choices([*PIECES, mark], k=dice.randrange(4))) for _ in range(height)]
    columns = {
        "n": list(range(height)),
        "mixed": [dice.choice([text, None]) for text in mixed],
        "bytes": [text.encode() for text in mixed],
    }
    for number, rare in enumerate([*PIECES, mark]):  # each is alone in a column of plain values
        columns[f"rare_{number}"] = ["plain"] * (height - 1) + [rare]
    texts = ", ".join(f"{name} TEXT" for name in list(columns)[3:])
    run(db, f"CREATE TABLE t (n INT, mixed TEXT, bytes BYTEA, {texts})")
    write(db, "t", **columns)
    assert rows(db, "SELECT * FROM t ORDER BY n") == list(zip(*columns.values(), strict=True))
