"""The streams of a folder's files, and the routes by which messages become observations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from airflow_redcap_etl.core.errors import ConfigError, Problem, raise_on_errors, suggestion
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.radar.ksql.statements import parse_statements
from airflow_redcap_etl.formats.radar.ksql.syntax import (
    Column,
    CreateStream,
    Insert,
    Place,
    Select,
    Statement,
)

OUTPUT_STREAM, OUTPUT_TOPIC = "OBSERVATIONS", "ksql_observations"
OUTPUT_TYPES = ("VARCHAR", "DOUBLE", "DECIMAL", "INT", "BIGINT", "BOOLEAN", "TIMESTAMP")
FORMATS = ("AVRO", "JSON", "JSON_SR", "KAFKA", "NONE")
MAX_ROUTES = 1000
MAX_CHAIN = 50
_SUPPORTED = ("kafka_topic", "format", "key_format", "value_format", "query_id")
_ABOUT_TIME = ("timestamp", "timestamp_format")
_ABOUT_STORAGE = ("partitions", "replicas", "retention_ms")  # of topics that are never written


@dataclass(frozen=True, eq=False)
class Stream:
    place: Place
    name: str
    topic: str
    columns: tuple[Column, ...]  # none if a select defines them
    key_format: str
    value_format: str
    time_column: str = ""  # the one that gives ROWTIME
    time_pattern: str = ""  # if that is text


class Hop(NamedTuple):
    query: str  # its name, under which its positions are stored
    select: Select
    target: Stream


@dataclass(frozen=True)
class Route:
    """A route is a topic's stream, and the queries that take its messages to the output."""

    origin: Stream
    hops: tuple[Hop, ...]

    @property
    def name(self) -> str:
        return " > ".join(hop.query for hop in self.hops)


@dataclass
class Script:
    output: Stream
    routes: list[Route]
    warnings: list[Problem]

    @property
    def topics(self) -> dict[str, list[Route]]:
        topics = defaultdict(list)
        for route in self.routes:
            topics[route.origin.topic].append(route)
        return dict(topics)


def read_script(files: Iterable[Path], folder: Path) -> Script:
    """Read the files, or raise ConfigError with the first syntax error of each file."""
    statements: list[Statement] = []
    problems: list[Problem] = []
    for file in files:
        try:
            statements += parse_statements(read_text(file), file)
        except ConfigError as error:
            problems += error.problems
    raise_on_errors(problems)
    graph = _Graph()
    # Streams first, so that the order of the files cannot matter.
    for statement in sorted(statements, key=lambda each: not isinstance(each, CreateStream)):
        graph.add(statement)
    return graph.script(folder)


