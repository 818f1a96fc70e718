"""Overlapping waits with work. The threads are daemons, so a hung call cannot delay an exit."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def in_background(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    future: Future[T] = Future()

    def perform() -> None:
        try:
            future.set_result(work(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=perform, daemon=True).start()
    return future


def map_ahead(work: Callable[[T], U], items: Iterable[T], ahead: int) -> Iterator[U]:
    """Results in order, with up to ``ahead`` items under way."""
    pending: deque[Future[U]] = deque()
    for item in items:
        pending.append(in_background(work, item))
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Produce the next item while the caller uses this one. No item may be None."""
    coming = in_background(lambda: next(items, None))
    while (item := coming.result()) is not None:
        coming = in_background(lambda: next(items, None))
        yield item
