"""The demo's REDCap server, with counters, faults and TLS.

A hook sees each request first. It may block, and it may return the reply to send instead:

    redcap.hook = lambda request: Reply(status=503) if "7" in request.array("records") else None
"""

import json
import ssl
import threading

from airflow_redcap_etl.demo.messages import Reply, Request
from airflow_redcap_etl.demo.server import RedcapServer

__all__ = ["Cut", "Dropped", "Redcap", "Reply", "Request", "asks_for_records"]


class Dropped(Reply):
    """Closes the connection without a word."""

    def send(self, handler):
        handler.close_connection = True


class Cut(Reply):
    """Promises the whole body, sends half and closes the connection."""

    def send(self, handler):
        promise = {"Content-Length": str(len(self.body))}
        Reply(self.body[: len(self.body) // 2], headers=promise).send(handler)
        handler.close_connection = True


def asks_for_records(request):
    """Whether this is the export of a page, as opposed to a listing or a description."""
    return request.content == "record" and bool(request.array("records"))


class Redcap(RedcapServer):
    def __init__(self, certificates=None):
        super().__init__()
        self.certificates = certificates
        self.hook = None
        self._lock = threading.Lock()
        self._in_flight = 0
        self.reset_counters()
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates.certificate_file, certificates.key_file)
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    @property
    def url(self):
        return f"https://localhost:{self.server_port}/api/" if self.certificates else super().url

    def serve(self, project):
        """Start serving the project; it is returned, with its ``url`` and ``token``."""
        project.url = self.url
        self.projects.append(project)
        return project

    def reset_counters(self):
        self.requests = []
        self.cells = 0  # in record exports
        self.peak_concurrency = 0

    def fail(self, reply, *, times=1, when=asks_for_records):
        """Send ``reply`` to the next ``times`` requests that match; ``None`` times is for good."""
        turns = threading.Semaphore(times or 0)

        def hook(request):
            is_due = when(request) and (times is None or turns.acquire(blocking=False))
            return reply if is_due else None

        self.hook = hook

    def respond(self, request):
        with self._lock:
            self.requests.append(request)
            self._in_flight += 1
            self.peak_concurrency = max(self.peak_concurrency, self._in_flight)
        try:
            replacement = self.hook(request) if self.hook else None
            return replacement or self.true_reply(request)
        finally:
            with self._lock:
                self._in_flight -= 1

    def true_reply(self, request):
        """What is sent when no hook steps in. A hook can call this, and spoil the result."""
        reply = super().respond(request)
        if request.content != "record" or reply.status != 200:
            return reply
        project = self.project_for(request)
        hidden = {c.name for c in project.columns() if project.hidden & {c.field, c.form}}
        rows = [
            {name: value for name, value in row.items() if name not in hidden}
            for row in json.loads(reply.body)
        ]
        with self._lock:
            self.cells += sum(map(len, rows))
        return Reply.json(rows)
