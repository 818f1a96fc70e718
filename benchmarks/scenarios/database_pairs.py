"""500,000 rows of 20 columns between every pair of databases, against batched executemany."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks import observations
from benchmarks.bench import Bench
from benchmarks.measure import Result, median
from tests.support.databases import Database

ROWS = 500_000
KINDS = ("mariadb", "postgresql", "sqlite")


def digest(database: Database) -> tuple[int, int]:
    with database.engine.connect() as connection:
        hashes = [hash(repr(row)) for row in connection.exec_driver_sql("SELECT * FROM obs")]
    return len(hashes), sum(hashes)


def race(bench: Bench, source: Database, name: str, kind: str) -> Result:
    peer, ours = [], []
    for _ in range(bench.options.repeat):
        with bench.fresh(kind) as theirs, bench.fresh(kind) as mine, bench.folder() as folder:
            observations.create(theirs)
            observations.create(mine)
            peer.append(
                observations.run_peer(sys.executable, "copy_executemany.py", source, theirs)
            )
            ours.append(observations.run_job(folder, source, mine, creates=False))
            wanted, found = digest(theirs), digest(mine)
    differences = "" if wanted == found else f"rows and checksum: {wanted} against {found}"
    case = f"{found[0]} rows, {name} to {kind}"
    return Result(case, "executemany", median(peer), median(ours), "same rows", differences)


def seeded_sources(bench: Bench, stack: ExitStack) -> dict[str, Database]:
    sources = {kind: stack.enter_context(bench.fresh(kind)) for kind in KINDS}
    observations.seed(sources["mariadb"], bench.scaled(ROWS))
    for kind in KINDS[1:]:
        observations.create(sources[kind])
        script = "copy_executemany.py"
        observations.run_peer(sys.executable, script, sources["mariadb"], sources[kind])
    return sources


def run(bench: Bench) -> Iterator[Result]:
    with ExitStack() as stack:
        sources = seeded_sources(bench, stack)
        for kind in filter(KINDS.__contains__, bench.destinations(*KINDS)):
            for name, source in sources.items():
                yield race(bench, source, name, kind)
