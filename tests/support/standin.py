"""Runs the REDCap stand-in that comes with the corpus, as a process of its own."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import httpx


@dataclass(frozen=True)
class ServedProject:
    name: str
    url: str
    token: str

    def control(self, action, **arguments):
        address = self.url.replace("/api/", f"/control/{action}")
        return httpx.post(address, json=arguments, timeout=None).raise_for_status().json()


@contextmanager
def standin(tools, *arguments):
    """Serves the one project that the arguments name. The server's clock is UTC."""
    command = [sys.executable, "-B", "-m", "redcap_standin", *arguments]
    environment = os.environ | {"PYTHONPATH": str(tools), "TZ": "UTC"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            if not url:
                raise RuntimeError(f"The stand-in in {tools} did not start")
            name, token = server.stdout.readline().split()
            yield ServedProject(name, url, token)
        finally:
            server.terminate()
