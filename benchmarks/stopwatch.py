"""Runs a command, and prints its wall time, CPU time and peak memory as JSON.

A process of its own, since a child's peak memory starts at that of the process that made it.
"""

import json
import os
import sys
import time

if __name__ == "__main__":
    command = sys.argv[1:]
    started = time.perf_counter()
    stdout_to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
    child = os.posix_spawnp(command[0], command, os.environ, file_actions=stdout_to_stderr)
    _, status, usage = os.wait4(child, 0)
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    unit = 1 if sys.platform == "darwin" else 1024
    print(json.dumps({"wall": wall, "cpu": cpu, "megabytes": usage.ru_maxrss * unit / 1e6}))
    sys.exit(os.waitstatus_to_exitcode(status))
