"""A million questionnaire answers from exported files, against a plain loop with executemany."""

import gzip
import json
import random
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.bench import Bench, settle
from benchmarks.measure import Result, measure, median
from tests.radar.studies import NOON, RESPONSES, response, write_process
from tests.support.command import REDCAP_ETL
from tests.support.databases import Database

ANSWERS, ANSWERS_PER_RESPONSE, RESPONSES_PER_FILE, SUBJECTS = 1_000_000, 20, 50, 100
LOOP = Path(__file__).parents[1] / "radar_loop.py"
COLUMNS = (
    '"PROJECT", "SUBJECT", "SOURCE", "TOPIC_NAME", "CATEGORY", "VARIABLE", "OBSERVATION_TIME",'
    ' "OBSERVATION_TIME_END", "TYPE", "VALUE_NUMERIC", "VALUE_TEXTUAL"'
)


def write_exports(folder: Path, answers: int) -> None:
    chance = random.Random(0)
    values = [*range(5), 2.5, 71.25, "3", "yes", "no", "slept badly, woke early"]
    for number in range(-(-answers // (ANSWERS_PER_RESPONSE * RESPONSES_PER_FILE))):
        user, hour = f"subject-{number % SUBJECTS}", NOON + number // SUBJECTS * 3600
        lines = (
            json.dumps(response(*given, time=hour + chance.uniform(0, 3600), user=user))
            for given in (
                chance.choices(values, k=ANSWERS_PER_RESPONSE) for _ in range(RESPONSES_PER_FILE)
            )
        )
        name = f"{datetime.fromtimestamp(hour, UTC):%Y%m%d_%H00}.json.gz"
        path = folder / "p" / user / RESPONSES / "diary" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress("\n".join(lines).encode(), 6))


def digest(database: Database) -> tuple[object, ...]:
    sql = f"SELECT count(*), sum(hashtextextended(({COLUMNS})::text, 0)) FROM observation"
    return database.rows(sql)[0]


def run(bench: Bench) -> Iterator[Result]:
    with bench.folder() as folder:
        write_exports(folder / "exports", bench.scaled(ANSWERS))
        loops, ours = [], []
        for _ in range(bench.options.repeat):
            with bench.fresh("postgresql") as theirs, bench.fresh("postgresql") as mine:
                url = theirs.url.replace("+psycopg", "")
                settle(theirs)
                loops.append(measure(sys.executable, LOOP, folder / "exports", DATABASE_URL=url))
                settle(theirs)
                config = write_process(folder, mine)
                ours.append(measure(REDCAP_ETL, "run", config))
                wanted, found = digest(theirs), digest(mine)
    differences = "" if wanted == found else f"rows and checksum: {wanted} against {found}"
    case = f"{found[0]} answers into postgresql"
    yield Result(case, "plain loop", median(loops), median(ours), "same rows", differences)
