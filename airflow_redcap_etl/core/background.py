"""Runs work in other threads. They are daemons, so a hung call cannot delay an exit."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import chain
from queue import Empty, Full, Queue, SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
Submit = Callable[[Callable[[], T]], Future[T]]

CANCEL_SECONDS = 0.2  # the wait for abandoned work to end, before each request to cancel it

# The functions that cancel work in other threads, each with the thread that handed it over.
_cancellers: dict[Callable[[], None], int] = {}


def _perform(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


@contextmanager
def _threads(count: int) -> Iterator[Submit[Any]]:
    """Start a pool of threads. They are reused, as each new one gets a heap of its own."""
    tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def serve() -> None:
        while task := tasks.get():
            task()
            del task  # and with it the result, while this thread waits

    def submit(work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        tasks.put(partial(_perform, work, future))
        return future

    for _ in range(count):
        threading.Thread(target=serve, daemon=True).start()
    try:
        yield submit
    finally:
        for _ in range(count):
            tasks.put(None)


def in_background(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    with _threads(1) as submit:
        return submit(partial(work, *args, **kwargs))


@contextmanager
def cancelled_by(cancel: Callable[[], None]) -> Iterator[None]:
    """Have ``cancel`` called if, within the block, this thread abandons work in another one."""
    _cancellers[cancel] = threading.get_ident()
    try:
        yield
    finally:
        del _cancellers[cancel]


def abandon(futures: Iterable[Future[Any]]) -> None:
    """Stop work whose result is no longer wanted, and wait until it has let go of what it uses."""
    pending = list(futures)
    while wait(pending, CANCEL_SECONDS).not_done:
        for cancel, thread in list(_cancellers.items()):
            if thread == threading.get_ident():
                cancel()


@cache
def _helper(pid: int) -> tuple[Submit[Any], ExitStack]:
    """Return the main thread's one helper, which a forked process does not inherit."""
    stack = ExitStack()
    return stack.enter_context(_threads(1)), stack


def interruptibly(work: Callable[[], T]) -> T:
    """Do work in a helper thread, since Python cannot handle a signal while it waits in C."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    future: Future[T] = _helper(os.getpid())[0](work)
    try:
        return future.result()
    finally:
        if not future.done():
            abandon([future])


def map_ahead(
    work: Callable[[T], U], items: Iterable[T], ahead: int, threads: int | None = None
) -> Iterator[U]:
    """Yield results in order, with up to ``ahead`` items under way or waiting to be taken."""
    pending: deque[Future[U]] = deque()
    with _threads(threads or ahead) as submit:
        for item in items:
            pending.append(submit(partial(work, item)))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Produce the next item while the caller uses this one. No item may be None."""
    with _threads(1) as submit:
        coming = submit(partial(next, items, None))
        while (item := coming.result()) is not None:
            coming = submit(partial(next, items, None))
            yield item


class Heartbeat(threading.Thread):
    """Calls ``beat`` every so often while the block runs. A beat under way is not waited for."""

    def __init__(self, beat: Callable[[], None], seconds: float) -> None:
        super().__init__(daemon=True)
        self._beat, self._seconds = beat, seconds
        self.ended = threading.Event()

    def run(self) -> None:
        while not self.ended.wait(self._seconds):
            self._beat()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception: object) -> None:
        self.ended.set()


@contextmanager
def locked_heartbeat(beat: Callable[[], object], seconds: float) -> Iterator[threading.Lock]:
    """Call ``beat`` every so often, under the lock that is yielded. No beat outlasts the block."""
    lock = threading.Lock()

    def locked_beat() -> None:
        with lock:
            if not heartbeat.ended.is_set():
                beat()

    heartbeat = Heartbeat(locked_beat, seconds)
    try:
        with heartbeat:
            yield lock
    finally:
        with lock:  # a beat that is under way ends first
            pass


def consume_behind(items: Iterator[T], consume: Callable[[Iterator[T]], None], most: int) -> None:
    """Produce items here while another thread consumes them, with up to ``most`` waiting between.

    No item may be None. If either side fails, the other stops.
    """
    waiting: Queue[T | None] = Queue(most)
    stop = threading.Event()

    def taken() -> Iterator[T]:
        while not stop.is_set():
            with suppress(Empty):
                if (item := waiting.get(timeout=CANCEL_SECONDS)) is None:
                    return
                yield item
        raise CancelledError

    def put(item: T | None) -> bool:
        """Wait for room, and return False if the consumer ends first."""
        while not consumer.done():
            with suppress(Full):
                waiting.put(item, timeout=CANCEL_SECONDS)
                return True
        return False

    consumer = in_background(consume, taken())
    try:
        for item in chain(items, [None]):
            if not put(item):
                break
        consumer.result()
    finally:
        stop.set()
        abandon([consumer])
