"""One small process of each format, behind the one interface that the contract's tests use.

Every site loads people's names, which all hold ``MARKER``. If its format runs users' SQL, that SQL
adds one to a counter, so that a statement which is applied twice shows.
"""

import csv
import os
from collections import Counter
from typing import ClassVar

import yaml

from airflow_redcap_etl.catalog import load_process
from tests.avni.organisations import WINDOW, write_organisation
from tests.contract.runs import attempt
from tests.epts import helpers as epts
from tests.petl.trees import Tree, import_job, pipeline, sql_job
from tests.radar.studies import NOON, RESPONSES, export, response, write_process
from tests.support.configs import write_task
from tests.support.databases import Database
from tests.support.inquiries import status_of
from tests.support.loads import staging_tables
from tests.support.projects import field, project
from tests.trust.sites import MARKER

PEOPLE = 4  # in each version of a source, which makes two pages or batches
STRANGER = f"{MARKER} stranger"
NEVER_SKIPS = {"skipping": "each of its runs reads the source, so none is skipped"}
SHARES_TABLES = {"ownership": "it only adds rows, to tables that several processes may fill"}


class Site:
    """``name`` is the process's id and begins its tables' names, so sites can share a database."""

    accumulates = False  # whether each version's people are added to the earlier ones
    commits_pages = False  # whether a run that fails may leave some of its rows
    partial: ClassVar[dict] = {}  # the options of a partial run
    in_place: ClassVar[dict] = {}  # the options under which a run may keep a table and refill it
    # The parts of the contract that cannot apply to this format, each with the reason.
    exempt: ClassVar[dict] = NEVER_SKIPS

    def __init__(self, name, folder, database, redcap):
        self.name, self.folder, self.database, self.redcap = name, folder / name, database, redcap
        self.table, self.counter = f"{name}_copy", f"{name}_counter"
        self.sql = f"UPDATE {self.counter} SET n = n + 1;"
        self.settings = {"dag_id": name, "retries": 2}
        self.version = 0
        self.folder.mkdir(parents=True)
        self.config = self.configure()

    def create_tables(self):
        """Create what the format expects to find in the database."""
        epts.create(
            self.database, f"{self.counter} (id INT PRIMARY KEY, n INT)", **{self.counter: [(1, 0)]}
        )

    def configure(self):
        """Write the config, and return its path."""
        raise NotImplementedError

    def fill_source(self, people):
        """Put these names, by their ids, in the source."""
        raise NotImplementedError

    def swap_source(self):
        """Make the config lead to another source, in which everyone is called ``STRANGER``."""
        raise NotImplementedError

    def add_bad_row(self):
        """Add a row that cannot be loaded, and return the key by which a user would find it."""
        raise NotImplementedError

    def have_nothing_to_do(self):
        """Bring about the case in which the format skips a run."""
        raise NotImplementedError

    def has_read_part(self):
        """Say whether the run that is under way has committed some of the source's rows."""
        return self.loaded() != self.expected(self.version - 1)

    def people(self, version):
        first = PEOPLE * version if self.accumulates else 0
        return {first + n: f"{MARKER} {version}.{n}" for n in range(1, PEOPLE + 1)}

    def strangers(self):
        return dict.fromkeys(self.people(self.version), STRANGER)

    def advance(self):
        self.version += 1
        self.fill_source(self.people(self.version))

    def expected(self, version=None):
        """Return the names that the table holds once this version, or the latest, is loaded."""
        last = self.version if version is None else version
        versions = range(1, last + 1) if self.accumulates else [last]
        return sorted(name for each in versions for name in self.people(each).values())

    def loaded(self):
        return self._names(self.table)

    def all_loaded(self):
        """Return the names in all of the tables that one run fills."""
        return self.loaded()

    def _names(self, table):
        return sorted(name for (name,) in self.database.rows(f"SELECT name FROM {table}"))

    def is_whole(self):
        """Say whether the table is as the last load, this one, or one of its pages left it."""
        before, after, now = self.expected(self.version - 1), self.expected(), self.loaded()
        if self.commits_pages:
            return Counter(before) <= Counter(now) <= Counter(after)
        return now in (before, after)

    def effects(self):
        """Return the numbers that each complete run raises by exactly one."""
        return self.database.rows(f"SELECT n FROM {self.counter}")[0]

    def attempt(self, **options):
        return attempt(self.config, **options)

    def run(self, **options):
        result = self.attempt(**options)
        if result.exception:
            raise result.exception
        return result

    def status(self):
        return status_of(self.config)

    def can_resume(self):
        """Say whether ``--resume`` applies to the format and has a run to carry on with."""
        runs = self.status().runs
        is_unfinished = bool(runs) and runs[0].outcome != "success"
        return is_unfinished and "resume" in load_process(self.config).options

    def _write_settings(self, **more):
        text = yaml.safe_dump({"defaults": self.settings | more})
        (self.folder / "redcap-etl.yaml").write_text(text)


