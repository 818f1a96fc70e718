"""What a format tells the engine about one of its configs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.settings import Settings


class NamedLock(NamedTuple):
    """A lock that runs of different processes take turns at, by its name and database."""

    name: str  # it has a space, which no process's id has
    place: Address


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Job(ABC):
    """One config, read offline. A format subclasses this, and adds what its steps need."""

    id: str  # under which its runs are recorded
    settings: Settings = field(default_factory=Settings)

    # Whether what a failed run has done still stands after a partial run has come between.
    steps_are_independent: ClassVar[bool] = False
    needs_sql: ClassVar[bool] = False  # so a folder of files cannot be its home

    @property
    @abstractmethod
    def homes(self) -> Sequence[Address]:
        """Return the databases that record its runs. The first also keeps its steps' results."""

    @property
    def locks(self) -> Sequence[NamedLock]:
        """Return the locks that a run holds from its first step to its last."""
        return ()

    @property
    def own_schema(self) -> str:
        """Return the schema that is its home if its login cannot use a database's state tables."""
        return ""

    @property
    def owner(self) -> str:
        """Return the name under which it owns tables. Jobs that share tables share this name."""
        return self.id
