"""Messages that were set aside, in ``_etl_rejects`` under their topic and position."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from airflow_redcap_etl.databases.staging import short_hash
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.radar.ksql.script import Script
from airflow_redcap_etl.formats.radar.sources.base import Piece

MAX_PLACE_CHARACTERS = 230  # with its number, a position fits record_id
_COLUMNS = ("table_name", "record_id", "field_name", "value", "reason")


def _place(piece: Piece) -> str:
    name = piece.part.name if piece.partition is None else f"partition {piece.partition}"
    if len(name) > MAX_PLACE_CHARACTERS:
        return f"{short_hash(name)}...{name[15 - MAX_PLACE_CHARACTERS :]}"
    return name


class RejectedMessages:
    """Reading a message again replaces its rejects, so those of a mended file disappear.

    A backfill maps only some of a message's rows, and so does a query that is catching up alone.
    They cannot tell whether an earlier reject still holds, so they leave it on record.
    """

    def __init__(self, script: Script, is_backfill: bool) -> None:
        self._routes, self._is_backfill = script.topics, is_backfill
        self._numbers: dict[str, dict[str, set[int]]] = {}  # by topic, and then by place

    def store(self, transaction: Transaction, pieces: Sequence[Piece]) -> None:
        rows = []
        for piece in pieces:
            topic, place = piece.part.topic, _place(piece)
            noted = self._noted(transaction, topic)[place]
            is_whole = not self._is_backfill and len(piece.part.routes) == len(self._routes[topic])
            if noted and is_whole:
                stale = {number for number in noted if number in piece.covers}
                transaction.rejects.remove([f"{place}:{number}" for number in stale], table=topic)
                noted -= stale
            new = [reject for reject in piece.rejects if is_whole or reject.number not in noted]
            noted.update(reject.number for reject in new)
            rows += [(topic, f"{place}:{r.number}", r.field, r.value, r.reason) for r in new]
        if rows:
            transaction.rejects.add(pl.DataFrame(rows, _COLUMNS, orient="row"))

    def _noted(self, transaction: Transaction, topic: str) -> dict[str, set[int]]:
        if topic not in self._numbers:
            self._numbers[topic] = defaultdict(set)
            for position in transaction.rejects.record_ids(table=topic):
                place, _, number = position.rpartition(":")
                self._numbers[topic][place].add(int(number))
        return self._numbers[topic]
