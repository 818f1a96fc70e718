"""Kafka topics. Offsets are kept with the rows, so no consumer group is joined or moved."""

import logging
import re
import time
from base64 import b64encode
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, unquote

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from msgspec.structs import replace

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME
from airflow_redcap_etl.core.errors import EtlError, TransientError, counted
from airflow_redcap_etl.core.run import Message as LogMessage
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.core.urls import connection_id
from airflow_redcap_etl.formats.radar.job import RadarJob
from airflow_redcap_etl.formats.radar.ksql.script import Stream
from airflow_redcap_etl.formats.radar.sources.base import (
    BACKFILL_SLACK,
    NO_MESSAGE,
    Message,
    Part,
    Piece,
    Reject,
    Source,
)
from airflow_redcap_etl.formats.radar.sources.columns import float_hook
from airflow_redcap_etl.formats.radar.sources.registry import Registry, UndecodableError

ANSWER_SECONDS = 20
SILENCE_SECONDS = 120
MESSAGES_AT_ONCE = 500
_JSON_BYTES_PER_BYTE = 4
_URL = re.compile(r"kafka(s?)://(?:([^:@/]*):([^@]*)@)?([\w.,:\[\]-]+)/?(?:\?(.*))?")
_DEFAULTS = {
    "group.id": "redcap-etl",
    "client.id": "redcap-etl",
    "queued.max.messages.kbytes": 16_384,
    "fetch.queue.backoff.ms": 10,  # at its default of 1 s, a small queue would starve us
    "fetch.wait.max.ms": 50,
}
_FIXED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
}
_PERMANENT = re.compile("AUTHENTICATION|AUTHORIZATION|SSL|SASL")


def client_options(job: RadarJob, run: Run) -> dict[str, Any]:
    """Return librdkafka's options: the URL's or the connection's, and then ``source_options``."""
    if job.source.startswith(AIRFLOW_SCHEME):
        options = dict(run.connections.service(connection_id(job.source), ("kafka",)).extra)
    elif url := _URL.fullmatch(job.source):
        is_secure, user, password, servers, query = url.groups()
        options = {"bootstrap.servers": servers}
        if user:
            login = {"sasl.username": unquote(user), "sasl.password": unquote(password)}
            options |= {"sasl.mechanism": "PLAIN", **login}
        transport = "SSL" if is_secure else "PLAINTEXT"
        options["security.protocol"] = f"SASL_{transport}" if user else transport
        options |= dict(parse_qsl(query or ""))
    else:
        raise EtlError(
            "'source' is not of the form kafka://user:password@host:port,host:port?option=value.",
            "Write an '@' in the password as %40.",
        )
    return _DEFAULTS | options | job.settings.source_options | _FIXED


