"""Remembers the rejects that a page found too late, so that its next try leaves them out."""

from collections import defaultdict
from typing import NamedTuple

import polars as pl

from airflow_redcap_etl.formats.epts.load.outcomes import INSERTED
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.keys import ID, OCCURRENCE, OUTCOME, TARGET
from airflow_redcap_etl.formats.epts.plan.routes import Relation, TableRoute


class Redo(Exception):
    """Some rows have turned out to be rejects after others relied on them. Begin the page again."""


class Refusal(NamedTuple):
    reason: str
    field: str | None = None
    value: str | None = None


Refusals = dict[tuple[str, int], Refusal]  # by the source row's key and occurrence


class RowsRefused(Exception):
    """A table cannot take these rows' values."""

    def __init__(self, route: TableRoute, rows: Refusals) -> None:
        super().__init__()
        self.route, self.rows = route, rows


class KnownRejects:
    """Holds the references that lead to no parent, and the rows that their table refuses."""

    def __init__(self) -> None:
        self.references: dict[Relation, set[str]] = defaultdict(set)
        self.rows: dict[TableRoute, Refusals] = defaultdict(dict)

    def among(self, relation: Relation, references: pl.Series) -> pl.Series:
        """Return which of these references are known to lead to no parent."""
        if not (known := self.references[relation]):
            return pl.repeat(False, len(references), eager=True)
        return pl.Series([each in known for each in references], dtype=pl.Boolean)

    def rejected(self, route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the rows, with those rejected that the table is known to refuse."""
        if not (known := self.rows[route]):
            return rows
        found = [known.get(row, (None,) * 3) for row in rows.select(ID, OCCURRENCE).iter_rows()]
        why = pl.DataFrame(found, dict.fromkeys(Refusal._fields, pl.String), orient="row")
        texts = {each.name: pl.lit(each) for each in why}
        return keys.rejected(rows, why["reason"].is_not_null(), **texts)


class Dependents:
    """Records which rows of one try relied on which, so that a whole chain is given up at once."""

    def __init__(self) -> None:
        self._children: list[tuple[TableRoute, Relation, pl.Series, pl.Series]] = []
        self._parents: list[tuple[Relation, pl.Series, pl.Series]] = []
        self._decided: dict[TableRoute, list[pl.DataFrame]] = defaultdict(list)

    def note_children(
        self, route: TableRoute, relation: Relation, ids: pl.Series, references: pl.Series
    ) -> None:
        if relation.provider and relation.fallback is None:
            self._children.append((route, relation, ids, references))

    def note_parents(self, relation: Relation, ids: pl.Series, references: pl.Series) -> None:
        self._parents.append((relation, ids, references))

    def note_outcomes(self, route: TableRoute, parts: list[pl.DataFrame]) -> None:
        self._decided[route] += [part.select(ID, TARGET, OUTCOME) for part in parts]

    def _new_rows(self) -> set[tuple[TableRoute, str]]:
        """Return the rows that are in the destination only because this try inserted them."""
        is_new = (pl.col(OUTCOME) == INSERTED) & pl.col(ID).is_unique() & pl.col(TARGET).is_unique()
        return {
            (route, id)
            for route, parts in self._decided.items()
            for id in pl.concat(parts, how="vertical_relaxed").filter(is_new)[ID]
        }

    def spread(self, known_rejects: KnownRejects) -> None:
        """Add the references to the new rows that will be rejected, to any depth."""
        new, children, referring = self._new_rows(), defaultdict(list), defaultdict(list)
        for route, relation, ids, references in self._children:
            for id, reference in zip(ids, references, strict=True):
                if (route, id) in new:
                    children[relation, reference].append((route, id))
        for relation, ids, references in self._parents:
            for id, reference in zip(ids, references, strict=True):
                referring[relation.provider, id].append((relation, reference))
        waiting = [each for each in children if each[1] in known_rejects.references[each[0]]]
        while waiting:
            for row in children.pop(waiting.pop(), ()):
                for relation, reference in referring.pop(row, ()):
                    known_rejects.references[relation].add(reference)
                    waiting.append((relation, reference))
