"""Settings for an interpreter that is ours alone, as the command's and a task's are."""

import ctypes
import gc
import os
import sys

M_ARENA_MAX = -8  # from glibc's malloc.h


def tune_for_loading() -> None:
    # Collecting is otherwise a fifth of a short run. The imports alone make 150,000 objects.
    gc.set_threshold(200_000)
    # A thread that feeds a server waits this long for the lock after every round trip.
    sys.setswitchinterval(0.0005)
    # glibc otherwise gives each thread a heap, and each heap keeps room for a whole reply.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_ARENA_MAX, 1)
    # Polars reads this when it is imported. Keeping freed memory longer raises a load's peak by a
    # third, and returning it at once costs about 5% of its time. A parent that has imported Polars
    # passes on Polars's defaults, so ours go last, where they override those.
    values = os.environ.get("_RJEM_MALLOC_CONF"), "dirty_decay_ms:50,muzzy_decay_ms:0"
    os.environ["_RJEM_MALLOC_CONF"] = ",".join(filter(None, values))