class ToySite(Site):
    partial: ClassVar = {"only": "load_*"}

    def configure(self):
        (folder := self.folder / "people.toy").mkdir(exist_ok=True)
        (folder / "after.sql").write_text(self.sql)
        self._write_settings(connection=self.database.url)
        return folder

    def fill_source(self, people):
        text = "id,name\n" + "".join(f"{id},{name}\n" for id, name in people.items())
        for table in (self.table, f"{self.name}_twin"):
            (self.config / f"{table}.csv").write_text(text)

    def all_loaded(self):
        return self.loaded() + self._names(f"{self.name}_twin")

    def swap_source(self):
        self.fill_source(self.strangers())

    def add_bad_row(self):
        with (self.config / f"{self.table}.csv").open("a") as file:
            file.write(f"9,{MARKER},one cell too many\n")
        return f"{self.table}.csv:{PEOPLE + 2}"


class RedcapSite(Site):
    in_place: ClassVar = {"settings": {"sql_is_repeatable": True}}
    partial: ClassVar = {"records": "1", **in_place}
    more_settings: ClassVar[dict] = {}
    study = None

    def _new_study(self, project_id):
        fields = field("name"), field("age"), field("arm", "radio", choices="1, Usual care")
        return self.redcap.serve(project(*fields, project_id=project_id))

    def configure(self, **properties):
        self.study = self.study or self._new_study(1)
        rules = f"TABLE,{self.table},copy_id,ROOT\nFIELD,name,string\nFIELD,age,int\nFIELD,arm,int"
        pace = {"pages_per_batch": 1, "requests_per_minute": 100_000, "redcap_timezone": "UTC"}
        return write_task(
            self.folder / "study.ini",
            self.study,
            self.database,
            rules=rules,
            batch_size=PEOPLE // 2,
            settings=self.settings | pace | self.more_settings,
            **{"post_processing_sql": self.sql or None} | properties,
        )

    def fill_source(self, people):
        for id, name in people.items():
            self.study.save(str(id), {"name": name, "arm": "1"})

    def has_read_part(self):
        return any(self.database.table(name) for name in staging_tables(self.database))

    def swap_source(self):
        self.study = self._new_study(2)
        self.fill_source(self.strangers())
        self.configure()

    def add_bad_row(self):
        self.study.save("3", {"age": MARKER})
        return "3"


class IncrementalRedcapSite(RedcapSite):
    """After its first load, this one merges the changed records into the live tables."""

    more_settings: ClassVar = {
        "incremental": True,
        "sql_is_repeatable": True,
        "full_every": "99999d",
    }


class CsvFolderSite(RedcapSite):
    """Its destination is a folder, which runs no SQL and changes one file at a time."""

    def configure(self):
        return super().configure(db_connection="CSV:out", post_processing_sql=None)

    def loaded(self):
        with (self.folder / "out" / f"{self.table}.csv").open(newline="") as file:
            return sorted(row["name"] for row in csv.DictReader(file))

    def effects(self):
        return ()


class SqlSourceSite(Site):
    """Its source is a table in the destination's own database."""

    source = None  # or another database, once the source is swapped

    @property
    def person(self):
        return f"{self.name}_person"

    def create_tables(self):
        super().create_tables()
        self._create_source(self.database)

    def _create_source(self, database):
        columns = "id INT PRIMARY KEY, name VARCHAR(99), changed TIMESTAMP NULL"
        epts.create(database, f"{self.person} ({columns})")

    def fill_source(self, people):
        source = self.source or self.database
        # What is loaded leaves the source, so that every run has the same statements.
        is_spent = f"name IN (SELECT name FROM {self.table})"
        if not self.accumulates:
            source.execute(f"DELETE FROM {self.person}")
        elif self.table in source.tables():
            source.execute(f"DELETE FROM {self.person} WHERE {is_spent}")
        changed = f"2026-01-01 {self.version // 60:02}:{self.version % 60:02}:00"
        epts.create(source, **{self.person: [(*each, changed) for each in people.items()]})

    def swap_source(self):
        self.source = Database(str(self.folder / "strangers.db"))
        epts.create(self.source, f"{self.counter} (id INT PRIMARY KEY, n INT)")
        self._create_source(self.source)
        self.fill_source(self.strangers())
        self.configure()


