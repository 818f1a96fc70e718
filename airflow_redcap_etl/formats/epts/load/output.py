"""Writes file and console output. Each page is a part, which is added to its file at the end."""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import polars as pl
from msgspec.structs import replace

from airflow_redcap_etl.core.errors import ConfigError, Problem
from airflow_redcap_etl.files import writing
from airflow_redcap_etl.formats.epts.load.attempt import Attempt
from airflow_redcap_etl.formats.epts.load.planning import Context, log, window_of
from airflow_redcap_etl.formats.epts.load.segments import Segment, SegmentIndex
from airflow_redcap_etl.formats.epts.plan.keys import REASON, SKIPPED, as_text, digest
from airflow_redcap_etl.formats.epts.plan.planner import Plan
from airflow_redcap_etl.formats.epts.plan.routes import FileRoute
from airflow_redcap_etl.table_files import guard_formulas

SUFFIXES = {"csv": ".csv", "json": ".json", "dump": ".sql", "console": ".tsv"}
_BYTES_AT_ONCE = 1 << 20
_RUNS_SEARCHED = 10  # for one that succeeded
_JSON_END = re.compile(rb"\s*\]\s*\Z")


def _file_routes(plan: Plan) -> list[FileRoute]:
    return [route for unit in plan.units for route in unit.routes if isinstance(route, FileRoute)]


def _path(context: Context, route: FileRoute) -> Path:
    folder = context.job.root / "data" / context.job.origin
    return folder / (route.name.name + SUFFIXES[route.output])


def _is_printed(context: Context, route: FileRoute) -> bool:
    """Say whether rows are printed. Under Airflow they would reach the log, so go to a file."""
    return route.output == "console" and context.run.is_outside_airflow


def _is_sheet(context: Context, route: FileRoute) -> bool:
    return route.output in ("csv", "console") and not _is_printed(context, route)


def _parts_folder(context: Context, token: int) -> Path:
    return context.job.root / "process_status" / f"{token:x}"


def remove_parts(context: Context) -> None:
    if (folder := _parts_folder(context, Attempt(context).token)).exists():
        with _in_turn(context):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _in_turn(context: Context) -> Iterator[None]:
    """Fail unless the run has its turn, and let no other take it during this short block."""
    with context.home.transaction() as transaction:
        context.home.require_turn(transaction.connection)
        yield


def _header(route: FileRoute) -> bytes:
    names = pl.DataFrame(schema=dict.fromkeys(route.table.names, pl.String))
    return names.write_csv(separator="\t" if route.output == "console" else ",").encode()


def check_files(context: Context, plan: Plan) -> None:
    """Refuse a file that has other columns than the rows to be added."""
    headers: dict[Path, bytes] = {}
    for route in _file_routes(plan):
        path = _path(context, route)
        if route.output == "json":
            _kept_length(path, route)
        elif _is_sheet(context, route):
            if path not in headers and _staying(context, _segments(context, path, route)):
                with path.open("rb") as file:
                    headers[path] = file.readline().removeprefix(b"\xef\xbb\xbf")
            if headers.setdefault(path, _header(route)).rstrip() != _header(route).rstrip():
                cause = f"{path} has other columns, so these rows cannot be added to it."
                raise route.conf.error("tableName", cause, "Move it away, or use another name.")


def _kept_length(path: Path, route: FileRoute) -> int:
    """Return how much of the file comes before the new rows."""
    size = path.stat().st_size if path.exists() else 0
    if route.output != "json" or not size:
        return size
    with path.open("rb") as file:
        start = file.seek(max(size - 64, 0))
        tail = file.read()
    if not (end := _JSON_END.search(tail)):
        raise ConfigError(Problem("This file is not a JSON list.", "Move it away.", path))
    return 0 if tail[: end.start()].endswith(b"[") else start + end.start()


def _index(context: Context, path: Path) -> SegmentIndex:
    return SegmentIndex(context.job.root / "process_status" / "segments", path)


def _segments(context: Context, path: Path, route: FileRoute) -> list[Segment]:
    """Return who wrote the file's rows. Unknown ones are this process's if it has run before."""
    if not (end := _kept_length(path, route)):
        return []
    if (segments := _index(context, path).read(path)) is None:
        with path.open("rb") as file:
            if route.output == "json":
                start = file.read(_BYTES_AT_ONCE).find(b"[") + 1
            else:
                start = 0 if route.output == "dump" else len(file.readline())
        segments = [Segment(start, end)]
    writers = {segment.process for segment in segments}
    if None in writers and context.job.id not in writers:
        with context.home.reading() as snapshot:
            runs = snapshot.runs(_RUNS_SEARCHED)
        if any(run.outcome == "success" for run in runs):
            return [replace(each, process=each.process or context.job.id) for each in segments]
    return segments


def _staying(context: Context, segments: list[Segment]) -> list[Segment]:
    """Return the segments that stay. A fresh start drops the process's earlier rows."""
    if window_of(context).previous_cutoff or context.options.is_backfill:
        return segments
    token = Attempt(context).token
    return [s for s in segments if s.process != context.job.id or s.attempt == token]