class Kafka(Source):
    unit = "messages"

    def __init__(self, job: RadarJob, run: Run) -> None:
        self._label, self._run = job.source_label, run
        self._options = client_options(job, run)
        self._refusal: KafkaError | None = None
        self._consumer = run.resources.enter_context(closing(self._new_consumer()))
        ca_file = self._options.get("ssl.ca.location")
        self._registry = Registry(job.settings.schema_registry, ca_file, run)
        if job.settings.schema_registry:
            self._registry.connect()  # Airflow's connections are looked up from this thread

    def _new_consumer(self) -> Consumer:
        silent = logging.Logger("librdkafka", logging.CRITICAL + 1)
        try:
            return Consumer(self._options | {"error_cb": self._note, "logger": silent})
        except KafkaException as error:  # its text may quote a value, so only names are given
            named = [n for n in self._options if re.search(rf"\b{re.escape(n)}\b", str(error))]
            cause = f"Kafka's client refuses the options for {self._label}."
            raise EtlError(cause, f"Check {', '.join(named) or 'source_options'}.") from None

    def _note(self, error: KafkaError) -> None:
        """Keep a refused login or certificate, which the request shows only as a time-out."""
        if _PERMANENT.search(error.name()):
            self._refusal = error

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            self._consumer.poll(0)
            name = (self._refusal or error.args[0]).name().strip("_")
            cause = f"Kafka at {self._label} could not be read ({name})."
            if _PERMANENT.search(name):
                raise EtlError(cause, "Check the login, its rights and the certificates.") from None
            raise TransientError(cause, "Check the brokers' addresses and protocol.") from None

    @cached_property
    def _cluster(self) -> Any:
        with self._translating_errors():  # asking for one topic by name could create it
            return self._consumer.list_topics(timeout=ANSWER_SECONDS)

    def identity(self) -> object:
        return self._cluster.cluster_id

    def check(self, streams: Sequence[Stream]) -> None:
        if any("AVRO" in (stream.key_format, stream.value_format) for stream in streams):
            self._registry.ask("schemas/ids/1")

    def parts(self, topics: Collection[str]) -> list[Part]:
        found = []
        for topic in sorted(self._cluster.topics.keys() & topics):
            for number in sorted(self._cluster.topics[topic].partitions):
                with self._translating_errors():
                    place = TopicPartition(topic, number)
                    if not (ends := self._consumer.get_watermark_offsets(place, ANSWER_SECONDS)):
                        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
                low, high = ends
                # Offsets mean nothing in another cluster.
                name = f"{self._cluster.cluster_id}/{topic}/{number}"
                found.append(Part(topic, name, str(high), high - low, earliest=low))
        return found

    def unread(self, part: Part, position: str | None) -> Part | None:
        """A position is the next offset, then the offset and time of the last message read."""
        if position is None:
            return part if part.size else None
        offset, last_offset, last_time = map(int, position.split())
        if (lost := part.earliest - offset) > 0 or offset > int(part.end):  # or it was made anew
            return replace(_from(part, part.earliest), lost=max(lost, 0))
        left = replace(_from(part, offset), last_read=(last_offset, last_time))
        return left if left.size else None

    def _is_made_anew(self, part: Part) -> bool:
        """Recognise a new topic of the same name that has grown past the old one's offsets."""
        if (offset := part.last_read[0]) < part.earliest:
            return False
        with closing(self._records(_from(part, offset))) as records:
            found = next(records)
        return not found.error() and found.offset() == offset and _identity(found) != part.last_read

    def during(self, part: Part, start: datetime | None, end: datetime | None) -> Part | None:
        """Narrow the part by the interval's start only, as a phone may upload weeks late."""
        if start:
            milliseconds = max(int((start - BACKFILL_SLACK).timestamp() * 1000), 0)
            with self._translating_errors():
                asked = [TopicPartition(part.topic, _number(part), milliseconds)]
                (first,) = self._consumer.offsets_for_times(asked, ANSWER_SECONDS)
            if 0 <= first.offset < int(part.end):  # not every broker can search by time
                return replace(part, size=min(part.size, int(part.end) - first.offset))
        return part if part.size else None

    def batches(self, parts: Sequence[Part]) -> list[list[Part]]:
        groups: dict[str, list[Part]] = {}
        for part in parts:
            groups.setdefault(part.name, []).append(part)
        return list(groups.values())

    def backlog(self, parts: Sequence[Part]) -> int:
        return sum(max(part.size for part in group) for group in self.batches(parts))

    def read(self, part: Part, streams: Sequence[Stream]) -> Iterator[Piece]:
        if self._is_made_anew(part):
            self._run.log(LogMessage(f"{part.topic} was made anew, so it is read from its start."))
            part = _from(part, part.earliest)
        end, last_read = int(part.end), part.last_read
        has_key = any(column.is_key for stream in streams for column in stream.columns)
        key = self._registry.decoder(
            streams[0].key_format if has_key else "NONE", float_hook(streams)
        )
        value = self._registry.decoder(streams[0].value_format, float_hook(streams))
        piece = Piece(part, range(end - part.size, end), partition=_number(part))
        if part.lost:
            text = f"Kafka deleted {counted(part.lost, 'message')} of {part.topic} unread."
            self._run.log(LogMessage(f"{text} Load them from the exported files.", "warning"))
            first, reason = part.earliest - part.lost, "deleted by Kafka before it was read"
            piece.rejects.append(
                Reject(first, "message", reason, f"offsets {first} to {part.earliest - 1}")
            )
        for record in self._records(part):
            offset, raw_key, raw = record.offset(), record.key(), record.value()
            if record.error() or offset >= end:
                # An open transaction can hide the rest, which is then for a later run.
                piece.position = _position(min(offset, end), last_read)
                break
            if piece.is_full:
                piece.covers = range(piece.covers.start, offset)
                piece.position = _position(offset, last_read)
                yield piece
                piece = Piece(part, range(offset, end), partition=piece.partition)
            last_read = _identity(record)
            if raw is None:  # a tombstone, which streams pass over
                continue
            piece.weight += len(raw) * _JSON_BYTES_PER_BYTE
            try:
                message = Message(
                    offset, key(raw_key) if raw_key else None, value(raw), _time(record)
                )
                piece.messages.append(message)
            except UndecodableError as error:
                kept = " ".join(b64encode(each or b"").decode() for each in (raw_key, raw))
                piece.rejects.append(Reject(offset, "message", str(error), kept))
        yield piece

    def _records(self, part: Part) -> Generator[Any, None, None]:
        """Yield the records from the part's start on, and one for the end of the partition."""
        # A consumer of its own: a failed try may still be reading ahead, and would take messages.
        with closing(self._new_consumer()) as consumer, self._translating_errors():
            consumer.assign([TopicPartition(part.topic, _number(part), int(part.end) - part.size)])
            heard_at = time.monotonic()
            while time.monotonic() - heard_at < SILENCE_SECONDS:
                for record in consumer.consume(MESSAGES_AT_ONCE, 0.05):
                    error = record.error()
                    # librdkafka looks up its group even so, and reads on if it is refused.
                    if error and error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                        continue
                    if error and error.code() != KafkaError._PARTITION_EOF:
                        raise KafkaException(error)
                    yield record
                    heard_at = time.monotonic()
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))


def _from(part: Part, offset: int) -> Part:
    return replace(part, size=int(part.end) - offset, last_read=NO_MESSAGE, lost=0)


def _identity(record: Any) -> tuple[int, int]:
    return record.offset(), record.timestamp()[1]


def _position(offset: int, last_read: tuple[int, int]) -> str:
    return " ".join(map(str, (offset, *last_read)))


def _number(part: Part) -> int:
    return int(part.name.rpartition("/")[2])


def _time(record: Any) -> int | None:
    kind, milliseconds = record.timestamp()
    return int(milliseconds) if kind else None
