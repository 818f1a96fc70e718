"""A table shaped like OpenMRS's ``obs``, and a PETL job that copies it."""

from pathlib import Path

import yaml

from benchmarks.measure import Cost, measure
from tests.support.command import REDCAP_ETL
from tests.support.databases import Database

PEERS = Path(__file__).with_name("peers")
_MOMENT = "'2015-01-01' + INTERVAL seq * {} SECOND"
# Name -> its type, and its value in MariaDB from the row's number.
COLUMNS = {
    "obs_id": ("INT", "seq"),
    "person_id": ("INT", "CRC32(seq) % 200000"),
    "concept_id": ("INT", "CRC32(seq + 1) % 5000"),
    "encounter_id": ("INT", "seq DIV 12"),
    "order_id": ("INT", "IF(seq % 10, NULL, seq DIV 10)"),
    "obs_datetime": ("DATETIME", _MOMENT.format(61)),
    "location_id": ("INT", "seq % 40"),
    "obs_group_id": ("INT", "IF(seq % 4, NULL, seq - 1)"),
    "accession_number": ("VARCHAR(255)", "IF(seq % 20, NULL, CONCAT('A-', seq))"),
    "value_coded": ("INT", "IF(seq % 2, NULL, seq % 9000)"),
    "value_datetime": ("DATETIME", f"IF(seq % 9, NULL, {_MOMENT.format(17)})"),
    "value_numeric": ("DECIMAL(12, 3)", "IF(seq % 3, NULL, CRC32(seq) % 300000 / 1000)"),
    "value_text": (
        "TEXT",
        "ELT(seq % 14, '', 'NULL', CONCAT('line one\\r\\nline \"two\" ', seq), 'C:\\\\notes 😀',"
        " REPEAT('Patient reports no pain. ', seq % 6))",
    ),
    "comments": ("VARCHAR(255)", "IF(seq % 25, NULL, 'l''échantillon, refait')"),
    "creator": ("INT", "seq % 300"),
    "date_created": ("DATETIME", _MOMENT.format(62)),
    "voided": ("SMALLINT", "seq % 50 = 0"),
    "date_voided": ("DATETIME", f"IF(seq % 50, NULL, {_MOMENT.format(63)})"),
    "uuid": ("VARCHAR(38)", "CONCAT(MD5(seq), '-obs')"),
    "status": ("VARCHAR(16)", "IF(seq % 30, 'FINAL', 'AMENDED')"),
}
DEFINITION = f"CREATE TABLE obs ({', '.join(f'{n} {t}' for n, (t, _) in COLUMNS.items())})"


def create(database: Database) -> None:
    is_postgres = database.kind == "postgresql"
    database.execute(DEFINITION.replace("DATETIME", "TIMESTAMP") if is_postgres else DEFINITION)


def seed(mariadb: Database, rows: int) -> None:
    create(mariadb)
    values = ", ".join(value for _, value in COLUMNS.values())
    mariadb.execute(f"INSERT INTO obs SELECT {values} FROM seq_1_to_{rows}")


def run_job(folder: Path, source: Database, target: Database, *, creates: bool) -> Cost:
    """A bulk import that makes the table, or else a transfer into the one that is there."""
    load = {"datasource": "target.yml", "table": "obs"} | (
        {"schema": "table.sql"} if creates else {}
    )
    job = {
        "type": "sqlserver-bulk-import" if creates else "sql-transfer",
        "configuration": {
            "extract": {"datasource": "source.yml", "query": "obs.sql"},
            "load": load,
        },
    }
    folders = {"jobDir": str(folder / "jobs"), "datasourceDir": str(folder / "datasources")}
    files = {
        "application.yml": yaml.safe_dump({"petl": folders}),
        "datasources/source.yml": yaml.safe_dump({"url": source.url}),
        "datasources/target.yml": yaml.safe_dump({"url": target.url}),
        "jobs/obs.yml": yaml.safe_dump(job),
        "jobs/obs.sql": "SELECT * FROM obs",
        "jobs/table.sql": DEFINITION,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return measure(REDCAP_ETL, "run", folder / "jobs/obs.yml", XDG_STATE_HOME=str(folder))


def run_peer(python: object, script: str, source: Database, target: Database, **more: str) -> Cost:
    return measure(python, PEERS / script, SOURCE_URL=source.url, TARGET_URL=target.url, **more)
