"""Pieces of files and partitions, gathered into chunks and mapped to observations."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby

import msgspec
import polars as pl

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.radar.evaluator.queries import CARRIED, MESSAGE, ROWTIME, run_route
from airflow_redcap_etl.formats.radar.ksql.script import Route, Script
from airflow_redcap_etl.formats.radar.sources.base import (
    PIECE_BYTES,
    PIECE_MESSAGES,
    Part,
    Piece,
    Reject,
    Source,
)
from airflow_redcap_etl.formats.radar.sources.columns import to_columns


@dataclass(repr=False)
class Chunk:
    """A chunk commits as a whole. Its pieces are of one topic."""

    pieces: list[Piece]
    rows: pl.DataFrame = field(default_factory=pl.DataFrame)

    def __post_init__(self) -> None:
        self.numbers = [message.number for piece in self.pieces for message in piece.messages]
        self.has_record_times = self.pieces[0].partition is not None
        self._ends = list(accumulate(len(piece.messages) for piece in self.pieces))

    @property
    def reject_count(self) -> int:
        return sum(len(piece.rejects) for piece in self.pieces)

    def reject(self, message: int, column: str, reason: str, value: object) -> None:
        text = msgspec.json.encode(value, enc_hook=str).decode()
        piece = self.pieces[bisect_right(self._ends, message)]
        piece.rejects.append(Reject(self.numbers[message], column, reason, text))


def chunks(source: Source, script: Script, parts: Sequence[Part]) -> Iterator[Chunk]:
    by_name = {(route.origin.topic, route.name): route for route in script.routes}
    for (topic, names), alike in groupby(parts, lambda part: (part.topic, part.routes)):
        if any((topic, name) not in by_name for name in names):
            raise EtlError("A query was removed or renamed during the run.", "Start a new run.")
        routes = [by_name[topic, name] for name in names]
        streams = list(dict.fromkeys(route.origin for route in routes))
        for pieces in _gathered(piece for part in alike for piece in source.read(part, streams)):
            yield _mapped(Chunk(pieces), routes)


def _gathered(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Join small pieces, as most files hold a few records and each frame has a fixed cost."""
    gathered, weight, messages = [], 0, 0
    for piece in pieces:
        gathered.append(piece)
        weight, messages = weight + piece.weight, messages + len(piece.messages) + 1
        if weight >= PIECE_BYTES or messages >= PIECE_MESSAGES:
            yield gathered
            gathered, weight, messages = [], 0, 0
    if gathered:
        yield gathered


def _mapped(chunk: Chunk, routes: Sequence[Route]) -> Chunk:
    messages = [message for piece in chunk.pieces for message in piece.messages]
    partitions = [piece.partition for piece in chunk.pieces for _ in piece.messages]
    carried = pl.DataFrame(
        [range(len(messages)), [message.time for message in messages], partitions, chunk.numbers],
        schema=CARRIED,
        orient="col",
    )
    is_wanted = pl.Series([message.value is not None for message in messages], dtype=pl.Boolean)
    frames = []
    for stream in dict.fromkeys(route.origin for route in routes):
        columns, faults = to_columns(stream, messages)
        for number, name in faults.items():
            whole = {"key": messages[number].key, "value": messages[number].value}
            chunk.reject(number, name, f"not of the type that {stream.name} declares", whole)
        frame = columns.with_columns(carried)
        if frame.schema.get("TIME") == pl.Float64:  # a file has no record time, so TIME is used
            own_time = (pl.col("TIME") * 1000).cast(pl.Int64, strict=False)
            frame = frame.with_columns(pl.col(ROWTIME).fill_null(own_time))
        frame = frame.filter(is_wanted & ~carried[MESSAGE].is_in(list(faults)))
        frames += [run_route(route, frame) for route in routes if route.origin is stream]
    chunk.rows = pl.concat(frames)
    for piece in chunk.pieces:
        piece.messages = []
    return chunk
