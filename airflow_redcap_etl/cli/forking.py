"""Gives each of many processes an interpreter of its own, without paying for the imports again."""

import gc
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from itertools import chain, groupby
from pathlib import Path
from typing import Any, TypeVar

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import Resources
from airflow_redcap_etl.engine.process import JobProcess

T = TypeVar("T")
INQUIRIES_AT_ONCE = 6
MOST_IN_A_SHARE = 12
_DIALECTS = {"postgres": "postgresql", "mysql": "mysql", "sqlite": "sqlite"}  # by adapter
_ROOT = Path(__file__).parents[1]

_inherited: list[Callable[[int], Any]] = []  # how forked workers get what cannot be pickled


def can_fork() -> bool:
    """Say whether a fork is safe. No thread survives one, and Polars needs its own once used."""
    is_alone = threading.active_count() == 1 and "polars" not in sys.modules
    return is_alone and sys.platform == "linux"


def preload(processes: Sequence[Process]) -> None:
    """Import now what each of the forked interpreters would import for itself.

    No module may compute with Polars as it is imported, or the children would hang.
    """
    packages = ["engine", "state", *{f"formats.{process.format}" for process in processes}]
    files = (
        file for name in packages for file in _ROOT.joinpath(*name.split(".")).rglob("[!_]*.py")
    )
    modules = sorted(".".join(file.relative_to(_ROOT).with_suffix("").parts) for file in files)
    described = [process.describe() for process in processes]
    ends = " ".join(end for each in described for end in (*each.sources, *each.destinations))
    uses_airflow = AIRFLOW_SCHEME in ends  # whose connections may be of any kind
    adapters = [name for name in _DIALECTS if uses_airflow or name in ends]
    modules += (f"databases.{name}{part}" for name in adapters for part in ("", ".access"))
    if uses_airflow:
        modules.append("hooks.connections")
    modules = [f"airflow_redcap_etl.{name}" for name in modules]
    for name in (*modules, *(f"sqlalchemy.dialects.{_DIALECTS[name]}" for name in adapters)):
        with suppress(ImportError):  # the process that needs it will say what is missing
            import_module(name)
    gc.freeze()  # or the first collection in each child would copy all shared memory


def side_by_side(
    work: Callable[[Process, Resources], T], processes: Sequence[Process]
) -> Iterator[T]:
    """Yield the results in order. The work must change nothing, as Ctrl-C simply ends it.

    It is given the place to keep its databases, since connecting is much of a short inquiry.
    """
    shares = list(_shares(processes))

    def do_share(index: int) -> list[T]:
        with Resources() as databases:
            return [work(process, databases) for process in shares[index]]

    if len(processes) < 3 or not can_fork():
        yield from chain.from_iterable(map(do_share, range(len(shares))))
        return
    preload(processes)
    _inherited[:] = [do_share]
    with ProcessPoolExecutor(
        min(INQUIRIES_AT_ONCE, len(processes)),
        multiprocessing.get_context("fork"),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_DFL),
    ) as pool:
        try:
            yield from chain.from_iterable(pool.map(_do_inherited, range(len(shares))))
        except BaseException:
            for worker in multiprocessing.active_children():
                worker.kill()
            raise


def _shares(processes: Sequence[Process]) -> Iterator[list[Process]]:
    """Yield neighbours that use the same databases, few enough to keep all workers busy."""

    def ends(process: Process) -> object:
        with suppress(EtlError):  # which the work will report
            if isinstance(process, JobProcess):
                described = process.describe()
                return process.job.homes, described.sources, described.destinations
        return process.id

    size = max(1, min(len(processes) // (3 * INQUIRIES_AT_ONCE), MOST_IN_A_SHARE))
    for _, group in groupby(processes, ends):
        yield from in_groups(group, size)


def _do_inherited(index: int) -> Any:
    return _inherited[0](index)
