"""A record export's JSON, checked and boiled down to the text of its cells.

This is the one costly step that holds the interpreter's lock, so a large load gives it to a
second process, and this module imports little.

Where a project has events or repeating forms, each row is blank in all forms but a few. Those
*gaps* are most of the reply. They are recognised by comparing bytes, and are never decoded.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple

from airflow_redcap_etl.formats.redcap.replies import REPLACEMENT, count_bad_bytes, text_of

USUAL_SEPARATOR = "\x1f"
GAP_SEPARATOR = "\x1e"  # stands for the usual one within a gap, which thus splits off as one cell
MOST_SHAPES = 500  # each has a decoder, which takes a moment to make
_BOTH_SEPARATORS = (USUAL_SEPARATOR + GAP_SEPARATOR).encode()
Places = tuple[int | None, ...]  # for each column, which of a row's cells it is; None in a gap


class MissingColumnError(ValueError):
    """A row lacks a column that the export had when the run was planned. The text is its name."""


class Gaps(msgspec.Struct):
    """Where the rows' cells are. Rows with the same gaps have the same *shape*."""

    places: list[Places]  # by shape
    widths: list[int]  # by shape, the number of cells, of which each gap is one
    shapes: list[int]  # by row


class Cells(msgspec.Struct):
    text: bytes  # row after row
    separator: str
    records: dict[str, list[int]]  # the numbers of each record's rows
    bad_bytes: dict[str, int]  # by column
    row_sizes: list[int]  # in bytes
    gaps: Gaps | None


def rare_separator() -> str:
    """Return a separator for cells of which one holds the usual one."""
    return f"<{secrets.token_hex(16)}>"


class _Form(NamedTuple):
    columns: Sequence[str]
    opening: bytes  # how its JSON begins
    blank: bytes  # all its JSON, in a row that does not hold it


class _Shape:
    """Decodes the rows that lack some forms."""

    def __init__(
        self, columns: Sequence[str], needed: Collection[str], kept: set[str], blank: set[str]
    ) -> None:
        # Unread columns are decoded too, and all in the order in which they arrive: msgspec
        # tries the next attribute first, but compares any other key with every one of them.
        defaults: dict[str, Any] = {}
        self.picked: list[int] = []
        places: list[int | None] = []
        for is_gap, run in groupby(columns, blank.__contains__):
            if not is_gap:
                for name in run:
                    if name in kept:
                        places.append(len(self.picked))
                        self.picked.append(len(defaults))
                    defaults[name] = msgspec.NODEFAULT if name in needed else ""
            elif count := len(kept.intersection(run)):
                places += [None] * count
                self.picked.append(len(defaults))
                defaults[secrets.token_hex(8)] = GAP_SEPARATOR * (count - 1)
        self.places = tuple(places)
        self.pick = _picker(self.picked) if len(self.picked) < len(defaults) else None
        keys = {f"c{number}": key for number, key in enumerate(defaults)}
        fields = [(name, str | int | None, defaults[key]) for name, key in keys.items()]
        self.attributes = {key: name for name, key in keys.items()}
        self.type = msgspec.defstruct("Row", fields, rename=keys, kw_only=True, gc=False)
        self.decode = msgspec.json.Decoder(self.type).decode