def write_part(
    context: Context, token: int, route: FileRoute, page: int, rows: pl.DataFrame
) -> None:
    """Write a page's part, whose name ends with the numbers that ``counts_of`` adds up."""
    skipped = int((rows[REASON] == SKIPPED).sum())
    left_out = rows.height - rows[REASON].null_count() - skipped
    rows, guarded = rows.filter(pl.col(REASON).is_null()).select(route.table.names), 0
    if route.output == "dump":
        db = route.scope.source.db
        head = f"INSERT INTO {db.quote(route.name)} ({db.quote_all(rows.columns)}) VALUES"
        text = "".join(f"{head} ({', '.join(map(db.literal, r))});\n" for r in rows.iter_rows())
    elif route.output == "json":
        rows = rows.with_columns(as_text(each) for each in rows if each.dtype == pl.Binary)
        text = "".join(f",\n{line}" for line in rows.write_ndjson().split("\n")[:-1])
    else:
        if _is_sheet(context, route) and not context.job.settings.csv_exact:
            texts = [guard_formulas(each) for each in rows if each.dtype == pl.String]
            rows = rows.with_columns(safe for safe, _ in texts)
            guarded = sum(count for _, count in texts)
        text = pl.DataFrame([as_text(each).alias(each.name) for each in rows]).write_csv(
            include_header=False, separator="\t" if route.output == "console" else ","
        )
    folder = _parts_folder(context, token)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    name = f"{route.number}-{page:010}"
    for earlier in folder.glob(f"{name}-*"):
        earlier.unlink()
    with writing(folder / f"{name}-{rows.height}-{left_out}-{guarded}-{skipped}", "wb") as file:
        file.write(text.encode())


def _parts(context: Context, routes: list[FileRoute]) -> Iterator[Path]:
    folder = _parts_folder(context, Attempt(context).token)
    for route in routes:
        yield from sorted(folder.glob(f"{route.number}-*"))


def counts_of(context: Context, route: FileRoute) -> list[int]:
    """Count rows written, rows rejected, cells given an apostrophe, and rows skipped."""
    counts = [[int(n) for n in part.name.split("-")[2:]] for part in _parts(context, [route])]
    return [sum(sum(each[place : place + 1]) for each in counts) for place in range(4)]


def assemble(context: Context, plan: Plan) -> None:
    """Add the parts to their files. A repeat changes nothing, as the segments are on record."""
    files: dict[Path, list[FileRoute]] = {}
    for route in _file_routes(plan):
        if _is_printed(context, route):
            sys.stdout.write(_header(route).decode())
            sys.stdout.writelines(part.read_bytes().decode() for part in _parts(context, [route]))
        else:
            files.setdefault(_path(context, route), []).append(route)
    for path, routes in files.items():
        with context.home.db.named_lock(str(path)):
            with _in_turn(context):
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
            _append(context, path, routes, plan.pass_.name)
        if routes[0].output == "console":
            log(context, f"The console's rows are kept out of the log, and are in {path}.")
        else:
            log(context, f"The rows are in {path}.")


def _append(context: Context, path: Path, routes: list[FileRoute], operation: str) -> None:
    attempt, name = Attempt(context), f"length {digest(operation, path.name)}"
    if 1 in (lengths := attempt.all(name, int)):
        return
    own = Segment(0, 0, context.job.id, attempt.token, operation)
    segments = _segments(context, path, routes[0])
    if own not in (replace(each, start=0, end=0) for each in segments):
        if 0 in lengths:  # where an interrupted run, which kept no segments, began to add rows
            segments = [replace(s, end=min(s.end, lengths[0])) for s in segments]
        staying = _staying(context, segments)
        if any(each.attempt is None and each not in staying for each in segments):
            _keep_backup(context, path)
        _rewrite(context, path, routes, staying, own)
    attempt.once(name, int, lambda: 0, 1)


def _keep_backup(context: Context, path: Path) -> None:
    """Keep a copy of rows that are only presumed to be this process's."""
    copy = context.job.root / "process_status" / f"replaced-{Attempt(context).token:x}-{path.name}"
    with path.open("rb") as old, writing(copy, "wb") as file:
        shutil.copyfileobj(old, file)
    text = f"{path} is replaced. Its rows may be another process's, so they are kept in {copy}."
    log(context, text, "warning")


def _rewrite(
    context: Context, path: Path, routes: list[FileRoute], staying: list[Segment], own: Segment
) -> None:
    is_json, segments = routes[0].output == "json", []
    new = path.with_name(f".{path.name}.new")
    with writing(new, "wb") as file:
        if staying and _is_sheet(context, routes[0]):
            with path.open("rb") as old:  # with its byte order mark, if it has been given one
                file.write(old.readline())
        else:
            file.write({"dump": b"", "json": b"["}.get(routes[0].output, _header(routes[0])))
        for segment in staying:
            start, end = _add(file, _bytes_of(path, segment), is_json)
            segments.append(replace(segment, start=start, end=end))
        start, end = _add(file, (part.read_bytes() for part in _parts(context, routes)), is_json)
        file.write(b"\n]\n" if is_json else b"")
    segments.append(replace(own, start=start, end=end))
    _index(context, path).replace(path, new, segments, _in_turn(context))


def _bytes_of(path: Path, segment: Segment) -> Iterator[bytes]:
    with path.open("rb") as file:
        for start in range(file.seek(segment.start), segment.end, _BYTES_AT_ONCE):
            yield file.read(min(_BYTES_AT_ONCE, segment.end - start))


def _add(file: IO[bytes], pieces: Iterator[bytes], is_json: bool) -> tuple[int, int]:
    """Write some rows, and return where they start and end. Only JSON's first has no comma."""
    start, first = file.tell(), next(filter(None, pieces), b"")
    if is_json and first:
        first = b"," * (start > 1) + first.removeprefix(b",")
    file.write(first)
    file.writelines(pieces)
    return start, file.tell()
