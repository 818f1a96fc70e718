"""Fast checks of a whole column of text, for real dates and for NUL characters."""

import polars as pl

_LEAP_YEAR = r"(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MONTH_AND_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
# A day that the calendar has. Matching it costs no more than matching the shape of one.
REAL_DAY = rf"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"


def holds_nul(values: pl.Series) -> bool:
    """Say whether any value has a NUL. Searching them joined is several times faster."""
    return "\0" in values.str.join("").item()
