"""Serves projects over HTTP, to this machine only."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl

from airflow_redcap_etl.demo import api
from airflow_redcap_etl.demo.messages import Refused, Reply, Request
from airflow_redcap_etl.demo.project import Project

MAX_INPUT_VARS = 1000  # PHP silently drops the rest of a form


class RedcapServer(ThreadingHTTPServer):
    """Answers in the background for as long as its ``with`` block lasts."""

    request_queue_size = 64

    def __init__(self, *projects: Project, port: int = 0, host: str = "127.0.0.1") -> None:
        super().__init__((host, port), _Handler)
        self.projects = list(projects)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/api/"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def respond(self, request: Request) -> Reply:
        try:
            return api.answer(self.project_for(request), request)
        except Refused as refusal:
            return Reply.json({"error": str(refusal)}, refusal.status)

    def project_for(self, request: Request) -> Project:
        for project in self.projects:
            if project.token == request.params.get("token"):
                return project
        raise Refused("You do not have permissions to use the API", 403)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a client may hang up at any time
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: RedcapServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        params = dict(parse_qsl(form, keep_blank_values=True)[:MAX_INPUT_VARS])
        self.server.respond(Request(params)).send(self)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""
