"""HTTP connections, and replies of a bounded size."""

import io
import ssl
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.version import __version__

CONNECT_SECONDS = 20
READ_BYTES = 32 << 20


def is_web_address(url: str) -> bool:
    try:
        target = urllib3.util.parse_url(url)
        host = (target.host or "").encode("idna")
    except ValueError:
        return False
    return target.scheme in ("http", "https") and bool(host) and b" " not in host


def open_pool(
    url: str,
    *,
    verify: bool = True,
    ca_file: Path | None = None,
    keep_system_cas: bool = False,
    silence: float,
    size: int = 1,
) -> urllib3.PoolManager:
    """Open a pool for the URL's host, through any proxy. It neither retries nor redirects.

    ``ca_file`` replaces the system's certificate authorities, unless ``keep_system_cas`` is set.
    """
    if not is_web_address(url):  # it is not quoted, as it may hold a secret
        raise EtlError("A server's URL is not a web address.", "Check its host name and its port.")
    target = urllib3.util.parse_url(url)
    headers = urllib3.make_headers(
        accept_encoding=True,
        user_agent=f"airflow-redcap-etl/{__version__}",
        basic_auth=target.auth and unquote(target.auth),
    )
    options: dict[str, Any] = {
        "headers": headers,
        "retries": False,
        "maxsize": size,
        "timeout": urllib3.Timeout(connect=CONNECT_SECONDS, read=silence),
    }
    if target.scheme == "https":
        options["ssl_context"] = _trust(verify, ca_file, keep_system_cas)
    if not verify:
        options["cert_reqs"] = ssl.CERT_NONE
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)  # the config chose it
    proxy = getproxies().get(target.scheme or "")
    if not proxy or proxy_bypass(target.netloc or ""):
        return urllib3.PoolManager(**options)
    through = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=through.auth and unquote(through.auth))
    return urllib3.ProxyManager(through.url, proxy_headers=login, **options)


def read_at_most(response: urllib3.BaseHTTPResponse, limit: int) -> bytes | None:
    """Return the body of a reply that was not preloaded, or None if it unpacks to too much."""
    if (response.length_remaining or 0) > limit:
        return None
    # urllib3 copies a piece unless it is of just the size asked for.
    pieces = response.stream(min(response.length_remaining or READ_BYTES, READ_BYTES))
    # The buffer grows in place, where joining the pieces would need twice the room.
    body = io.BytesIO(next(pieces, b""))
    body.seek(0, io.SEEK_END)
    while body.tell() <= limit and (piece := next(pieces, None)) is not None:
        body.write(piece)
    return body.getvalue() if body.tell() <= limit else None


def _trust(verify: bool, ca_file: Path | None, keep_system_cas: bool) -> ssl.SSLContext:
    if not verify:
        return urllib3.util.create_urllib3_context(cert_reqs=ssl.CERT_NONE)
    if not ca_file:
        return _system_trust(ssl.get_default_verify_paths())
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise EtlError(
            f"The certificates in {ca_file} cannot be read: {error.strerror}.",
            "Point ca_cert_file at a PEM file.",
        ) from None
    if keep_system_cas:
        context.load_default_certs()
    return context


@cache
def _system_trust(paths: ssl.DefaultVerifyPaths) -> ssl.SSLContext:
    """Reading the system's authorities takes 25 ms, which each task of a workflow would pay."""
    return ssl.create_default_context()
