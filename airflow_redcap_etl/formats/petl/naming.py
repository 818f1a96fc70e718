"""Step ids that read well in a graph, and stay the same when jobs are added around them."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

MAX_NAME = 48
MAX_PATH = 200  # Airflow's limit on a task's id is 250, and a user's own groups need some


def slug(text: str, length: int = MAX_NAME) -> str:
    """Return a text as an id. A long one loses its middle, as titles differ at their ends."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    words = re.sub(r"[^\w-]+", "_", plain[:1000]).strip("_-").split("_")
    while len(words) > 2 and len("_".join(words)) > length:
        del words[len(words) // 2]
    return "_".join(words)[:length]


class Names:
    """Gives the members of one group their ids."""

    def __init__(self, group_id: str) -> None:
        self._prefix = f"{group_id}." if group_id else ""
        self._counts = {} if group_id else {"start": 1, "finish": 1}

    def next_id(self, *titles: str) -> str:
        """Return a new id, made from the first title that has any letters."""
        length = max(3, min(MAX_NAME, (MAX_PATH - len(self._prefix)) // 2))
        name = base = next(filter(None, (slug(title, length) for title in titles)))
        while name.lower() in self._counts:
            self._counts[base.lower()] += 1
            name = f"{base}_{self._counts[base.lower()]}"
        self._counts[name.lower()] = 1
        return self._prefix + name


def iteration_titles(iterations: Sequence[Mapping[str, str]]) -> list[str]:
    """Return as titles the values of as few keys as tell the iterations apart."""
    keys: list[str] = []
    distinct = 1
    for key in dict.fromkeys(key for iteration in iterations for key in iteration):
        if not all(key in iteration for iteration in iterations):
            continue
        found = len({tuple(each[name] for name in (*keys, key)) for each in iterations})
        if found == len(iterations) and len({each[key] for each in iterations}) == found:
            keys = [key]
            break
        if found > distinct:
            keys, distinct = [*keys, key], found
    return [
        "_".join(re.sub(r"\.ya?ml$|\.sql$", "", iteration[key]) for key in keys)
        for iteration in iterations
    ]
