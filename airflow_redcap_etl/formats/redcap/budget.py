"""One request budget per REDCap host, shared by all of a user's processes on this machine."""

import hashlib
import os
import tempfile
import threading
from pathlib import Path

from pyrate_limiter import Duration, Rate, RateItem, SQLiteBucket

from airflow_redcap_etl.core.errors import EtlError


class RequestBudget:
    def __init__(self, host: str, per_minute: int) -> None:
        folder = Path(tempfile.gettempdir(), f"redcap-etl-{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise EtlError(f"{folder} belongs to another user.", "Remove it, or set TMPDIR.")
        file = folder / f"{hashlib.sha256(host.encode()).hexdigest()[:16]}.sqlite"
        self._bucket = SQLiteBucket.init_from_file(
            [Rate(per_minute, Duration.MINUTE)], db_path=str(file), use_file_lock=True
        )
        self._bucket.leak(self._bucket.now())  # type: ignore[no-untyped-call]
        self._turn = threading.Lock()  # the file lock is polled, which is slow between threads

    def take(self, stop: threading.Event) -> None:
        """Wait until a request may be sent, or until told to stop."""
        with self._turn:
            while not self._bucket.put(RateItem("request", self._bucket.now())):  # type: ignore[no-untyped-call]
                if stop.wait(0.25):
                    return

    def close(self) -> None:
        self._bucket.close()  # type: ignore[no-untyped-call]
