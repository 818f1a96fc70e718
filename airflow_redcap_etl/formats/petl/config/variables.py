"""``${name}`` in jobs and SQL, and which variables hold secrets."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from airflow_redcap_etl.core.errors import EtlError

MAX_DEPTH = 50
MAX_GROWTH = 4 << 20  # characters that variables may add to one text
REFERENCE = re.compile(r"\$\$\{|\$\{([^}]{0,500}+)\}")
_SECRET = re.compile(r"passw|passphrase|pwd|secret|token|credential|api.?key|(?<![a-z])pass$", re.I)
HIDDEN = "***"
Lookup = Callable[[str], str | None]


def is_secret(name: str) -> bool:
    return _SECRET.search(name) is not None


def substitute(text: str, lookup: Lookup, reference: re.Pattern[str] = REFERENCE) -> str:
    """Fill in each ``${name}``, also within the values. An unknown name stays as written."""
    expanded: dict[str, str] = {}

    def expand(text: str, chain: tuple[str, ...]) -> str:
        growth = 0

        def value_of(found: re.Match[str]) -> str:
            nonlocal growth
            if (name := found[1]) is None:
                return "${"
            if name in chain or len(chain) > MAX_DEPTH:
                names = " > ".join(each.partition(":")[0] for each in (*chain, name))
                raise EtlError(f"Variables form a cycle: {names}.", "Give one of them a value.")
            if name not in expanded:
                if (value := lookup(name)) is None:
                    return found[0]
                expanded[name] = expand(value, (*chain, name))
            if (growth := growth + len(expanded[name])) > MAX_GROWTH:
                cause = f"Variables expand past the limit of {MAX_GROWTH:,} characters."
                raise EtlError(cause, "Look for values that repeat one another.")
            return expanded[name]

        return reference.sub(value_of, text)

    return expand(text, ()) if "${" in text else text


@dataclass(frozen=True)
class Parameters:
    """A job's variables. One is secret if its name says so, or if it is made from a secret."""

    values: Mapping[str, str] = field(default_factory=dict, repr=False)
    secret_names: frozenset[str] = frozenset()

    def fill(self, text: str) -> str:
        return substitute(text, self.values.get)

    def has_secret(self, text: str) -> bool:
        names = filter(None, REFERENCE.findall(text))
        return any(name in self.secret_names or is_secret(name) for name in names)

    def secrets(self, known: Iterable[str]) -> list[str]:
        """Return the secret values, and the known secrets that they are made from."""
        own = [self.values[name] for name in self.secret_names]
        within = (text for text in known if any(text in value for value in own))
        return list(filter(str.strip, (*own, *within)))

    def without_secrets(self) -> Self:
        return replace(self, values={**self.values, **dict.fromkeys(self.secret_names, HIDDEN)})

    def with_values(
        self,
        written: Mapping[str, str],
        fill: Callable[[str], str],
        has_other_secret: Callable[[str], bool],
    ) -> Self:
        if not written:
            return self
        secret = {
            name
            for name, text in written.items()
            if is_secret(name) or self.has_secret(text) or has_other_secret(text)
        }
        values = {**self.values, **{name: fill(text) for name, text in written.items()}}
        return replace(self, values=values, secret_names=self.secret_names - set(written) | secret)
