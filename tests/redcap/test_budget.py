"""The request budget holds in every span of a minute, whoever else uses it."""

import os
import random
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from airflow_redcap_etl.formats.redcap import budget
from airflow_redcap_etl.formats.redcap.budget import RequestBudget

NOON = 1_800_000_000
SPENDER = f"""
from {budget.__name__} import *
time.time = lambda: {NOON}
budget = RequestBudget("a.test", int(input()))
print(flush=True)
print(sum(budget._try() for _ in range(int(input()))))
"""


@pytest.fixture(autouse=True)
def clock(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    clock = SimpleNamespace(now=NOON, time=lambda: clock.now)
    monkeypatch.setattr(budget, "time", clock)
    return clock


class Impatient(threading.Event):
    def wait(self, timeout=None):
        self.set()
        return True


def is_granted(per_minute, host="a.test"):
    RequestBudget(host, per_minute).take(stop := Impatient())
    return not stop.is_set()


def spender(per_minute):
    """Start a process that tries as many requests as it is then told."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", SPENDER], text=True, **pipes)
    print(per_minute, file=process.stdin, flush=True)
    process.stdout.readline()
    return process


def test_a_request_waits_only_while_the_last_minute_is_full(clock, tmp_path):
    dice, sent = random.Random(1), []
    for _ in range(1000):
        clock.now += dice.expovariate(1)
        if is_granted(20):
            sent.append(clock.now)
            assert sum(each >= clock.now - 60 for each in sent) <= 20
        else:
            assert sum(each > clock.now - 61 for each in sent) >= 20
    assert 200 < len(sent) < 500
    assert sum(path.is_file() for path in tmp_path.rglob("*")) <= 2


def test_processes_share_each_hosts_budget():
    spenders = [spender(3000) for _ in range(3)]
    for each in spenders:
        print(2000, file=each.stdin, flush=True)
    assert sum(int(each.communicate()[0]) for each in spenders) == 3000
    assert not is_granted(3000)
    assert is_granted(3000, "b.test")


def test_a_frozen_process_holds_up_no_other():
    with spender(10**9) as other:
        try:
            print(10**9, file=other.stdin, flush=True)
            for _ in range(50):
                other.send_signal(signal.SIGSTOP)
                os.waitpid(other.pid, os.WUNTRACED)
                assert is_granted(10**9)
                other.send_signal(signal.SIGCONT)
                threading.Event().wait(0.002)
        finally:
            other.kill()
