"""What a source offers: parts that are read in pieces, and a position within each part."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec import Struct

from airflow_redcap_etl.formats.radar.ksql.script import Stream

# How much is decoded at once, measured as JSON.
PIECE_BYTES = 10 << 20
PIECE_MESSAGES = 20_000
# How far a message's own time may be from its observations', for a backfill to find it.
BACKFILL_SLACK = timedelta(days=1)
NO_MESSAGE = (-1, -1)  # in place of a message's offset and time


class Part(Struct, frozen=True, array_like=True):
    """A part is a file, or a partition's range of offsets."""

    topic: str
    name: str
    end: str  # the position once it is read: a file's version, or the next offset
    size: int  # bytes, or messages
    routes: tuple[str, ...] = ()  # the names of the routes that have yet to read it
    earliest: int = 0  # the first offset that Kafka still has
    last_read: tuple[int, int] = NO_MESSAGE  # the last message read: its offset and time
    lost: int = 0  # messages before the earliest that Kafka deleted unread


class Message(NamedTuple):
    number: int  # its line or offset
    key: Any
    value: Any
    time: int | None = None  # Kafka's, in milliseconds


class Reject(NamedTuple):
    number: int
    field: str
    reason: str
    value: str


@dataclass(repr=False)
class Piece:
    part: Part
    covers: range  # the lines or offsets that it accounts for
    messages: list[Message] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    weight: int = 0  # in bytes of JSON
    position: str | None = None  # where to go on from; None to read the part again
    partition: int | None = None

    @property
    def is_full(self) -> bool:
        return self.weight >= PIECE_BYTES or len(self.messages) >= PIECE_MESSAGES


class Source(ABC):
    unit: str  # what lag is counted in

    @abstractmethod
    def identity(self) -> object:
        """Return what tells this source from another, but not from itself with a new login."""

    @abstractmethod
    def parts(self, topics: Collection[str]) -> list[Part]:
        """Return everything that there is now, in the order in which to read it."""

    @abstractmethod
    def unread(self, part: Part, position: str | None) -> Part | None:
        """Return what is left of a part after a stored position."""

    @abstractmethod
    def during(self, part: Part, start: datetime | None, end: datetime | None) -> Part | None:
        """Return what of a part may hold observations of this time."""

    @abstractmethod
    def batches(self, parts: Sequence[Part]) -> list[list[Part]]: ...

    @abstractmethod
    def backlog(self, parts: Sequence[Part]) -> int:
        """Return the parts' size in ``unit``."""

    @abstractmethod
    def read(self, part: Part, streams: Sequence[Stream]) -> Iterator[Piece]:
        """Yield at least one piece. ``streams`` are those declared on its topic."""

    def check(self, streams: Sequence[Stream]) -> None:  # noqa: B027
        """Raise if reading would need something more that is out of reach."""
