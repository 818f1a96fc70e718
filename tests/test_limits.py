"""Input past a limit is refused with its cause, whatever it would expand to."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import urllib3

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.core.connections import RedcapEndpoint
from airflow_redcap_etl.core.errors import ConfigError, EtlError
from airflow_redcap_etl.core.run import Resources
from airflow_redcap_etl.core.urls import parse_database_url
from airflow_redcap_etl.formats.radar.sources.registry import Registry
from airflow_redcap_etl.formats.redcap import client
from airflow_redcap_etl.formats.redcap.settings import RedcapSettings
from airflow_redcap_etl.web import open_pool


@pytest.fixture(scope="module")
def swelling():
    """The URL of a server whose every reply is a few kilobytes, and 20 MB once decompressed."""
    body = gzip.compress(b" " * (20 << 20))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_redcaps_reply_is_measured_decompressed(swelling, monkeypatch):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 1 << 20)
    endpoint, settings = RedcapEndpoint(swelling, "A" * 32), RedcapSettings(request_attempts=1)
    redcap = client.RedcapClient(endpoint, settings)
    with redcap, pytest.raises(EtlError, match="passed 1 MB"):
        redcap.version()


def test_the_schema_registrys_reply_is_measured_decompressed(swelling):
    with Resources() as resources, pytest.raises(EtlError, match="sent over 16 MB"):
        Registry(swelling, None, SimpleNamespace(resources=resources)).ask("schemas/ids/1")


@pytest.mark.parametrize(("port", "is_direct"), [(8081, True), (8082, False)])
def test_no_proxy_may_name_a_port(monkeypatch, port, is_direct):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "registry:8081")
    pool = open_pool(f"http://registry:{port}", silence=1)
    assert isinstance(pool, urllib3.ProxyManager) != is_direct


def test_an_error_spells_out_a_hundred_problems(tmp_path):
    keys = "".join(f', "key{number}": 1' for number in range(150))
    (file := tmp_path / "process.json").write_text(f'{{"processType": "ETL"{keys}}}')
    with pytest.raises(ConfigError) as refusal:
        load_process(file)
    assert len(refusal.value.problems) == 150
    assert str(refusal.value).splitlines()[100:] == ["There are 50 more."]


def test_a_long_chain_of_templates_is_not_called_a_cycle(tmp_path):
    (tmp_path / "application.yml").write_text("petl: {jobDir: .}")
    for number in range(30):
        job = f"type: job-pipeline\nconfiguration:\n  jobs:\n    - path: {number + 1}.yml"
        (tmp_path / f"{number}.yml").write_text(job)
    with pytest.raises(ConfigError, match="Jobs nest over the limit of 40 levels"):
        load_process(tmp_path / "0.yml")


def test_a_nul_in_a_path_is_refused(tmp_path):
    with pytest.raises(EtlError, match="holds a NUL"):
        parse_database_url("sqlite:///100%00.db", tmp_path)
