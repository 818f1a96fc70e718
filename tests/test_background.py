import threading
from itertools import count

import pytest

from airflow_redcap_etl.core.background import consume_behind


def test_items_arrive_in_order_in_another_thread():
    seen = []

    def consume(items):
        seen.extend((item, threading.get_ident()) for item in items)

    consume_behind(iter(range(50)), consume, 2)
    assert [item for item, _ in seen] == list(range(50))
    assert threading.get_ident() not in {thread for _, thread in seen}


def test_a_failed_consumer_stops_an_endless_producer():
    produced = count()

    def consume(items):
        next(items)
        raise OSError("The disk is full.")

    with pytest.raises(OSError, match="full"):
        consume_behind(produced, consume, 2)
    assert next(produced) <= 5


def test_a_failed_producer_is_not_taken_for_the_end():
    outcomes = []

    def produce():
        yield 1
        raise ConnectionError

    def consume(items):
        try:
            outcomes.append(list(items))
        finally:
            outcomes.append("stopped")

    with pytest.raises(ConnectionError):
        consume_behind(produce(), consume, 2)
    assert outcomes == ["stopped"]
