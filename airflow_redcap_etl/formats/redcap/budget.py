"""One request budget per REDCap host, shared by all of a user's processes on this machine."""

import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

from pyrate_limiter import Duration, Rate, RateItem, SQLiteBucket

from airflow_redcap_etl.core.errors import EtlError


class RequestBudget:
    def __init__(self, host: str, per_minute: int) -> None:
        folder = Path(tempfile.gettempdir(), f"redcap-etl-{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise EtlError(f"{folder} belongs to another user.", "Remove it, or set TMPDIR.")
        file = folder / f"{hashlib.sha256(host.encode()).hexdigest()[:16]}.sqlite"
        rates = [Rate(per_minute, Duration.MINUTE)]
        bucket: Any = SQLiteBucket.init_from_file(rates, db_path=str(file))
        bucket.conn.executescript("PRAGMA synchronous = OFF; PRAGMA busy_timeout = 60000")
        bucket.leak(bucket.now())
        self._bucket = bucket

    def take(self, stop: threading.Event) -> None:
        """Wait until a request may be sent, or until told to stop."""
        while not self._try() and not stop.wait(0.25):
            pass

    def _try(self) -> bool:
        bucket = self._bucket
        with bucket.lock, bucket.conn as connection:
            connection.execute("BEGIN IMMEDIATE")  # so that processes count and add in turn
            return bool(bucket.put(RateItem("request", bucket.now())))

    def close(self) -> None:
        self._bucket.close()
