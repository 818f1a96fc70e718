"""One request budget per REDCap host, shared by all of a user's processes on this machine.

Each minute has a file, to which each request appends its second as one byte. Appending needs no
lock. A rate limiter that takes one would let a frozen process hold up every load from that host.
"""

import hashlib
import os
import tempfile
import threading
import time
from pathlib import Path

from airflow_redcap_etl.core.errors import EtlError


class RequestBudget:
    def __init__(self, host: str, per_minute: int) -> None:
        user_folder = Path(tempfile.gettempdir(), f"redcap-etl-{os.getuid()}")
        user_folder.mkdir(0o700, exist_ok=True)
        if user_folder.lstat().st_uid != os.getuid():
            raise EtlError(f"{user_folder} belongs to another user.", "Remove it, or set TMPDIR.")
        self._per_minute = per_minute
        self._folder = user_folder / hashlib.sha256(host.encode()).hexdigest()[:16]
        self._folder.mkdir(exist_ok=True)
        for file in self._folder.glob("[0-9]*"):
            if int(file.name) < time.time() // 60 - 1:  # older than the previous minute
                file.unlink(missing_ok=True)

    def take(self, stop: threading.Event) -> None:
        """Wait until a request may be sent, or until told to stop."""
        while not self._try() and not stop.wait(0.25):
            pass

    def _try(self) -> bool:
        """Count a request if the last 60 seconds have room for it, and say whether they had."""
        minute, second = divmod(int(time.time()), 60)
        try:
            previous_minute = (self._folder / str(minute - 1)).read_bytes()
        except FileNotFoundError:
            previous_minute = b""
        allowed = self._per_minute - sum(sent_at >= second for sent_at in previous_minute)
        with (self._folder / str(minute)).open("ab", buffering=0) as requests:
            if requests.tell() >= allowed:
                return False
            requests.write(bytes([second]))
            return requests.tell() <= allowed  # another process may have been quicker
