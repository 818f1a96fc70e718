"""Works out why REDCap did not give what was asked for, in words that quote no record's data."""

import re

import msgspec

from airflow_redcap_etl.core.connections import RedcapEndpoint
from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.urls import without_secrets
from airflow_redcap_etl.formats.redcap.cells import MissingColumnError
from airflow_redcap_etl.formats.redcap.replies import text_of

_SEARCHED_BYTES = 16_384
_FIRST_REQUESTS = ("project", "version")  # once one is answered, the address is known to be right
_OUT_OF_MEMORY = re.compile(r"(?i)out of (?:server )?memory|allowed memory size of")
_OFFLINE = re.compile(r"(?i)\b(?:off-?line|maintenance)\b")
# Any web page may hold those words somewhere.
_OFFLINE_PAGE = re.compile(r"(?i)currently off-?line|(?:down for|under(?:going)?) maintenance")
_UNKNOWN_NAMES = re.compile('parameter "(?:fields|forms)"')
_NEW_RUN = "start a new run; a resumed one would ask for it again."
# What REDCap says, and then what that means and what to do about it.
_LOST_RIGHTS = {
    "expired": (
        "the rights of the token's user have expired",
        "Have their expiration date moved on the project's User Rights page.",
    ),
    "suspended": (
        "the account of the token's user is suspended",
        "Ask REDCap's administrator to restore it.",
    ),
    "no access": (
        "the token's user has 'No Access' data export rights",
        "Have export rights granted on the project's User Rights page.",
    ),
}


class BadReplyError(TransientError):
    """REDCap was reached but gave no usable answer. Asking for less may help."""


class ReplyTooLargeError(BadReplyError):
    """The reply was given up part of the way, because it would take too much memory."""


class RefusedError(EtlError):
    """REDCap refused one request, perhaps for a missing right. It may still answer others."""


def is_error(body: bytes) -> bool:
    """Return whether a reply is one of REDCap's errors, which can come with status 200 too."""
    return re.match(rb'\s*\{\s*"error"\s*:', body) is not None


def is_ban(body: bytes) -> bool:
    """Return whether a reply says that this machine is banned. Data may hold the same words."""
    start = body[:4096].lstrip()
    is_data = start.startswith((b"[", b"{", b"<?xml")) and not is_error(start)
    return not is_data and re.search(rb"(?i)\bIP\b.*\bbanned\b", start) is not None


def temporary_failure(url: str, body: bytes) -> TransientError | None:
    """Return an error if the reply says that REDCap is out of memory or offline."""
    # PHP adds its fatal error to whatever it had already sent.
    if _OUT_OF_MEMORY.search(text_of(body[:_SEARCHED_BYTES] + body[-_SEARCHED_BYTES:])):
        return BadReplyError(
            f"REDCap at {url} ran out of memory.",
            "If this lasts, ask its administrator to raise PHP's memory_limit.",
        )
    page = "" if body.lstrip().startswith((b"[", b"{")) else text_of(body[:_SEARCHED_BYTES])
    if _OFFLINE.search(_without_values(_message(body))) or _OFFLINE_PAGE.search(page):
        return TransientError(
            f"REDCap at {url}, or the project, is offline for maintenance.",
            "If this lasts, ask its administrator when it will be back.",
        )
    return None


def refusal(endpoint: RedcapEndpoint, status: int, body: bytes) -> EtlError:
    """Return the error for a request that REDCap has rejected."""
    url, message = without_secrets(endpoint.url), _message(body)
    if _UNKNOWN_NAMES.search(message):  # the only values that are safe to quote
        return RefusedError(
            f"REDCap at {url} refused the request (HTTP {status}: {message[:300].strip(' .')}).",
            f"If a field or form was deleted or renamed during the run, {_NEW_RUN}",
        )
    if failure := temporary_failure(url, body):
        return failure
    for words, (cause, fix) in _LOST_RIGHTS.items():
        if status in (401, 403) and words in message.lower():
            return RefusedError(f"REDCap at {url} refused the request: {cause}.", fix)
    reason = _without_values(message)
    detail = f"(HTTP {status}: {reason})" if reason else f"(HTTP {status})"
    if status == 200:
        return BadReplyError(f"REDCap at {url} answered with an error in place of the export.")
    if status not in (401, 403):
        fix = (
            f"Check {endpoint.url_name}. The API's address ends in /api/." if status == 404 else ""
        )
        return RefusedError(f"REDCap at {url} refused the request {detail}.", fix)
    if re.search(rb"(?i)<html", body[:_SEARCHED_BYTES]):
        return RefusedError(
            f"A web page in front of REDCap at {url} refused the request {detail}.",
            "Ask its administrator whether a firewall or a sign-in page blocks this machine.",
        )
    if reason and not re.search("(?i)permissions? to use the API|token", reason):
        fix = "Check the rights of the token's user on the project's User Rights page."
        return RefusedError(f"REDCap at {url} refused the request {detail}.", fix)
    return RefusedError(
        f"REDCap at {url} refused the API token (HTTP {status}).",
        f"Check {endpoint.token_name}, and that its user has the API Export right.",
    )


def unusable_reply(url: str, content: str, body: bytes, error: ValueError) -> EtlError:
    """Return the error for a reply with status 200 that could not be parsed."""
    if failure := temporary_failure(url, body):
        return failure
    if isinstance(error, MissingColumnError):
        return BadReplyError(
            f"REDCap's export no longer has the column '{error}'.",
            "If its field was deleted or renamed, or the token lost the right to export it, during"
            f" the run, {_NEW_RUN}",
        )
    start = body[:256].lstrip()
    what = "a web page" if start.startswith(b"<") else "cut short or malformed"
    fix = "ask its administrator to look in the server's error log"
    if content in _FIRST_REQUESTS:
        fix = f"check that {url} is the API's address"
    return BadReplyError(
        f"REDCap's reply to '{content}' is not what was asked for: it is"
        f" {what if start else 'empty'}.",
        f"If this lasts, {fix}.",
    )


def _message(body: bytes) -> str:
    """Return the text of one of REDCap's errors, or a blank for any other reply."""
    try:
        return msgspec.json.decode(text_of(body), type=dict[str, str])["error"]
    except (ValueError, KeyError):
        return ""


def _without_values(message: str) -> str:
    """Cut a message where it begins to quote or list the values that it objects to."""
    text = re.split(r"""[:\[('\n]|(?<!parameter )"(?=\w)|[0-9A-Fa-f]{32}""", message)[0]
    return text[:300].strip(" .")
