"""PHP's delimited regular expressions, as Python's."""

import re
import warnings

from airflow_redcap_etl.core.errors import EtlError

_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
_OTHER_FLAGS = "uADUSX"  # U, S and X cannot change whether there is a match
_POSIX_CLASSES = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:blank:]": r" \t",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:space:]": r"\s",
    "[:upper:]": "A-Z",
    "[:word:]": r"\w",
    "[:xdigit:]": "0-9A-Fa-f",
    r"\h": r" \t",
}
_SPELLINGS = {r"\z": r"\Z", r"\Z": r"(?=\n?\Z)", r"\h": r"[ \t]", "(?<": "(?P<"}
_TOKEN = re.compile(
    r"\\Q(?P<quoted>.*?)(?:\\E|\Z)|(?P<set>\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*+\])"
    r"|\\.|\(\?<(?![=!])|\$",
    re.DOTALL,
)
_IN_SET = re.compile(r"\[:\^?\w+:\]|\\.|[\[&|~]")


def compile_pcre(text: str) -> re.Pattern[str]:
    opener = text[0]
    body, closer, flags = text[1:].rpartition(_CLOSERS.get(opener, opener))
    if opener.isalnum() or opener == "\\" or not closer:
        raise EtlError("The pattern has no delimiters.", "Write it like '/^0$/'.")
    if set(flags) - {*_FLAGS, *_OTHER_FLAGS}:
        known = "".join(_FLAGS) + _OTHER_FLAGS
        raise EtlError("The pattern has an unknown flag.", f"Use any of {known}.")
    spellings = _SPELLINGS | ({"$": r"\Z"} if "D" in flags and "m" not in flags else {})

    def respell(token: re.Match[str]) -> str:
        if token["quoted"] is not None:
            return re.escape(token["quoted"])
        if token["set"]:
            return "[" + _IN_SET.sub(_respell_in_set, token[0][1:])
        return spellings.get(token[0], token[0])

    options = re.UNICODE if "u" in flags else re.ASCII
    for flag in flags:
        options |= _FLAGS.get(flag, re.NOFLAG)
    try:
        body = _TOKEN.sub(respell, body)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return re.compile(rf"\A(?:{body})" if "A" in flags else body, options)
    except (re.error, RecursionError, OverflowError) as error:
        raise EtlError(f"The pattern cannot be used: {error}.", "Correct or simplify it.") from None


def _respell_in_set(token: re.Match[str]) -> str:
    if token[0] in _POSIX_CLASSES:
        return _POSIX_CLASSES[token[0]]
    if token[0].startswith("[:"):
        raise re.error(f"{token[0]} is not supported")
    return token[0] if token[0].startswith("\\") else "\\" + token[0]
