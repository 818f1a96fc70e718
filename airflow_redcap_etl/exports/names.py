"""Fits the names of tables and columns to a format. Those that it allows stay as they are."""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True)
class Naming:
    """What a format allows. Names must differ in more than case, as most readers ignore it."""

    forbidden: str = r"\x00"  # a pattern of what becomes an underscore
    bad_start: str = r"(\^.*\$)?$"  # of names that get a "v" in front; Polars would expand ^...$
    reserved: Collection[str] = ()  # in lower case
    longest: int = 255  # in bytes

    def fit(self, names: Iterable[str]) -> dict[str, str]:
        """Return each name as the format gets it. A long one ends in a digest of the whole."""
        wanted = list(names)
        taken, fitted = set(self.reserved), {}
        for name in sorted(wanted, key=lambda each: self._spelled(each, 1) != each):
            choices = (self._spelled(name, number) for number in count(1))
            fitted[name] = next(choice for choice in choices if choice.lower() not in taken)
            taken.add(fitted[name].lower())
        return {name: fitted[name] for name in wanted}

    def _spelled(self, name: str, number: int) -> str:
        text = re.sub(self.forbidden, "_", name)
        text = "v" * bool(re.match(self.bad_start, text)) + text + f"_{number}" * (number > 1)
        if len(text.encode()) <= self.longest:
            return text
        digest = hashlib.sha256(text.encode()).hexdigest()[:6]
        return f"{text.encode()[: self.longest - 7].decode(errors='ignore')}_{digest}"


# What every file system and object store takes, with room for an extension.
FILE_NAMING = Naming(
    r'[\x00-\x1f/\\:*?"<>|%#\[\]]|^\.|[. ]$',
    r"(?i)(con|prn|aux|nul|com\d|lpt\d)?$",  # devices in Windows
    reserved=("codebook", "manifest"),
    longest=200,
)
