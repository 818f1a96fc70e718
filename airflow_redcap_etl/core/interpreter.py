"""Settings for an interpreter that is ours alone, as the command's and a task's are."""

import gc
import sys


def tune_for_loading() -> None:
    gc.set_threshold(100_000)  # collecting is otherwise a fifth of a short run
    # A thread that feeds a server waits this long for the lock after every round trip.
    sys.setswitchinterval(0.0005)
