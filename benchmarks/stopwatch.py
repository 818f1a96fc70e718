"""Runs a command, and prints as JSON its wall time, CPU time and its processes' peak memory.

A process of its own, since a child's peak memory starts at that of the process that made it.
"""

import json
import os
import resource
import sys
import threading
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path


def resident_bytes(process: str) -> int:
    """Return the memory of a process and all below it, as far as Linux's /proc shows it."""
    folder, total = Path("/proc", process), 0
    with suppress(OSError):  # it, or one of its threads, has just ended
        total += int((folder / "statm").read_text().split()[1]) * resource.getpagesize()
        for children in folder.glob("task/*/children"):
            total += sum(map(resident_bytes, children.read_text().split()))
    return total


def watch(process: int, samples: list[int]) -> None:
    while True:
        time.sleep(0.1)
        samples.append(resident_bytes(str(process)))


if __name__ == "__main__":
    command = sys.argv[1:]
    started = time.perf_counter()
    stdout_to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
    child = os.posix_spawnp(command[0], command, os.environ, file_actions=stdout_to_stderr)
    samples: list[int] = []
    threading.Thread(target=watch, args=(child, samples), daemon=True).start()
    _, status, usage = os.wait4(child, 0)
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    unit = 1 if sys.platform == "darwin" else 1024
    # A child that is being started shows its parent's memory for a moment.
    peak = max([usage.ru_maxrss * unit, *map(min, pairwise(samples))])
    print(json.dumps({"wall": wall, "cpu": cpu, "megabytes": peak / 1e6}))
    sys.exit(os.waitstatus_to_exitcode(status))
