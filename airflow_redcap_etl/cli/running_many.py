"""``redcap-etl run FOLDER``: several processes at a time, each in an interpreter of its own."""

import multiprocessing
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal, cast

from airflow_redcap_etl.api import LazyConnections
from airflow_redcap_etl.catalog import Catalog, load_process
from airflow_redcap_etl.cli.forking import can_fork, preload
from airflow_redcap_etl.cli.output import (
    complain,
    say,
    show_frames,
    show_lines,
    show_message,
)
from airflow_redcap_etl.core.errors import counted, error_text
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import Message, Result, RunOptions
from airflow_redcap_etl.runner import run_process

SIGNAL_SECONDS = 0.1  # between looks at whether someone has asked us to stop


@dataclass(frozen=True)
class Ending:
    outcome: Literal["ok", "failed", "skipped"]
    note: str
    result: Result | None = None  # of a complete run, for the processes that come after it


@dataclass
class _Child:
    id: str
    interpreter: BaseProcess
    ending: Ending | None = None


def run_many(
    catalog: Catalog, options: Mapping[str, RunOptions], settings: Mapping[str, Any], jobs: int
) -> bool:
    """Run every process with its options, print a line for each, and say whether all succeeded."""
    for error in dict.fromkeys(map(str, catalog.broken.values())):
        complain(error)
    broken = [
        (catalog.id_of(path), Ending("failed", str(error)))
        for path, error in catalog.broken.items()
    ]
    scheduler = _Scheduler(catalog.processes, options, settings, dict(broken))
    scheduler.run(jobs)
    endings = [(each.id, scheduler.endings[each.id]) for each in catalog.processes] + broken
    # Failures come last, where they stay in sight.
    endings.sort(key=lambda each: ("ok", "skipped", "failed").index(each[1].outcome))
    show_lines((id, ending.outcome, ending.note) for id, ending in endings)
    return all(ending.outcome == "ok" for _, ending in endings)


class _Scheduler:
    def __init__(
        self,
        processes: list[Process],
        options: Mapping[str, RunOptions],
        settings: Mapping[str, Any],
        endings: dict[str, Ending],
    ) -> None:
        self.waiting = {process.id: process for process in processes}
        self.running: dict[Connection, _Child] = {}
        self.options, self.settings = options, settings
        self.endings = {id: ending for id, ending in endings.items() if id not in self.waiting}
        self.start_method = "fork" if can_fork() else "spawn"
        if self.start_method == "fork":
            preload(processes)

    def run(self, jobs: int) -> None:
        with _noting_signals() as signals:
            try:
                self._run(jobs, signals)
            finally:
                for child in self.running.values():
                    child.interpreter.terminate()
        for id, process in self.waiting.items():
            circle = (
                "It would wait for ever, as the 'after' settings form a circle."
                f" Remove that of {process.settings.after}."
            )
            stopped = Ending("skipped", "The command was interrupted.")
            self.endings[id] = stopped if signals else Ending("failed", circle)

    def _run(self, jobs: int, signals: list[int]) -> None:
        passed_on = 0
        while True:
            while not signals and len(self.running) < jobs and (process := self._next()):
                self._start(process)
            if not self.running:
                return
            if len(signals) > passed_on:
                if not passed_on:
                    complain(
                        "Stopping. Each run records its outcome first; Ctrl-C again does not wait."
                    )
                for child in self.running.values():
                    child.interpreter.kill() if passed_on else child.interpreter.terminate()
                passed_on = len(signals)
            for pipe in wait(list(self.running), SIGNAL_SECONDS):
                self._hear(cast(Connection, pipe))

    def _next(self) -> Process | None:
        busy = self.waiting.keys() | {child.id for child in self.running.values()}
        ready = (each for each in self.waiting.values() if each.settings.after not in busy)
        return next(ready, None)

    def _start(self, process: Process) -> None:
        del self.waiting[process.id]
        earlier = self.endings.get(process.settings.after or "")
        if earlier and earlier.outcome != "ok" and not earlier.result:
            cause = f"It comes after {process.settings.after}, which did not succeed."
            self.endings[process.id] = Ending("skipped", cause)
            return
        context: Any = multiprocessing.get_context(self.start_method)
        ours, theirs = context.Pipe(duplex=False)
        upstream = (earlier.result,) if earlier and earlier.result else ()
        what = process if self.start_method == "fork" else process.path
        arguments = (what, self.settings, self.options[process.id], upstream, theirs)
        interpreter = context.Process(target=_run_one, args=arguments)
        say(f"[{process.id}] Started.")
        with theirs:
            interpreter.start()
        self.running[ours] = _Child(process.id, interpreter)

    def _hear(self, pipe: Connection) -> None:
        child = self.running[pipe]
        with suppress(EOFError, OSError):
            heard = pipe.recv()
            if isinstance(heard, Message):
                show_message(replace(heard, task="/".join(filter(None, (child.id, heard.task)))))
                return
            child.ending = heard
        child.interpreter.join()
        cause = f"Its Python process ended unexpectedly, with status {child.interpreter.exitcode}."
        self.endings[child.id] = child.ending or Ending("failed", cause)
        del self.running[pipe]
        pipe.close()


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Collect requests to stop, so that none strikes between starting a child and listing it."""
    noted: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    previous = [signal.signal(each, lambda number, _: noted.append(number)) for each in numbers]
    try:
        yield noted
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)


def _run_one(
    what: Process | Path,
    settings: Mapping[str, Any],
    options: RunOptions,
    upstream: tuple[Result, ...],
    pipe: Connection,
) -> None:
    # Ctrl-C reaches us as well as the parent, which passes it on as SIGTERM. Once is enough.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    started, sending = time.monotonic(), threading.Lock()

    def send(news: Message | Ending) -> None:
        with sending, suppress(OSError):  # a parent that has gone must not stop a load
            pipe.send(news)

    def log(message: Message) -> None:
        # The routine lines of many processes would bury the few that need someone's attention.
        if message.level != "info" or options.dry_run or message.explains_wait:
            send(message)

    try:
        process = load_process(what, settings) if isinstance(what, Path) else what
        result = run_process(process, options, LazyConnections(), log, upstream=upstream)
    except (Exception, KeyboardInterrupt) as error:
        show_frames(error)
        send(Message(error_text(error), "error"))
        send(Ending("failed", error_text(error)))
        return
    final = result.final_result(process)
    complete = final if final.get("scope") == "complete" else None  # though an export has failed
    if result.exception:
        show_frames(result.exception)
        send(Ending("failed", result.error or "", complete))
        return
    note = f"{counted(sum(result.rows.values()), 'row')} in {time.monotonic() - started:.1f} s"
    if final.get("rejects"):
        note += f", {counted(final['rejects'], 'reject')}"
    send(Ending("ok", note, complete))
