"""Memory follows the limits in bytes, however long the values are."""

import random

from airflow_redcap_etl.formats.redcap import extraction
from tests.support.loads import load, said
from tests.support.projects import field, project


def test_long_notes_come_in_small_pages_and_in_order(redcap, sqlite, configure, monkeypatch):
    for name, limit in {"PAGE": 4_000, "CHUNK": 16_000, "REPLY": 24_000}.items():
        monkeypatch.setattr(extraction, f"BYTES_PER_{name}", limit)
    held, chunks = [], extraction.Extraction.chunks

    def measured(self, when_fetched):
        for chunk in chunks(self, when_fetched):
            held.append(sum(len(page.packed) for page in chunk))
            yield chunk

    monkeypatch.setattr(extraction.Extraction, "chunks", measured)
    lengths = [1] * 100 + random.Random(1).choices([1, 900, 3000], k=200) + [30_000]
    notes = [{"record_id": n, "note": "x" * length} for n, length in enumerate(lengths, 1)]
    study = redcap.serve(project(field("note", "notes"), records=notes))

    result = load(configure(study, sqlite, settings={"requests_per_minute": 100_000}))

    assert sqlite.rows("SELECT LENGTH(note) FROM main ORDER BY main_id") == [(n,) for n in lengths]
    assert max(held) < 50_000 < sum(held) / 5
    assert "Trying again" not in said(result)