class PetlSite(SqlSourceSite):
    """It appends a row to one table, replaces two others, and runs a script."""

    partial: ClassVar = {"only": "*_copy*"}

    def create_tables(self):
        super().create_tables()
        epts.create(self.database, f"{self.name}_log (n INT)")

    def configure(self):
        tree, log = Tree(self.folder), f"{self.name}_log"
        tree.connect(source=self.source or self.database, target=self.database)
        tree.sql(query=f"select id, name from {self.person}", one="select 1 as n", after=self.sql)
        jobs = [import_job(extract={"query": "one.sql"}, table=log, schema="")]
        for table in (self.table, f"{self.name}_twin"):
            tree.sql(**{table: f"create table {table} (id int primary key, name varchar(99))"})
            jobs.append(import_job(table=table, schema=f"{table}.sql"))
        self._write_settings()
        return tree.job(pipeline(*jobs, sql_job("after")))

    def all_loaded(self):
        return self.loaded() + self._names(f"{self.name}_twin")

    def effects(self):
        return *super().effects(), len(self.database.table(f"{self.name}_log"))

    def add_bad_row(self):
        query = f"select id, name from {self.person} union all select null, '{MARKER}'"
        Tree(self.folder).sql(query=query)
        return f"Row {PEOPLE + 1}"


class EptsSite(SqlSourceSite):
    """Its rows get new keys and have no unique key, so nothing else would stop a second copy."""

    accumulates = commits_pages = True
    partial: ClassVar = {"start": "2026-01-01", "end": "2026-01-02"}
    exempt = SHARES_TABLES

    def create_tables(self):
        super().create_tables()
        epts.create(self.database, f"{self.table} (id AUTO, name VARCHAR(99) NOT NULL)")

    def configure(self, **keys):
        (scripts := self.folder / "dump-scripts" / "startup").mkdir(parents=True, exist_ok=True)
        (scripts / "count.sql").write_text(self.sql)
        self._write_settings()
        return epts.write(
            self.folder,
            self.source or self.database,
            self.database,
            epts.item(self.person, [{"tableName": self.table}]),
            operation={"processingBatch": PEOPLE // 2},
            **{"reRunable": True} | keys,
        )

    def have_nothing_to_do(self):
        self.configure(reRunable=False)

    def add_bad_row(self):
        epts.create(self.database, **{self.person: [(77, None, None)]})
        return "77"


class AvniSite(SqlSourceSite):
    accumulates = True
    partial: ClassVar = {"start": "2026-02-01", "end": "2026-02-02"}
    exempt: ClassVar = SHARES_TABLES | {
        "same source": "its source is its destination, and it loads in one transaction",
        "rejects": "the users' own SQL moves the rows, so a bad one fails that statement",
    }

    def configure(self):
        scripts = {"insert-sql": "insert.sql", "update-sqls": ["after.sql"]}
        config = {
            "ddl": [{"table": self.table, "sql": "table.sql"}],
            "dml": [{"table": self.table, "sqls": [scripts]}],
        }
        files = {
            "table.sql": f"CREATE TABLE {self.table} (name VARCHAR(99))",
            "insert.sql": f"INSERT INTO {self.table} SELECT name FROM {self.person} WHERE {WINDOW}",
            "after.sql": self.sql,
        }
        own = {"cutoff_sql": f"SELECT MAX(changed) FROM {self.person}", "db_user": self.name}
        folder = self.folder / "clinic"
        return write_organisation(folder, self.database, config, files, **self.settings, **own)

    def have_nothing_to_do(self):
        """Its source has not moved on since the last run."""


class RadarSite(Site):
    accumulates = commits_pages = True
    partial: ClassVar = {"start": "2026-03-02", "end": "2026-03-03"}
    exempt: ClassVar = {
        **NEVER_SKIPS,
        **SHARES_TABLES,
        "same source": "it may move from files to Kafka at any time, and adds only missing rows",
    }

    def configure(self):
        self.table = "observation"
        return write_process(self.folder, self.database, **self.settings, files_per_batch=1)

    def _export(self, name, *messages):
        path = export(self.folder, RESPONSES, *messages, name=f"{name}.json", user=self.name)
        os.utime(path, (NOON, NOON))  # a position holds the file's time

    def fill_source(self, people):
        messages = [response(name, time=NOON + id, user=self.name) for id, name in people.items()]
        for half in (0, 1):
            self._export(f"20260302_{self.version:03}{half}", *messages[half::2])

    def loaded(self):
        sql = f"""SELECT "VALUE_TEXTUAL" FROM observation WHERE "SUBJECT" = '{self.name}'"""
        return sorted(name for (name,) in self.database.rows(sql))

    def effects(self):
        """It runs no users' SQL."""
        return ()

    def add_bad_row(self):
        self._export("20260302_2359", MARKER.encode())
        return "20260302_2359.json:1"


SITES = {
    "toy": ToySite,
    "redcap": RedcapSite,
    "incremental": IncrementalRedcapSite,
    "petl": PetlSite,
    "epts": EptsSite,
    "avni": AvniSite,
    "radar": RadarSite,
}
