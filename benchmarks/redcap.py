"""A race between REDCap-ETL and us: one config, one stand-in server, two fresh destinations."""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, CsvFolder, Destination, settle
from benchmarks.measure import Cost, Failure, Result, measure, median
from tests.support.command import REDCAP_ETL, redcap_etl
from tests.support.configs import task, write_task, write_workflow
from tests.support.standin import ServedProject, standin

RECORDS = {"classic": 50_000, "longitudinal": 10_000, "wide": 2_000}
DELAY = {"per_request": 0.2, "per_cell": 2e-6}  # seconds
# Where the pace would otherwise be set by REDCap's limit on requests, which REDCap-ETL ignores.
UNLIMITED = {"requests_per_minute": 100_000}


@contextmanager
def served(
    bench: Bench, shape: str, records: int | None = None, needs_peer: bool = True
) -> Iterator[ServedProject]:
    if needs_peer and not bench.options.redcap_etl:
        raise Failure("name a checkout of REDCap-ETL with --redcap-etl")
    name = f"{shape}:{records or bench.scaled(RECORDS[shape])}"
    with standin(bench.options.tools, f"--synthetic={name}={name}", "--warm") as project:
        yield project


def generated_rules(bench: Bench, project: ServedProject) -> list[str]:
    with bench.folder() as folder:
        config = write_task(folder / "study.ini", project, db_connection="CSV:.")
        return redcap_etl("rules", config).splitlines()


@dataclass
class Race:
    bench: Bench
    project: ServedProject
    destination: str
    delayed: bool = False
    rules: str | None = None
    properties: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    tasks: int = 0  # of a workflow that loads the project so many times; 0 for a plain task
    prepare: Callable[["Race", Destination], None] | None = None  # our destination, untimed

    def run(self) -> Result:
        """The two take turns. Each cost is a median; the last round's tables are compared."""
        # The stand-in renders each set of columns once, and is warm for REDCap-ETL's only.
        with self.bench.fresh(self.destination) as scratch:
            self.load_with_ours(scratch)
        peer_costs, our_costs, differences = [], [], ""
        for turn in range(1, self.bench.options.repeat + 1):
            with (
                self.bench.fresh(self.destination) as theirs,
                self.bench.fresh(self.destination) as ours,
            ):
                cost, our_traffic = self.our_turn(ours)
                our_costs.append(cost)
                settle(ours)
                with self._traffic() as peer_traffic:
                    peer_costs.append(self.load_with_peer(theirs))
                if turn == self.bench.options.repeat:
                    differences = self.differences(theirs, ours)
        share = our_traffic["cells"] / peer_traffic["cells"]
        in_flight = our_traffic["peak_concurrency"]
        note = f"{share:.1%} of the cells, requests at once: {in_flight}"
        case = f"{self.project.name} into {self.destination}"
        return Result(case, "REDCap-ETL", median(peer_costs), median(our_costs), note, differences)

    def our_turn(self, destination: Destination) -> tuple[Cost, dict[str, Any]]:
        """Return the cost of our load into a fresh destination, and the server's counters."""
        if self.prepare:
            self.prepare(self, destination)
        settle(destination)
        with self._traffic() as traffic:
            return self.load_with_ours(destination), traffic

    def load_with_ours(self, destination: Destination) -> Cost:
        with self._config(destination.db_connection) as config:
            return measure(REDCAP_ETL, "run", config)

    def load_with_peer(self, destination: Destination) -> Cost:
        connection, environment = destination.db_connection, {}
        if destination.kind == "postgresql":  # it cannot take this port in its string
            connection, _, environment["PGPORT"] = connection.rpartition(":")
        script = self.bench.options.redcap_etl / "bin" / "redcap_etl.php"
        with self._config(connection) as config:
            return measure("php", script, "-c", config, **environment)

    @contextmanager
    def _config(self, connection: str) -> Iterator[Path]:
        own = task(self.project, rules=self.rules, **self.properties)
        shared = {"db_connection": connection, "db_ssl": False, "settings": self.settings}
        tasks = {f"site_{n}": own | {"table_prefix": f"s{n}_"} for n in range(self.tasks)}
        with self.bench.folder() as folder:
            path = folder / "study.ini"
            yield (
                write_workflow(path, tasks, **shared)
                if tasks
                else write_task(path, **own, **shared)
            )

    @contextmanager
    def _traffic(self) -> Iterator[dict[str, Any]]:
        """Delays the server if asked to, and afterwards holds its counters."""
        counters: dict[str, Any] = {}
        self.project.control("reset")
        if self.delayed:
            self.project.control("latency", **DELAY)
        yield counters
        counters |= self.project.control("counters")
        self.project.control("reset")

    def differences(self, theirs: Destination, ours: Destination, *ignored: str) -> str:
        if isinstance(theirs, CsvFolder) or isinstance(ours, CsvFolder):
            names = {path.name for side in (theirs, ours) for path in side.path.glob("[!_]*.csv")}
            different = [n for n in names if _lines(theirs.path / n) != _lines(ours.path / n)]
            return ", ".join(sorted(different)) if names else "no files were written"
        compare = self.bench.options.tools / "compare_tables.py"
        command = [sys.executable, "-B", compare, "--renumber", theirs.url, ours.url]
        command += (f"--ignore={table}" for table in ignored)
        done = subprocess.run(command, capture_output=True, text=True)
        return (done.stdout + done.stderr)[:2000] if done.returncode else ""


def _lines(path: Path) -> Counter[bytes]:
    """REDCap-ETL does not escape quotes, so files are compared by line, less quotes and keys."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return Counter(re.sub(rb'^(\d+,)+|"', b"", line) for line in lines)
