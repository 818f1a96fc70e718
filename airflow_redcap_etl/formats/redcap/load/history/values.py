"""A record's values as history holds them: packed for storing, and unpacked for comparing."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import msgspec
import zstandard

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.redcap.cells import USUAL_SEPARATOR, rare_separator
from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT
from airflow_redcap_etl.formats.redcap.transform import Page

# The event, instrument and instance, and the number of earlier rows that have all three too.
RowKey = tuple[str, str, str, int]
# A record's rows in REDCap's order, each with its values that are not blank. Empty if it has gone.
Rows = dict[RowKey, dict[str, str]]
KEY_COLUMNS = (EVENT, INSTRUMENT, INSTANCE)
_SEPARATOR = USUAL_SEPARATOR.encode()


class DamagedError(EtlError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The stored history was altered or damaged: {what}.",
            "Restore the tables whose names begin with _etl_history from a backup.",
        )


def compressor() -> Callable[[bytes], bytes]:
    """Return a function that compresses, for use by one thread at a time."""
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress


def decompressed(content: bytes) -> bytes:
    try:
        return zstandard.decompress(content)
    except zstandard.ZstdError:
        raise DamagedError("some of its values cannot be read") from None


class Packer:
    """Writes a record as the text of its cells, row after row. The first column is its id.

    If a value holds the separator, the text is the separator and then a JSON list of the cells.
    """

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)
        self._named = hashlib.sha256(msgspec.json.encode(columns))

    def texts(self, page: Page) -> Iterator[tuple[str, bytes]]:
        """Yield the id and the text of each of a page's records."""
        assert page.columns == self.columns
        is_usual = page.separator == USUAL_SEPARATOR
        for record, text in page.texts():
            yield record, text if is_usual else _joined(text.decode().split(page.separator))

    def digest(self, text: bytes) -> str:
        """Return a digest of the values together with the names of their columns."""
        digest = self._named.copy()
        digest.update(text)
        return digest.hexdigest()

    def rows(self, text: bytes) -> Rows:
        cells, names, rows = _cells(text), self.columns[1:], Rows()
        for start in range(0, len(cells), len(self.columns)):
            line = cells[start + 1 : start + len(self.columns)]
            values = {name: cell for name, cell in zip(names, line, strict=True) if cell}
            event, instrument, instance = (values.pop(name, "") for name in KEY_COLUMNS)
            duplicates = 0
            while (event, instrument, instance, duplicates) in rows:
                duplicates += 1
            rows[event, instrument, instance, duplicates] = values
        return rows

    def text(self, record: str, rows: Rows) -> bytes:
        cells, blank = list[str](), dict.fromkeys(self.columns[1:], "")
        for key, values in rows.items():
            keyed = {name: part for name, part in zip(KEY_COLUMNS, key[:3], strict=True) if part}
            cells += (record, *(blank | keyed | values).values())
        return _joined(cells)

    def page(self, texts: Sequence[tuple[str, bytes]]) -> Page:
        """Return these records as if REDCap had just exported them."""
        records, cells, width = {}, list[str](), len(self.columns)
        for record, text in texts:
            first = len(cells) // width
            cells += _cells(text)
            records[record] = list(range(first, len(cells) // width))
        is_usual = not any(text.startswith(_SEPARATOR) for _, text in texts)
        separator = USUAL_SEPARATOR if is_usual else rare_separator()
        return Page(self.columns, separator.join(cells).encode(), separator, records)


def _joined(cells: list[str]) -> bytes:
    text = USUAL_SEPARATOR.join(cells).encode()
    return text if text.count(_SEPARATOR) < len(cells) else _SEPARATOR + msgspec.json.encode(cells)


def _cells(text: bytes) -> list[str]:
    if text.startswith(_SEPARATOR):
        return msgspec.json.decode(text[1:], type=list[str])
    return text.decode().split(USUAL_SEPARATOR)


class Undo(msgspec.Struct, frozen=True, array_like=True):
    """What turns a record back into what it was: its rows then, with the values that differed."""

    rows: list[tuple[RowKey, dict[str, str]]]

    @classmethod
    def of(cls, old: Rows, new: Rows) -> "Undo":
        return cls([(key, _differing(values, new.get(key, {}))) for key, values in old.items()])

    @classmethod
    def unpack(cls, content: bytes) -> "Undo":
        return msgspec.json.decode(decompressed(content), type=cls)

    def pack(self) -> bytes:
        return compressor()(msgspec.json.encode(self))

    def applied_to(self, new: Rows) -> Rows:
        old = Rows()
        for key, differing in self.rows:
            values = new.get(key, {})
            old[key] = {n: v for n, v in (values | differing).items() if v} if differing else values
        return old


def _differing(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    if old == new:
        return {}
    gained = {name: "" for name in new if name not in old}
    return {name: value for name, value in old.items() if new.get(name) != value} | gained


class Checksum:
    """The sum of records' digests. Their order does not count, and one can be taken out again."""

    def __init__(self, text: str = "0") -> None:
        self._total = int(text, 16)

    def add(self, digest: str) -> None:
        self._total += int(digest, 16)

    def remove(self, digest: str) -> None:
        self._total -= int(digest, 16)

    def __str__(self) -> str:
        return f"{self._total % 2**256:064x}"
