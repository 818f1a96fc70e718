"""3 million rows of 20 columns from MariaDB to PostgreSQL, against other ways to copy them."""

import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import observations
from benchmarks.bench import Bench, settle
from benchmarks.measure import Cost, Result, measure, median
from tests.support.databases import Database

ROWS = 3_000_000
Copier = Callable[[Database, Database, Path], Cost]


def digest(database: Database, table: str) -> tuple[object, ...]:
    """Whatever types the tool chose."""
    plain = {"DATETIME": "timestamp", "DECIMAL(12, 3)": "numeric(12, 3)", "SMALLINT": "int"}
    cells = (f"{n}::{plain.get(t, 'text')}" for n, (t, _) in observations.COLUMNS.items())
    sql = f"SELECT count(*), sum(hashtextextended(({', '.join(cells)})::text, 0)) FROM {table}"
    return database.rows(sql)[0]


def generic_transfer(source: Database, target: Database, folder: Path) -> Cost:
    observations.create(target)
    script = "copy_generic_transfer.py"
    return observations.run_peer(sys.executable, script, source, target, AIRFLOW_HOME=str(folder))


def dlt(python: Path) -> Copier:
    def copy(source: Database, target: Database, folder: Path) -> Cost:
        settings = {"DLT_DATA_DIR": str(folder), "RUNTIME__DLTHUB_TELEMETRY": "false"}
        cost = observations.run_peer(python, "copy_dlt.py", source, target, **settings)
        target.execute("ALTER TABLE dlt.obs SET SCHEMA public")
        return cost

    return copy


def sling(program: Path) -> Copier:
    def copy(source: Database, target: Database, folder: Path) -> Cost:
        words = "run --src-conn SOURCE --tgt-conn TARGET --tgt-object public.obs"
        return measure(
            program,
            *words.split(),
            f"--src-stream={source.name}.obs",
            "--src-options",
            '{"empty_as_null": false, "null_if": "\\\\N"}',
            SOURCE=source.url.replace("+pymysql", ""),
            TARGET=target.url.replace("+psycopg", "") + "?sslmode=disable",
            SLING_HOME_DIR=str(folder),
            SLING_DISABLE_TELEMETRY="true",
            SLING_LOADED_AT_COLUMN="false",
        )

    return copy


def shell_pipe(source: Database, target: Database, folder: Path) -> Cost:
    """The limit. It takes the text 'NULL' for NULL and cannot pass CR, so it is not compared."""
    observations.create(target)
    assert source.server
    columns = ", ".join(observations.COLUMNS).replace(
        "value_text", "REPLACE(value_text, '\\r', '')"
    )
    pipe = (
        'mariadb --no-defaults -h 127.0.0.1 -P "$PORT" -u root --default-character-set=utf8mb4'
        ' --batch --quick -N -e "$QUERY" "$NAME" | psql -q "$TARGET" -c "$COPY"'
    )
    return measure(
        *("sh", "-c", pipe),
        MYSQL_PWD=source.server.password,
        PORT=str(source.server.port),
        NAME=source.name,
        QUERY=f"SELECT {columns} FROM obs",
        TARGET=target.url.replace("+psycopg", ""),
        COPY="COPY obs FROM STDIN (NULL 'NULL')",
    )


def peers(bench: Bench) -> dict[str, Copier]:
    options = bench.options
    found: dict[str, Copier] = {"Airflow": generic_transfer}
    found |= {"dlt": dlt(options.dlt)} if options.dlt else {}
    found |= {"sling": sling(options.sling)} if options.sling else {}
    found |= {"shell pipe": shell_pipe} if shutil.which("psql") else {}
    return {name: copy for name, copy in found.items() if name in (options.peer or found)}


def ours(source: Database, target: Database, folder: Path) -> Cost:
    return observations.run_job(folder, source, target, creates=True)


def run(bench: Bench) -> Iterator[Result]:
    def race(copy: Copier) -> tuple[Cost, tuple[object, ...]]:
        costs = []
        for _ in range(bench.options.repeat):
            with bench.fresh("postgresql") as target, bench.folder() as folder:
                settle(target)
                costs.append(copy(source, target, folder))
                found = digest(target, "obs")
        return median(costs), found

    with bench.fresh("mariadb") as source:
        observations.seed(source, rows := bench.scaled(ROWS))
        mine, wanted = race(ours)
        for name, copy in peers(bench).items():
            cost, found = race(copy)
            is_exact = copy is not shell_pipe
            is_same = found[0] == rows and (found == wanted or not is_exact)
            differences = "" if is_same else f"rows and checksum: {found} against our {wanted}"
            note = "same rows" if is_exact else "the pipe changes some values"
            yield Result(f"{rows} rows", name, cost, mine, note, differences)
