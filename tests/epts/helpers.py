"""Short ways to write a process file and its tables."""

import json
import re

import airflow_redcap_etl
from airflow_redcap_etl.api import LazyConnections
from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.core.run import RunOptions
from airflow_redcap_etl.runner import open_run

AUTO = {
    "sqlite": "INTEGER PRIMARY KEY",
    "mysql": "INT PRIMARY KEY AUTO_INCREMENT",
    "postgresql": "SERIAL PRIMARY KEY",
}
PEOPLE = (
    "person (id AUTO, uuid VARCHAR(20) UNIQUE, name VARCHAR(40), changed DATE)",
    "visit (id AUTO, uuid VARCHAR(20) UNIQUE, person_id INT,"
    " FOREIGN KEY (person_id) REFERENCES person (id))",
)
TRANSFORMERS = "org.openmrs.module.epts.etl.etl.processor.transformer."


def create(database, *tables, **rows):
    """``AUTO`` in a definition is a self-numbering primary key. Rows need not have parents."""
    statements = [f"CREATE TABLE {re.sub('AUTO', AUTO[database.kind], t)}" for t in tables]
    unchecked = {
        "mysql": ["SET foreign_key_checks = 0"],
        "postgresql": ["SET session_replication_role = replica"],
    }
    inserts = [
        f"INSERT INTO {table} VALUES {', '.join(map(_values, listed))}"
        for table, listed in rows.items()
        if listed
    ]
    database.execute(*unchecked.get(database.kind, []), *statements, *inserts)
    return database


def _values(row):
    texts = ("NULL" if v is None else "'" + str(v).replace("'", "''") + "'" for v in row)
    return f"({', '.join(texts)})"


def connection(database):
    if not (at := database.server):
        return {"connectionURI": f"jdbc:sqlite:{database.name}"}
    return {
        "connectionURI": f"jdbc:{at.kind}://{at.host}:{at.port}/{database.name}",
        "dataBaseUserName": at.user,
        "dataBaseUserPassword": at.password,
    }


def item(table, dst=None, **source):
    return {"srcConf": {"tableName": table, **source}} | ({"dstConf": dst} if dst else {})


def write(path, source, destination, *items, operation=None, **keys):
    """An item may be a table's name. The history goes into the destination itself."""
    config = {
        "processType": "ETL",
        "etlRootDirectory": ".",
        "originAppLocationCode": "site",
        "srcConnInfo": connection(source),
        "operations": [operation or {}],
        "etlItemConfiguration": [item(each) if isinstance(each, str) else each for each in items],
    }
    if destination:
        stage = destination.name if destination.kind == "mysql" else "public"
        config |= {"dstConnInfo": connection(destination), "syncStageSchema": stage}
    path = path if path.suffix else path / "process.json"
    path.write_text(json.dumps(config | keys, indent=1))
    return path


def run(config, **options):
    """Gives the outcomes per table."""
    result = airflow_redcap_etl.run(config, **options)
    if result.exception:
        raise result.exception
    return result.results["finish"]["outcomes"]


def failure(config, **options):
    result = airflow_redcap_etl.run(config, **options)
    assert not result.succeeded
    return result.error


def problems(config, **settings):
    """What ``check`` reports, by JSON path."""
    process = load_process(config, settings)
    with open_run(LazyConnections(), RunOptions(), lambda message: None) as inquiry:
        found = [*process.check_files(), *process.check_services(inquiry)]
    return {problem.key: f"{problem.cause} {problem.fix}" for problem in found}


def visits(database):
    """Each visit's uuid, and its person's."""
    sql = "SELECT v.uuid, p.uuid FROM visit v LEFT JOIN person p ON p.id = v.person_id"
    return dict(database.rows(sql))


def rejects(database):
    sql = "SELECT table_name, record_id, field_name, value, reason FROM _etl_rejects ORDER BY 1, 2"
    return database.rows(sql)
