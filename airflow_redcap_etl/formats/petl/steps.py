"""The steps that every tree has. Their work is in ``work``, imported only when one runs."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from airflow_redcap_etl.core.process import Step
from airflow_redcap_etl.core.run import Result, Run
from airflow_redcap_etl.core.tree import Subtree
from airflow_redcap_etl.formats.petl.config.application import Application
from airflow_redcap_etl.formats.petl.config.datasources import Datasource
from airflow_redcap_etl.formats.petl.config.jobs import Library
from airflow_redcap_etl.formats.petl.config.sections import JobFile, Section
from airflow_redcap_etl.formats.petl.settings import PetlSettings

if TYPE_CHECKING:
    from airflow_redcap_etl.formats.petl.work.session import Session


@dataclass(eq=False)
class Context:
    """What all the steps of a process share."""

    process_id: str
    application: Application
    settings: PetlSettings
    leaves: list["Leaf"] = field(default_factory=list, repr=False)

    def main_destination(self) -> Datasource | None:
        """Where most tables are loaded or, if none is, where most scripts are run."""
        loaded = Counter(leaf.target for leaf in self.leaves if leaf.target and leaf.table)
        written = loaded or Counter(leaf.target for leaf in self.leaves if leaf.target)
        return written.most_common(1)[0][0] if written else None


@dataclass(eq=False)
class Hold:
    """A pipeline's wish that these datasources' containers stay up until its last leaf ends."""

    pipeline: str
    datasources: tuple[Datasource, ...]
    last_leaf: str = ""


@dataclass(frozen=True, kw_only=True)
class Leaf(Step):
    """A job that does work of its own. There is a subclass for each such type."""

    context: Context = field(repr=False)
    configuration: Section = field(repr=False)
    holds: tuple[Hold, ...] = ()
    source: Datasource | None = None
    target: Datasource | None = None
    table: str = ""

    may_wait = True  # another job of the tree may have cut in between two tasks

    @classmethod
    @abstractmethod
    def read(cls, configuration: Section, library: Library) -> dict[str, Any]:
        """The values of this type's own fields."""

    def files(self) -> Iterator[JobFile]:
        return iter(())

    @abstractmethod
    def perform(self, session: "Session") -> int | None:
        """Returns how many rows it loaded into its table, if that is its work."""

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.formats.petl.work.lifecycle import run_leaf

        return run_leaf(self, run)

    def forget(self, run: Run) -> None:
        from airflow_redcap_etl.formats.petl.work.lifecycle import forget

        forget(self, run)


@dataclass(frozen=True, kw_only=True)
class Collapsed(Subtree):
    """A container run as one task, which resumes at its failed leaf."""

    context: Context = field(repr=False)

    kind = "subtree"
    may_wait = True

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.formats.petl.work.lifecycle import run_collapsed

        return run_collapsed(self, run)


@dataclass(frozen=True, kw_only=True)
class Start(Step):
    """Waits until no other job of the tree is running, and opens the run's record."""

    context: Context = field(repr=False)

    kind = "start"
    may_wait = True

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.formats.petl.work.lifecycle import start

        return start(self.context, run)


@dataclass(frozen=True, kw_only=True)
class Finish(Step):
    """Records the outcome, stops the containers that the run started, and passes the turn on."""

    context: Context = field(repr=False)

    kind = "finish"
    is_final = True

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.formats.petl.work.lifecycle import finish

        return finish(self.context, run)
