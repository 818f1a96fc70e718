"""A process that runs on the engine, and so answers the commands about stored state."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from airflow_redcap_etl.core.cuts import Point
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.core.status import Status
from airflow_redcap_etl.engine.job import Job

if TYPE_CHECKING:
    from airflow_redcap_etl.engine.context import RunContext
    from airflow_redcap_etl.engine.dataset import Dataset
    from airflow_redcap_etl.engine.loaded import LoadedTable
    from airflow_redcap_etl.state.store import StateStore

J = TypeVar("J", bound=Job)


@dataclass(frozen=True, kw_only=True)
class JobProcess(Process, Generic[J]):
    job: J = field(repr=False)

    state_commands: ClassVar[tuple[str, ...]] = ()  # "state set" and "state reset", if they apply

    def inspect(self, run: Run) -> "RunContext[J]":
        """Return a context that can read everything and change nothing."""
        from airflow_redcap_etl.engine.context import RunContext

        return RunContext(self.job, run)

    def between_runs(self, run: Run) -> "AbstractContextManager[RunContext[J]]":
        """Take the process's turn for a change that is not recorded as a run."""
        from airflow_redcap_etl.engine.maintenance import between_runs

        return between_runs(self.job, run)

    def recorded_jobs(self, run: Run) -> Sequence[Job]:
        """Return the jobs whose state the commands show and change."""
        return [self.job]

    def _stores(self, run: Run) -> "list[StateStore]":
        from airflow_redcap_etl.engine.connections import homes

        return [store for job in self.recorded_jobs(run) for store in homes(job, run)]

    def status(self, run: Run) -> list[Status]:
        return [store.status() for store in self._stores(run)]

    def dataset(self, run: Run, only: Sequence[str] = ()) -> "AbstractContextManager[Dataset]":
        """Open the loaded tables, as one run left them. The source is never asked.

        Tables that match none of the globs in ``only`` may be left out, to save work.
        """
        from airflow_redcap_etl.engine.loaded import open_dataset

        return open_dataset(self.id, self._stores(run), run, lambda: self.loaded_tables(run), only)

    def past_dataset(self, run: Run, point: Point) -> "AbstractContextManager[Dataset]":
        """Open the tables as they were at a cut or a time."""
        raise self._unsupported("--as-of")

    def loaded_tables(self, run: Run) -> "Sequence[LoadedTable]":
        """Return the tables that the process loads, parents first. Some may not exist."""
        from airflow_redcap_etl.engine.loaded import counted_tables

        return [table for store in self._stores(run) for table in counted_tables(store)]

    def named_lock(self, run: Run, name: str) -> AbstractContextManager[None]:
        """Take turns, for a block, with all that lock this name in the process's first home."""
        return self._stores(run)[0].db.named_lock(name)

    def unfinished_run(self, run: Run) -> str | None:
        for store in self._stores(run):
            if store.is_installed():
                with store.db.reading() as connection:
                    if unfinished := store.runs(connection).unfinished():
                        return unfinished[0].run_id
        return None

    def set_cutoff(self, run: Run, cutoff: datetime) -> None:
        self._require("state set")
        for store in self._stores(run):
            store.install()
            with store.db.exclusive() as connection:
                store.save_state(connection, cutoff=cutoff)

    def reset_state(self, run: Run) -> None:
        self._require("state reset")
        for store in self._stores(run):
            if store.is_installed():
                store.install()
                with store.db.exclusive() as connection:
                    details = store.state(connection).details_as(dict[str, Any])
                    store.reset(connection)
                    if kept := details and self.details_after_reset(details):
                        store.save_state(connection, details=kept)

    def details_after_reset(self, details: dict[str, Any]) -> dict[str, Any]:
        """Return what must remain of the format's stored details when the state is reset."""
        return {}

    def _require(self, command: str) -> None:
        if command not in self.state_commands:
            raise self._unsupported(command)
