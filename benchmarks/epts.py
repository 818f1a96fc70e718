"""An epts-etl merge of people and their observations, against INSERT ... SELECT on one server."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.measure import Cost, Result, measure, median
from tests.epts.helpers import connection, create, item, write
from tests.support.databases import Database

PEOPLE, OBSERVATIONS = 200_000, 800_000
TABLES = (
    "person (id AUTO, uuid CHAR(36) NOT NULL UNIQUE, name VARCHAR(50), born DATE, changed DATE,"
    " observations INT)",
    "obs (id AUTO, uuid CHAR(36) NOT NULL UNIQUE, person_id INT NOT NULL, amount DOUBLE PRECISION,"
    " note VARCHAR(50), changed DATE, FOREIGN KEY (person_id) REFERENCES person (id))",
)
NUMBERS = {"mysql": "(SELECT seq n FROM seq_1_to_{}) s", "postgresql": "generate_series(1, {}) n"}
COUNTED = "SELECT COUNT(*) AS observations FROM {0}obs WHERE person_id = {1}"
# Each row goes through a string transformer and a lookup in a table of 1,000 codes.
SHOUTED = "STRING_TRANSFORMER(input:({}).trim().toUpperCase().concat(!))"
RECODED = "MAPPING_TRANSFORMER(codes,old_code,new_code,input:{})"
RECODED_IN_SQL = "(SELECT new_code FROM {}codes WHERE old_code = CAST(s.{} AS INTEGER))"
# The same whatever the keys are.
DIGEST = """SELECT COUNT(*), SUM(o.amount * p.observations), SUM(LENGTH(o.note) * ASCII(o.note)),
                   SUM(o.amount * ASCII(p.uuid) * ASCII(o.uuid))
              FROM obs o JOIN person p ON p.id = o.person_id"""
PEER = """import sys, sqlalchemy
with sqlalchemy.create_engine(sys.argv[1]).begin() as connection:
    for statement in sys.argv[2:]:
        connection.exec_driver_sql(statement)"""


def _transformed(table: str, text: str, code: str) -> dict:
    mapping = [
        {"dstField": text, "transformer": SHOUTED.format(text)},
        {"dstField": code, "transformer": RECODED.format(code)},
    ]
    return item(table, {"tableName": table, "mapping": mapping})


@dataclass
class Merge:
    bench: Bench
    counts_by_query: bool = False
    half_is_there: bool = False
    transforms: bool = False
    factor: int = 1

    def run(self) -> Iterator[Result]:
        for kind in self.bench.destinations("mariadb", "postgresql"):
            if kind in ("mariadb", "postgresql"):
                rounds = [self._round(kind) for _ in range(self.bench.options.repeat)]
                peers, ours, differences = zip(*rounds, strict=True)
                peer, own = median(list(peers)), median(list(ours))
                note = f"{own.wall / peer.wall:.1f}x the time"
                yield Result(kind, "INSERT", peer, own, note, max(differences))

    def alone(self, source: Database, destination: Database) -> Cost:
        """Return the cost of a merge between two PostgreSQL databases, with no peer."""
        self._seed(source, "src.")
        create(destination, *TABLES)
        with self.bench.folder() as folder:
            return self._merge(folder / "all.json", source, destination, "")

    def alone_on(self, kind: str) -> Cost:
        return self._round(kind, with_peer=False)[1]

    def _round(self, kind: str, with_peer: bool = True) -> tuple:
        bench = self.bench
        with (
            bench.fresh(kind) as first,
            bench.fresh(kind) as second,
            bench.fresh(kind) as third,
            bench.folder() as folder,
        ):
            # PostgreSQL cannot select from another database, so there it is a schema.
            source, prefix = (first, "src.") if first.kind != "mysql" else (third, f"{third.name}.")
            self._seed(source, prefix)
            for destination in (first, second):
                create(destination, *TABLES)
            if self.half_is_there:
                self._load_half(source, prefix, first, second, folder)
            statements = self._copy(prefix, "1 = 1")
            peer = with_peer and measure(sys.executable, "-c", PEER, first.url, *statements)
            ours = self._merge(folder / "all.json", source, second, "")
            expected, found = first.rows(DIGEST), second.rows(DIGEST)
            return peer, ours, "" if expected == found else f"{expected} != {found}"

    def _seed(self, source: Database, prefix: str) -> None:
        people, numbers = self.bench.scaled(PEOPLE) * self.factor, NUMBERS[source.kind]
        if source.kind == "postgresql":
            source.execute("CREATE SCHEMA src")
        create(source, *(prefix + t.replace("REFERENCES ", f"REFERENCES {prefix}") for t in TABLES))
        source.execute(
            f"INSERT INTO {prefix}person SELECT n, MD5(CONCAT('p', n)), CONCAT('Person ', n),"
            f" '1990-01-01', '2024-01-01', 1 FROM {numbers.format(people)}",
            f"INSERT INTO {prefix}obs SELECT n, MD5(CONCAT('o', n)), MOD(n * 7, {people}) + 1,"
            f" MOD(n, 100), CONCAT('note ', n), '2024-01-01'"
            f" FROM {numbers.format(self.bench.scaled(OBSERVATIONS) * self.factor)}",
        )
        if self.transforms:
            source.execute(
                f"CREATE TABLE {prefix}codes (old_code INT PRIMARY KEY, new_code INT)",
                f"INSERT INTO {prefix}codes SELECT n - 1, n * 3 FROM {numbers.format(1000)}",
            )
        if source.kind == "postgresql":
            source.execute(f"CREATE INDEX ON {prefix}obs (person_id)", "ANALYZE")

    def _copy(self, prefix: str, where: str) -> list[str]:
        """Return the peer's SQL, which keeps the keys, and so remaps nothing and has no history."""
        counted = f"({COUNTED.format(prefix, 's.id')})" if self.counts_by_query else "observations"
        columns = {"person": f"id, uuid, name, born, changed, {counted}", "obs": "*"}
        if self.transforms:
            shouted, recoded = "CONCAT(UPPER(TRIM({})), '!')".format, RECODED_IN_SQL.format
            columns = {
                "person": f"id, uuid, {shouted('name')}, born, changed,"
                f" {recoded(prefix, 'observations')}",
                "obs": f"id, uuid, person_id, {recoded(prefix, 'amount')}, {shouted('note')},"
                " changed",
            }
        absent = " AND NOT EXISTS (SELECT 1 FROM {} d WHERE d.uuid = s.uuid)" * self.half_is_there
        return [
            f"INSERT INTO {name} SELECT {listed} FROM {prefix}{name} s"
            f" WHERE {where.format('id' if name == 'person' else 'person_id')}{absent.format(name)}"
            for name, listed in columns.items()
        ]

    def _load_half(
        self, source: Database, prefix: str, first: Database, second: Database, folder: Path
    ) -> None:
        first.execute(*self._copy(prefix, "MOD({}, 2) = 0"))
        self._merge(folder / "half.json", source, second, "MOD({}, 2) = 0")

    def _merge(self, path: Path, source: Database, destination: Database, where: str):
        person = item("person", extraConditionForExtract=where.format("id"))
        if self.counts_by_query:
            query = {"name": "counted", "query": COUNTED.format("", "@id")}
            target = {"tableName": "person", "prefferredDataSource": ["counted", "person"]}
            person = item("person", target, extraQueryDataSource=query)
        obs = item("obs", extraConditionForExtract=where.format("person_id"))
        if self.transforms:
            person = _transformed("person", "name", "observations")
            obs = _transformed("obs", "note", "amount")
        origin = connection(source) | ({} if source.kind == "mysql" else {"schema": "src"})
        config = write(path, source, destination, person, obs, srcConnInfo=origin)
        return measure(Path(sys.executable).with_name("redcap-etl"), "run", config)