@dataclass
class _Graph:
    streams: dict[str, Stream] = field(default_factory=dict)
    hops: list[Hop] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    inserts: Counter[Path] = field(default_factory=Counter)

    def add(self, statement: Statement) -> None:
        place, properties = statement.place, statement.properties
        timed = _ABOUT_TIME if isinstance(statement, CreateStream) else ()
        for name, value in properties.items():
            is_default = (name, value.lower()) == ("auto.offset.reset", "earliest")
            if name not in (*_SUPPORTED, *_ABOUT_STORAGE, *timed) and not is_default:
                self._warn(place, f"'{name}' has no effect here.")
        if isinstance(statement, CreateStream):
            self._create(statement)
        elif isinstance(statement, Insert):
            self.inserts[place.file] += 1
            name = properties.get("query_id") or f"{place.file.name}#{self.inserts[place.file]}"
            if any(hop.query == name for hop in self.hops):
                raise place.error(f"Another query is also called '{name}'.", "Change a QUERY_ID.")
            self.hops.append(Hop(name, statement.select, self._stream(statement.target, place)))

    def _warn(self, place: Place, cause: str) -> None:
        self.warnings.append(Problem(cause, "", place.file, place.line, is_warning=True))

    def _create(self, statement: CreateStream) -> None:
        place, name, properties = statement.place, statement.name, statement.properties
        if name in self.streams:
            if statement.if_absent:
                return
            raise place.error(f"Stream {name} is created twice.", "Remove or rename one.")
        if len({column.name for column in statement.columns}) < len(statement.columns):
            raise place.error(f"Stream {name} has two columns of one name.", "Rename one.")
        if not statement.select and "kafka_topic" not in properties:
            raise place.error(f"Stream {name} has no topic.", "Add WITH (kafka_topic = '...').")
        formats = [
            properties.get(f"{part}_format", properties.get("format", "AVRO")).upper()
            for part in ("key", "value")
        ]
        if unknown := [each for each in formats if each not in FORMATS]:
            fix = f"Use one of: {', '.join(FORMATS)}."
            raise place.error(f"The format {unknown[0]} is not supported.", fix)
        topic = properties.get("kafka_topic", name)
        column = properties.get("timestamp", "")
        column = column.strip("`") if column.startswith("`") else column.upper()
        pattern = properties.get("timestamp_format", "")
        self.streams[name] = Stream(
            place, name, topic, statement.columns, formats[0], formats[1], column, pattern
        )
        if statement.select:
            self.hops.append(Hop(name, statement.select, self.streams[name]))

    def _stream(self, name: str, place: Place) -> Stream:
        if name not in self.streams:
            fix = suggestion(name, self.streams) or "Add the file that creates it."
            raise place.error(f"There is no stream {name}.", fix)
        return self.streams[name]

    def script(self, folder: Path) -> Script:
        on_topic = [stream for stream in self.streams.values() if stream.topic == OUTPUT_TOPIC]
        output = self.streams.get(OUTPUT_STREAM) or next(iter(on_topic), None)
        if output is None or not output.columns:
            cause = f"No file declares the stream {OUTPUT_STREAM} with its columns."
            raise ConfigError(Problem(cause, "Add RADAR-base's base file.", folder))
        kinds = {column.name: column.type.name for column in output.columns}
        if kinds.get("OBSERVATION_TIME") != "TIMESTAMP":
            raise output.place.error(f"{output.name} needs a TIMESTAMP called OBSERVATION_TIME.")
        if odd := [name for name, kind in kinds.items() if kind not in OUTPUT_TYPES]:
            cause = f"A table cannot hold {odd[0]}, of type {kinds[odd[0]]}."
            raise output.place.error(cause, f"Use one of: {', '.join(OUTPUT_TYPES)}.")
        for hop in self.hops:
            self._stream(hop.select.source, hop.select.place)
        routes = list(islice(self._routes_to(output, ()), MAX_ROUTES + 1))
        if len(routes) > MAX_ROUTES:
            raise output.place.error(f"More than {MAX_ROUTES} chains of queries lead here.")
        if not routes:
            raise output.place.error("Nothing is inserted into this stream.", "Add a query.")
        used = {hop.query for route in routes for hop in route.hops}
        for hop in self.hops:
            if hop.query not in used:
                self._warn(hop.select.place, f"This query never reaches {output.name}.")
        return Script(output, routes, self.warnings)

    def _routes_to(self, stream: Stream, onward: tuple[Hop, ...]) -> Iterator[Route]:
        feeding = [hop for hop in self.hops if hop.target.topic == stream.topic]
        if not feeding and onward:
            yield Route(stream, onward)
        for hop in feeding:
            place = hop.select.place
            if hop.target is not stream:
                cause = f"{hop.target.name} and {stream.name} share the topic '{stream.topic}'."
                raise place.error(cause, "Read and write it through one stream.")
            if any(later is hop for later in onward):
                raise place.error("This query feeds on its own rows.", "Read an earlier stream.")
            if len(onward) >= MAX_CHAIN:
                raise place.error(f"More than {MAX_CHAIN} queries follow one another here.")
            yield from self._routes_to(self.streams[hop.select.source], (hop, *onward))
