"""What history keeps of a load's design, which is all that it takes to make its tables again."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import count

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from airflow_redcap_etl.formats.redcap.load.history.values import KEY_COLUMNS
from airflow_redcap_etl.formats.redcap.load.stored import (
    StoredSchema,
    StoredSource,
    TaskProject,
    is_same_project,
)
from airflow_redcap_etl.formats.redcap.project import box_code
from airflow_redcap_etl.formats.redcap.schema import TaskSchema


class TrackedSource(Struct, frozen=True):
    """A project that history has followed. Without columns, the load no longer reads it."""

    project: TaskProject
    columns: tuple[str, ...] = ()  # of the export, as far as the load reads them
    zeros: tuple[str, ...] = ()  # in which REDCap writes 0 for a blank
    left_out: tuple[str, ...] = ()  # which the project has, and the load does not read


# By a number that stays with the project when a workflow's tasks are renamed or reordered.
Sources = dict[int, TrackedSource]


class PastDesign(Struct, frozen=True):
    """A load's design. It outlives releases, so its parts may only gain fields with defaults."""

    stored: StoredSchema
    schemas: dict[int, TaskSchema]  # by source


def encoded_design(
    stored: StoredSchema, schemas: Mapping[str, TaskSchema], sources: Sources
) -> tuple[bytes, bytes]:
    """Return the sources and the design as JSON, less what varies between runs of one design."""
    lasting = replace(
        stored,
        sources={task: replace(each, hashes={}) for task, each in stored.sources.items()},
        retired=None,
        observations=None,
    )
    by_source = {
        number: replace(schemas[source.project.task], file="", notes=(), warnings=())
        for number, source in sorted(sources.items(), key=lambda each: each[1].project.number)
        if source.columns
    }
    encode = msgspec.json.encode
    return encode(dict(sorted(sources.items()))), encode(PastDesign(lasting, by_source))


def digest_of(sources: bytes, design: bytes) -> str:
    return hashlib.sha256(sources + design).hexdigest()


def sources_of(stored: StoredSchema, schemas: Mapping[str, TaskSchema], last: Sources) -> Sources:
    """Return the last load's sources, brought up to date with this load's tasks."""
    sources = {number: TrackedSource(source.project) for number, source in last.items()}
    # A task that has kept its name chooses first.
    names = {source.project.task for source in last.values()}
    for task, now in sorted(stored.sources.items(), key=lambda each: each[0] not in names):
        free = [n for n, s in sources.items() if not s.columns and is_same_project(s.project, now)]
        free.sort(key=lambda number: sources[number].project.task != task)
        number = free[0] if free else next(n for n in count(now.number) if n not in sources)
        sources[number] = _source(stored.project(task), now, schemas[task])
    return sources


def kept_columns(stored: StoredSource, schema: TaskSchema) -> tuple[str, ...]:
    """Return the columns of the export that the load reads, which are all that history keeps."""
    read = {*KEY_COLUMNS, *schema.export_columns}
    for boxes in _checkboxes(stored) if schema.is_tidy else ():
        if not read.isdisjoint(boxes):  # that layout also reads the missing data codes' boxes
            read.update(boxes)
    return tuple(dict.fromkeys([schema.record_id, *(n for n in stored.exported if n in read)]))


def _source(project: TaskProject, stored: StoredSource, schema: TaskSchema) -> TrackedSource:
    columns = kept_columns(stored, schema)
    zeros = {name for boxes in _checkboxes(stored) for name in boxes}
    zeros |= {f"{field.meaning.form}_complete" for field in stored.fields.values() if field.meaning}
    left_out = {*stored.exported, *stored.fields, *zeros} - set(columns)
    return TrackedSource(project, columns, tuple(sorted(zeros)), tuple(sorted(left_out)))


def _checkboxes(stored: StoredSource) -> Iterator[list[str]]:
    """Yield the columns of each checkbox field."""
    for name, field in stored.fields.items():
        if field.type.startswith("checkbox"):
            yield [f"{name}___{box_code(code)}" for code in field.codes]
