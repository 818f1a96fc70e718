"""REDCap's export API: limits, retries, and errors that quote no data."""

import hashlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from typing import IO, Any, NamedTuple, Self, TypeVar
from urllib.parse import quote_plus, urlencode, urljoin, urlsplit

import msgspec
import tenacity
import urllib3

from airflow_redcap_etl.core.connections import RedcapEndpoint
from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.urls import without_secrets
from airflow_redcap_etl.formats.redcap import failures
from airflow_redcap_etl.formats.redcap.budget import RequestBudget
from airflow_redcap_etl.formats.redcap.failures import BadReplyError, ReplyTooLargeError
from airflow_redcap_etl.formats.redcap.replies import text_of
from airflow_redcap_etl.formats.redcap.settings import RedcapSettings
from airflow_redcap_etl.web import open_pool, read_at_most

MAX_REPLY_BYTES = 1 << 30
MAX_RETRY_AFTER_SECONDS = 900
FILE_PIECE_BYTES = 1 << 20

T = TypeVar("T")
Params = Mapping[str, str | Sequence[str]]


class ExportedFile(NamedTuple):
    name: str  # the uploader's text, which is not safe as a path
    size: int
    sha256: str


class RedcapClient:
    def __init__(
        self,
        endpoint: RedcapEndpoint,
        settings: RedcapSettings = RedcapSettings(),  # noqa: B008 (frozen)
        slots: threading.Semaphore | None = None,
        on_retry: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.url = without_secrets(endpoint.url)
        self.token_hash = hashlib.sha256(endpoint.token.upper().encode()).hexdigest()
        self.max_requests = settings.max_requests
        self._endpoint = endpoint
        self._attempts = settings.request_attempts
        self._slots = slots or threading.Semaphore(settings.max_requests)
        self._on_retry = on_retry
        self._closed = threading.Event()
        self._quiet_until = 0.0
        self._ban: EtlError | None = None
        self._http = open_pool(
            endpoint.url,
            verify=endpoint.verify,
            ca_file=endpoint.ca_file,
            keep_system_cas=True,  # as in curl; the file may be meant for the database alone
            silence=settings.request_timeout.total_seconds(),
            size=settings.max_requests,
        )
        self._budget = RequestBudget(
            urlsplit(self.url).netloc.lower(), settings.requests_per_minute
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._http.clear()

    def version(self) -> str:
        return self.request("version", _version)

    def export(self, content: str, **params: str | Sequence[str]) -> Any:
        """Return one export, decoded. A list is sent as ``name[0]``, ``name[1]`` and so on."""
        return self.request(content, lambda body: msgspec.json.decode(text_of(body)), params)

    def request(self, content: str, parse: Callable[[bytes], T], params: Params | None = None) -> T:
        """Send a request, with retries. ``parse`` raises ValueError for an unusable reply."""
        return self.retrying()(lambda: self.attempt(content, parse, params or {}))

    def export_file(
        self, record: str, field: str, into: IO[bytes], event: str = "", instance: int | None = None
    ) -> ExportedFile | None:
        """Write an uploaded file piece by piece to ``into``, or return None if there is none.

        ``into`` must be seekable, because a retry starts again.
        """
        params = {"action": "export", "record": record, "field": field}
        params |= {"event": event} if event else {}
        params |= {"repeat_instance": str(instance)} if instance else {}
        start = into.tell()

        def attempt() -> ExportedFile | None:
            into.seek(start)
            into.truncate()
            with self._slots, self._post("file", params, self._closed) as response:
                # Only the name tells a file from an error or a sign-in page, which it may resemble.
                if response.status == 200 and (name := _file_name(response)) is not None:
                    return ExportedFile(name, *_copy(response, into))
                body = read_at_most(response, FILE_PIECE_BYTES) or b""
            if failures.is_error(body) and re.search(rb"(?i)no file|not exist|not be found", body):
                return None
            self._check(response, body)
            raise failures.unusable_reply(self.url, "file", body, ValueError())

        return self.retrying()(attempt)

    def retrying(
        self, stop: threading.Event | None = None, extra_attempts: int = 0
    ) -> tenacity.Retrying:
        def report(state: tenacity.RetryCallState) -> None:
            assert state.outcome
            self._on_retry(f"{state.outcome.exception()} Trying again.")

        stop = stop or self._closed
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=tenacity.stop_after_attempt(self._attempts + extra_attempts)
            | tenacity.stop_when_event_set(stop),
            wait=tenacity.wait_exponential(multiplier=0.25, max=min(2 ** (self._attempts - 3), 60)),
            sleep=tenacity.sleep_using_event(stop),
            before_sleep=report,
            reraise=True,
        )

    def attempt(
        self,
        content: str,
        parse: Callable[[bytes], T],
        params: Params,
        stop: threading.Event | None = None,
        max_bytes: int | None = None,
    ) -> T:
        max_bytes = max_bytes or MAX_REPLY_BYTES
        with self._slots, self._post(content, params, stop or self._closed) as response:
            body = read_at_most(response, max_bytes)
        if body is None:
            raise ReplyTooLargeError(f"A reply from REDCap passed {max_bytes >> 20} MB.")
        self._check(response, body)
        try:
            return parse(body)
        except ValueError as error:
            raise failures.unusable_reply(self.url, content, body, error) from None

    @contextmanager
    def _post(
        self, content: str, params: Params, stop: threading.Event
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        # PHP drops variables past max_input_vars, so the token and options go first.
        form = {"token": self._endpoint.token, "content": content}
        form |= {"format": "json", "returnFormat": "json"}
        form |= {name: value for name, value in params.items() if isinstance(value, str)}
        variables = [urlencode(form)]
        for name, values in params.items():
            if not isinstance(values, str):  # urlencode would spend most of its time on brackets
                key = quote_plus(name)
                variables += (f"{key}%5B{n}%5D={quote_plus(str(v))}" for n, v in enumerate(values))
        while (pause := self._quiet_until - time.monotonic()) > 0 and not stop.wait(pause):
            pass
        if not stop.is_set() and not self._ban:
            self._budget.take(stop)
        if self._ban or stop.is_set():
            raise self._ban or EtlError("The request was called off.")
        headers = {**self._http.headers, "Content-Type": "application/x-www-form-urlencoded"}
        url, body = self._endpoint.url, "&".join(variables)
        try:
            with self._http.request(
                "POST", url, body=body, headers=headers, preload_content=False
            ) as response:
                yield response
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: urllib3.exceptions.HTTPError) -> EtlError:
        if reason := re.search(r"certificate verify failed: ([^(]*)", str(error)):
            return EtlError(
                f"The TLS certificate of {self.url} is not trusted: {reason[1].strip(' .')}.",
                "Check the host name, or name its certificate authority in ca_cert_file.",
            )
        if "[SSL" in str(error) and "EOF" not in str(error):
            return EtlError(
                f"No TLS connection could be made to {self.url}: {error}.",
                "Check that the server speaks https on this port.",
            )
        kinds = urllib3.exceptions
        if isinstance(error, kinds.ConnectTimeoutError | kinds.ProxyError):  # or connection refused
            return TransientError(
                f"Cannot reach REDCap at {self.url}: {error.__cause__ or 'no answer'}.",
                f"Check {self._endpoint.url_name}, the network and any proxy.",
            )
        if isinstance(error, kinds.TimeoutError):
            fix = "If this lasts, raise request_timeout or lower batch_size."
            return BadReplyError(f"REDCap at {self.url} did not answer in time.", fix)
        return BadReplyError(f"REDCap at {self.url} hung up.")

    def _check(self, response: urllib3.BaseHTTPResponse, body: bytes) -> None:
        status = response.status
        if failures.is_ban(body):
            self._ban = EtlError(
                f"REDCap at {self.url} has banned this machine's address.",
                "Ask its administrator to lift the ban, then lower requests_per_minute.",
            )
            raise self._ban
        if status in (408, 429) or (status >= 500 and status != 501):
            self._honour_retry_after(response.headers.get("Retry-After", ""))
            kind = TransientError if status in (429, 503) else BadReplyError
            plain = kind(f"REDCap at {self.url} answered HTTP {status}.")
            raise failures.temporary_failure(self.url, body) or plain
        if location := response.get_redirect_location():
            target = without_secrets(urljoin(self.url, location))
            raise EtlError(
                f"{self.url} redirects to {target}, where the token will not be sent.",
                f"Set {self._endpoint.url_name} to the API's own address, ending in /api/.",
            )
        if status != 200 or failures.is_error(body):
            raise failures.refusal(self._endpoint, status, body)

    def _honour_retry_after(self, retry_after: str) -> None:
        """Keep every thread quiet for as long as the server asks, in seconds or until a date."""
        try:
            is_number = retry_after.isdecimal()
            until = 0.0 if is_number else parsedate_to_datetime(retry_after).timestamp()
        except ValueError:
            return
        seconds = int(retry_after) if is_number else until - time.time()
        if seconds > MAX_RETRY_AFTER_SECONDS:
            raise EtlError(f"REDCap at {self.url} asks us to wait {seconds:.0f} s.", "Run later.")
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)


def _version(body: bytes) -> str:
    if not (version := re.fullmatch(rb'\s*"?(\d+(?:\.\d+)+)"?\s*', body)):
        raise ValueError
    return version[1].decode()


def _file_name(response: urllib3.BaseHTTPResponse) -> str | None:
    # REDCap does not escape the quotes within a name, so a parser of headers would cut it short.
    found = re.search(r';\s*name="(.*)"', response.headers.get("Content-Type", ""))
    return text_of(found[1].encode("latin-1")) if found else None


def _copy(response: urllib3.BaseHTTPResponse, into: IO[bytes]) -> tuple[int, str]:
    """Write a reply's body, and return its size and checksum."""
    size, checksum = 0, hashlib.sha256()
    for piece in response.stream(FILE_PIECE_BYTES):
        into.write(piece)
        checksum.update(piece)
        size += len(piece)
    return size, checksum.hexdigest()
