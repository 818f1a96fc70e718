"""Makes a wide table fit: first by narrower types, then by dividing its columns among parts."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from airflow_redcap_etl.databases.capabilities import Limits
from airflow_redcap_etl.formats.redcap.declared import Column


@dataclass(frozen=True)
class TableCapacity:
    """What one table has room for. Its ``keys`` identify a row, so every part has them as is."""

    limits: Limits
    has_primary_key: bool
    keys: Collection[str]

    def can_create(self, columns: Sequence[Column]) -> bool:
        return self.limits.can_create(columns, self.has_primary_key)

    def holds_any_row(self, columns: Sequence[Column]) -> bool:
        may_overflow = self.limits.may_overflow(columns, self.has_primary_key)
        return self.can_create(columns) and not may_overflow

    def narrowed(self, column: Column) -> Column:
        """Return the column as unsized text, if that takes less room in the row."""
        if column.type not in ("char", "varchar") or column.name in self.keys:
            return column
        text = replace(column, type="text", size=None)
        savings = [each.width(column) - each.width(text) for each in self.limits.declared_rows]
        return text if savings and min(savings) >= 0 and max(savings) > 0 else column

    def divide(
        self, columns: Sequence[Column], labels: Collection[str], earlier: Mapping[str, int]
    ) -> dict[str, int]:
        """Return the part, counting from 1, of each column that is not a key.

        A label stays beside its code. A column stays in its ``earlier`` part while there is room,
        so that a new field does not push others out from under users' queries.
        """
        groups: list[list[Column]] = []
        for column in columns:
            if column.name in labels:
                groups[-1].append(column)
            elif column.name not in self.keys:
                groups.append([column])
        parts: dict[str, int] = {}
        for number in set(earlier.values()):
            held = [group for group in groups if earlier.get(group[0].name) == number]
            self._fill(number, held, columns, parts)
        number = max(parts.values(), default=1)
        while waiting := [group for group in groups if group[0].name not in parts]:
            if not self._fill(number, waiting, columns, parts) and number not in parts.values():
                parts |= {column.name: number for column in waiting[0]}  # the database decides
            number += 1
        return parts

    def _fill(
        self,
        number: int,
        groups: Sequence[list[Column]],
        columns: Sequence[Column],
        parts: dict[str, int],
    ) -> int:
        """Add the first groups to a part, as many as it has room for, and return their count."""

        def overflows(count: int) -> bool:
            names = {column.name for group in groups[:count] for column in group}
            names |= {*self.keys, *(name for name, part in parts.items() if part == number)}
            return not self.holds_any_row([each for each in columns if each.name in names])

        count = bisect_left(range(1, len(groups) + 1), True, key=overflows)
        parts |= {column.name: number for group in groups[:count] for column in group}
        return count
