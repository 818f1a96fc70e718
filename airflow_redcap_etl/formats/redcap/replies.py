"""The text of REDCap's replies, and the bytes in them that are not UTF-8."""

import json
import re
from collections import Counter
from collections.abc import Mapping

import msgspec

from airflow_redcap_etl.core.errors import listed

REPLACEMENT = "\ufffd"


def text_of(body: bytes | msgspec.Raw) -> str:
    """Decode a reply. REDCap passes on bytes that are not UTF-8, which become U+FFFD."""
    return str(body, errors="replace")


def count_bad_bytes(body: bytes, named_by: str | None = None) -> Counter[str]:
    """Count the bytes of a JSON reply that are not UTF-8, by key or by each row's ``named_by``."""
    counts: Counter[str] = Counter()
    if REPLACEMENT not in text_of(body):
        return counts
    reply = json.loads(body.decode(errors="surrogateescape"))
    for row in reply if isinstance(reply, list) else [reply]:
        for key, value in row.items():
            if isinstance(value, str) and not value.isascii():
                counts[row.get(named_by, key)] += len(re.findall("[\udc80-\udcff]", value))
    return +counts


def describe_bad_bytes(counts: Mapping[str, int], where: str) -> str:
    """Return a warning that says how many bytes were replaced, and in which fields."""
    named = [f"{name} ({count})" for name, count in sorted(counts.items())]
    return (
        f"{sum(counts.values())} bytes in {where} are not UTF-8, and were replaced with U+FFFD."
        f" They are in: {listed(named)}. To mend them, type the text again in REDCap."
    )