class Reader:
    """Reads replies whose rows have these ``columns``, of which the first is the record id.

    The cells are those of the ``kept`` columns, which are in the same order and begin with the
    record id too. ``instance`` is the column that usually holds numbers. ``leading`` is how many
    columns come before the forms, or None if every row holds every form.
    """

    def __init__(
        self,
        columns: Sequence[str],
        needed: Collection[str],
        kept: Sequence[str],
        instance: str,
        leading: int | None,
    ) -> None:
        self._columns, self._needed, self._kept = columns, needed, set(kept)
        self._instance = instance
        self._opening = b"{%b:" % msgspec.json.encode(columns[0])
        self._forms = _forms(columns[leading:]) if leading else []
        self._whole = _Shape(columns, needed, self._kept, set())
        self._shapes = {0: self._whole}  # by a bit for each blank form

    def __call__(self, body: bytes) -> Cells:
        """Read a list of full rows, or raise a ValueError that quotes nothing of the body."""
        try:
            cells = self._cells(self._without_gaps(body), USUAL_SEPARATOR)
            if _separators_in(cells.text) == len(cells.row_sizes) * len(self._kept) - 1:
                return cells
        except (ValueError, RecursionError):
            pass  # it is laid out otherwise or is broken, and the plain way tells which
        return self._read_plainly(body)

    def _read_plainly(self, body: bytes) -> Cells:
        reply = text_of(body)
        try:
            rows = msgspec.json.decode(reply, type=list[self._whole.type])  # type: ignore[name-defined]
        except msgspec.ValidationError as error:  # names types and our own columns, never values
            if missing := re.search(r"missing required field `(\w+)`", str(error)):
                raise MissingColumnError(missing[1]) from None
            raise ValueError(f"The reply is not a list of whole rows ({error}).") from None
        except (ValueError, RecursionError):
            raise ValueError("The reply is not valid JSON.") from None
        bad_bytes = dict(count_bad_bytes(body)) if REPLACEMENT in reply else {}
        del reply  # a page is large, and its rows are about to be copied
        shaped = [(self._whole, row) for row in rows]
        cells = self._cells(shaped, USUAL_SEPARATOR)
        if rows and cells.text.count(USUAL_SEPARATOR.encode()) >= len(rows) * len(self._kept):
            cells = self._cells(shaped, rare_separator())
        cells.bad_bytes = bad_bytes
        return cells

    def _without_gaps(self, body: bytes) -> Iterator[tuple[_Shape, Any]]:
        """Decode row by row. A quote within a value is escaped, so no value passes for a key."""
        find, is_at, forms = body.find, body.startswith, self._forms
        start = find(self._opening)
        if start < 0 or body[:start].strip() != b"[":
            raise ValueError
        while start >= 0:
            at, pieces, gaps, bit = start, [], 0, 1
            for _, opening, blank in forms:
                if (at != start or not gaps) and (at := find(opening, at)) < 0:
                    raise ValueError
                if is_at(blank, at):
                    if at != start:
                        pieces.append(body[start:at])
                    start = at = at + len(blank)
                    gaps |= bit
                else:
                    at += 1
                bit += bit
            following = find(self._opening, at + (at == start and not gaps))
            rest = body[start : following if following >= 0 else None].rstrip()
            if not rest.endswith(b"," if following >= 0 else b"]"):
                raise ValueError
            pieces.append(rest[:-1])
            shape = self._shapes.get(gaps) or self._new_shape(gaps)
            yield shape, shape.decode(b"".join(pieces))
            start = following

    def _new_shape(self, gaps: int) -> _Shape:
        if len(self._shapes) >= MOST_SHAPES:
            raise ValueError
        forms = (form for number, form in enumerate(self._forms) if gaps >> number & 1)
        blank = {name for form in forms for name in form.columns}
        shape = _Shape(self._columns, self._needed, self._kept, blank)
        return self._shapes.setdefault(gaps, shape)

    def _cells(self, rows: Iterable[tuple[_Shape, Any]], separator: str) -> Cells:
        records: dict[str, list[int]] = {}
        lines, shapes, numbers = list[bytes](), [], dict[_Shape, int]()
        for shape, row in rows:
            if row.c0 in ("", None):
                raise ValueError("A row of the reply has no record id.")
            records.setdefault(str(row.c0), []).append(len(lines))
            if numbered := shape.attributes.get(self._instance):
                setattr(row, numbered, str(getattr(row, numbered) or ""))
            cells = shape.pick(astuple(row)) if shape.pick else astuple(row)
            try:
                line = separator.join(cells)
            except TypeError:
                line = separator.join("" if cell is None else str(cell) for cell in cells)
            lines.append(line.encode())
            shapes.append(numbers.setdefault(shape, len(numbers)))
        gaps = None
        if numbers.keys() - {self._whole}:
            gaps = Gaps([s.places for s in numbers], [len(s.picked) for s in numbers], shapes)
        text = separator.encode().join(lines)
        return Cells(text, separator, records, {}, list(map(len, lines)), gaps)


def _forms(columns: Sequence[str]) -> list[_Form]:
    """Cut the columns after each form's status. A wrong cut would cost only time."""
    ends = [number for number, name in enumerate(columns, 1) if name.endswith("_complete")]
    forms = []
    for start, end in pairwise(dict.fromkeys([0, *ends, len(columns)])):
        keys = [b",%b:" % msgspec.json.encode(name) for name in columns[start:end]]
        forms.append(_Form(columns[start:end], keys[0], b'""'.join([*keys, b""])))
    return forms


def _picker(places: list[int]) -> "itemgetter[Any]":
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))


def _separators_in(text: bytes) -> int:
    return len(text) - len(text.translate(None, _BOTH_SEPARATORS))
