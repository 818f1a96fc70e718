"""A record export's JSON, checked and boiled down to the text of its cells.

This is the one costly step that holds the interpreter's lock, so a large load runs it aside, and
this module imports little.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import astuple

USUAL_SEPARATOR = "\x1f"


class Cells(msgspec.Struct):
    text: bytes  # row after row
    separator: str
    records: dict[str, list[int]]  # the numbers of each record's rows


def reader(columns: Sequence[str], needed: set[str], instance: str) -> Callable[[bytes], Cells]:
    """The first column is the record id. ``instance`` is the one that usually holds numbers."""
    # Unread columns are decoded too, and all in the order in which they arrive: msgspec
    # tries the next attribute first, but compares any other key with every one of them.
    attributes = {f"c{number}": name for number, name in enumerate(columns)}
    numbered = next((a for a, name in attributes.items() if name == instance), None)
    fields = [
        (a, str | int | None, msgspec.NODEFAULT if name in needed else "")
        for a, name in attributes.items()
    ]
    row_type = msgspec.defstruct("Row", fields, rename=attributes, kw_only=True, gc=False)
    decode = msgspec.json.Decoder(list[row_type]).decode  # type: ignore[valid-type]

    def read(body: bytes) -> Cells:
        """Raises ValueError, which quotes nothing of the body, unless it is a list of full rows."""
        try:
            rows: list[Any] = decode(body)
        except msgspec.ValidationError as error:  # names types and our own columns, never values
            raise ValueError(f"The reply is not a list of whole rows ({error}).") from None
        except (ValueError, RecursionError):
            raise ValueError("The reply is not valid JSON.") from None
        records: dict[str, list[int]] = {}
        for number, row in enumerate(rows):
            if numbered:
                setattr(row, numbered, str(getattr(row, numbered) or ""))
            if row.c0 in ("", None):
                raise ValueError("A row of the reply has no record id.")
            records.setdefault(str(row.c0), []).append(number)
        text = _joined(rows, separator := USUAL_SEPARATOR)
        if rows and text.count(separator.encode()) >= len(rows) * len(columns):  # a value has it
            text = _joined(rows, separator := f"<{secrets.token_hex(16)}>")
        return Cells(text, separator, records)

    return read


def _joined(rows: list[Any], separator: str) -> bytes:
    lines = []
    for cells in map(astuple, rows):
        try:
            line = separator.join(cells)
        except TypeError:
            line = separator.join("" if cell is None else str(cell) for cell in cells)
        lines.append(line.encode())
    return separator.encode().join(lines)
