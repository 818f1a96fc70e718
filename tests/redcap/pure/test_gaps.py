"""Skipping the forms that a row does not hold changes nothing but the time."""

import json
import random

import pytest

from airflow_redcap_etl.formats.redcap import cells
from airflow_redcap_etl.formats.redcap.cells import MissingColumnError
from airflow_redcap_etl.formats.redcap.transform import Decoder
from airflow_redcap_etl.formats.redcap.transform.export import Export
from tests.redcap.pure.designs import design, field, schema_of

KEYS = ["record_id", "redcap_event_name", "redcap_repeat_instrument", "redcap_repeat_instance"]
FORMS = [["a", "b", "one_complete"], ["two_complete"], ["c", "d", "e", "three_complete"], ["f"]]
COLUMNS = [*KEYS, *(name for form in FORMS for name in form)]
SCHEMA = schema_of(design(field("record_id"), field("a"), field("b")))
LOOKALIKES = [',"c":"","d":"","e":"","three_complete":""', '},{"record_id":', '",', "\\", "]"]
VALUES = ["", "", "1", "é😀", 7, None, *LOOKALIKES]


def random_rows(rng, values):
    rows = []
    for _ in range(rng.randint(1, 12)):
        row = dict(zip(KEYS, [rng.choice("123"), "e", "", rng.choice(["", 2])], strict=True))
        for form in FORMS:
            is_held = rng.random() < 0.4
            row |= {name: rng.choice(values) if is_held else "" for name in form}
        rows.append(row)
    return rows


def as_redcap_sends(rows, between=","):
    lines = (json.dumps(row, separators=(",", ":"), ensure_ascii=False) for row in rows)
    return f"[{between.join(lines)}]".encode()


def text_of(value):
    return "" if value is None else str(value)


@pytest.mark.parametrize("seed", range(40))
def test_every_cell_is_read_as_it_was_sent(seed):
    rng = random.Random(seed)
    values = VALUES + (["\x1e", "\x1f"] if seed % 4 == 0 else [])
    kept = [name for name in COLUMNS if name in KEYS or seed % 2 or rng.random() < 0.6]
    decoder, pages, sent = Decoder(SCHEMA, COLUMNS, kept=kept), [], []
    for number in range(3):
        rows = [
            row | {"record_id": f"{number}{row['record_id']}"} for row in random_rows(rng, values)
        ]
        spaced = json.dumps(rows, indent=1).encode()
        page = decoder.decode(
            rng.choice([as_redcap_sends(rows), as_redcap_sends(rows, ",\n"), spaced])
        )
        lines = [page.separator.join(text_of(row[name]) for name in kept) for row in rows]
        assert page.text.decode() == page.separator.join(lines)
        pages.append(page.without(["11"]))
        sent += (rows[n] for numbers in pages[-1].records.values() for n in numbers)
    export = Export(SCHEMA, pages)
    found = export.read(kept, export.rows["row"])
    assert {name: found[name].to_list() for name in kept} == {
        name: [text_of(row[name]) for row in sent] for name in kept
    }


def blank_row(**values):
    return dict.fromkeys(COLUMNS, "") | {"record_id": "1"} | values


def test_neighbouring_blank_forms_are_one_cell():
    page = Decoder(SCHEMA, COLUMNS).decode(as_redcap_sends([blank_row(), blank_row(f="x")], ",\n"))
    assert page.cell_count == len(page.cells()) == 2 * len(KEYS) + 1 + 2


def test_rows_of_more_shapes_than_are_kept_are_read_too(monkeypatch):
    monkeypatch.setattr(cells, "MOST_SHAPES", 2)
    rows = [blank_row(a="x"), blank_row(c="y")]
    page = Decoder(SCHEMA, COLUMNS).decode(as_redcap_sends(rows))
    assert page.text.decode().split("\x1f") == [value for row in rows for value in row.values()]


def test_a_row_that_lacks_a_blank_column_is_refused():
    short = {name: value for name, value in blank_row().items() if name != "b"}
    with pytest.raises(MissingColumnError, match=r"^b$"):
        Decoder(SCHEMA, COLUMNS).decode(as_redcap_sends([short, blank_row()]))


def test_a_reply_that_is_cut_short_anywhere_is_refused():
    body = as_redcap_sends([blank_row(a="]"), blank_row(), blank_row(f="}]")])
    decoder = Decoder(SCHEMA, COLUMNS)
    for size in range(len(body)):
        with pytest.raises(ValueError, match="reply"):
            decoder.decode(body[:size])
