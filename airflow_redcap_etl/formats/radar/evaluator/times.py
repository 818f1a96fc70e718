"""Functions on times. A TIMESTAMP is in UTC, to the millisecond."""

import re
from collections.abc import Callable
from functools import partial

import polars as pl

from airflow_redcap_etl.core.values import time_zone
from airflow_redcap_etl.formats.radar.evaluator.signatures import Function
from airflow_redcap_etl.formats.radar.evaluator.types import TIMESTAMP, QueryError

_UNIT_MILLISECONDS = {
    "MILLISECOND": 1,
    "SECOND": 1000,
    "MINUTE": 60_000,
    "HOUR": 3_600_000,
    "DAY": 86_400_000,
}
_FIRST, _LAST = -62_135_596_800_000, 253_402_300_799_999  # the years 1 to 9999
# The letters of Java's DateTimeFormatter, and strftime's for each.
_DIRECTIVES = {
    **{"yyyy": "%Y", "uuuu": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%-m"},
    **{"dd": "%d", "d": "%-d", "DDD": "%j", "EEEE": "%A", "EEE": "%a", "E": "%a", "a": "%p"},
    **{"HH": "%H", "H": "%-H", "hh": "%I", "h": "%-I", "mm": "%M", "m": "%-M"},
    **{"ss": "%S", "s": "%-S", "SSS": "%3f", "SSSSSS": "%6f"},
    **{"Z": "%z", "xx": "%z", "xxx": "%:z", "X": "%:::z", "XX": "%z", "XXX": "%:z"},
}
_PATTERNS = {
    **{"Y": "[0-9]{4}", "j": "[0-9]{1,3}", "f": "[0-9]+", "z": "(?:Z|[-+][0-9:]+)"},
    **dict.fromkeys("BbAap", "[A-Za-z]+"),
}


def _strftime(pattern: str, is_for_parsing: bool = False) -> str:
    def respell(found: re.Match[str]) -> str:
        if not found[2]:
            return found[1].replace("''", "'") or "'"
        if found[0] not in _DIRECTIVES:
            raise QueryError(f"'{found[0]}' is not supported in a time pattern.")
        directive = _DIRECTIVES[found[0]]
        return "%#z" if is_for_parsing and directive.endswith("z") else directive

    return re.sub(r"'((?:[^']|'')*)'|([A-Za-z])\2*", respell, pattern.replace("%", "%%"))


def from_milliseconds(count: pl.Series) -> pl.Series:
    """Return timestamps. One beyond the years 1 to 9999 is clipped to a value that is rejected."""
    return count.cast(pl.Int64).clip(_FIRST - 1, _LAST + 1).cast(TIMESTAMP)


def _milliseconds(moment: pl.Series) -> pl.Series:
    return moment.cast(TIMESTAMP).cast(pl.Int64)


def _zoned(moment: pl.Series, zone: str) -> pl.Series:
    return moment.cast(TIMESTAMP).dt.convert_time_zone(time_zone(zone).key)


def _from_zone(local: pl.Series, zone: str) -> pl.Series:
    """Convert to UTC like Java: a repeated time is the earlier, a skipped one keeps its offset."""

    def in_utc(times: pl.Series) -> pl.Series:
        key = time_zone(zone).key
        return _milliseconds(
            times.dt.replace_time_zone(key, ambiguous="earliest", non_existent="null")
        )

    day_before = in_utc(local.dt.offset_by("-1d")) + _UNIT_MILLISECONDS["DAY"]
    return from_milliseconds(in_utc(local).fill_null(day_before))


def _format(moment: pl.Series, pattern: str, zone: str = "UTC") -> pl.Series:
    text = _zoned(moment, zone).dt.to_string(_strftime(pattern))
    return text.str.replace(r"\+00(:?00)?$", "Z") if pattern.endswith("X") else text


def _parse(text: pl.Series, pattern: str, zone: str = "UTC") -> pl.Series:
    directives = _strftime(pattern, is_for_parsing=True)
    moment = text.str.to_datetime(directives, time_unit="ms", strict=False)
    if "%#z" in directives:
        return moment.dt.replace_time_zone(None)
    return _from_zone(moment, zone)


def _parse_date(text: pl.Series, pattern: str) -> pl.Series:
    """Parse a date and ignore what follows it, such as the time in ``2026-03-02T12:00``."""
    pieces = re.findall(r"%[-#0-9]*.|.", _strftime(pattern, is_for_parsing=True))
    regex = "".join(_regex_for(piece) for piece in pieces)
    return _parse(text.str.extract(f"^{regex}", 0), pattern).cast(pl.Date)


def _regex_for(piece: str) -> str:
    """Return a regular expression for one directive, or for one plain character."""
    if len(piece) == 1 or piece == "%%":
        return pl.escape_regex(piece[-1])
    return _PATTERNS.get(piece[-1], "[0-9]{1,2}")


def _shift(sign: int, unit: str, amount: pl.Series, moment: pl.Series) -> pl.Series:
    if not (size := _UNIT_MILLISECONDS.get(unit.removesuffix("S"))):
        raise QueryError(f"The unit must be one of {'S, '.join(_UNIT_MILLISECONDS)}S.")
    shifted = _milliseconds(moment) + amount.cast(pl.Int64) * (sign * size)
    return from_milliseconds(shifted).cast(moment.dtype)


def _convert_zone(moment: pl.Series, old: str, new: str) -> pl.Series:
    return _zoned(_from_zone(moment, old), new).dt.replace_time_zone(None)


def _parser(finish: Callable[[pl.Series], pl.Series]) -> Function:
    return Function("text text! text!?", lambda *given: finish(_parse(*given)))


TIME_FUNCTIONS = {
    "FROM_UNIXTIME": Function("integer", from_milliseconds),
    "UNIX_TIMESTAMP": Function("timestamp", _milliseconds),
    "FROM_DAYS": Function("integer", lambda days: days.cast(pl.Date, strict=False)),
    "UNIX_DATE": Function("date", lambda date: date.cast(pl.Int32)),
    "FORMAT_TIMESTAMP": Function("timestamp text! text!?", _format),
    "FORMAT_DATE": Function("date text!", _format),
    "TIMESTAMPTOSTRING": Function(
        "integer text! text!?", lambda count, *how: _format(from_milliseconds(count), *how)
    ),
    "PARSE_TIMESTAMP": _parser(lambda moment: moment),
    "PARSE_DATE": Function("text text!", _parse_date),
    "STRINGTOTIMESTAMP": _parser(_milliseconds),
    "CONVERT_TZ": Function("timestamp text! text!", _convert_zone),
    "TIMESTAMPADD": Function("text! integer timestamp", partial(_shift, 1)),
    "TIMESTAMPSUB": Function("text! integer timestamp", partial(_shift, -1)),
    "DATEADD": Function("text! integer date", partial(_shift, 1)),
    "DATESUB": Function("text! integer date", partial(_shift, -1)),
}
