"""An organisation's folder, and a source table for its scripts to read."""

import json

import yaml

from airflow_redcap_etl.formats.avni.format import FILE_NAME

WINDOW = "changed > :previousCutoffDateTime AND changed <= :newCutoffDateTime"


def write_organisation(folder, database, config, files, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / FILE_NAME).write_text(json.dumps(config, indent=1))
    for name, sql in files.items():
        (folder / name).write_text(sql)
    given = {"connection": database.url, "retries": 0} | settings
    (folder / "redcap-etl.yaml").write_text(yaml.safe_dump({"defaults": given}))
    return folder


def write_reports(folder, database, *tables, last="", **settings):
    """Each table gets the ids of the visits in its window. ``last`` is the last script's SQL."""
    config, files = {"ddl": [], "dml": []}, {"last.sql": last}
    for table in tables:
        files[f"{table}-ddl.sql"] = f"CREATE TABLE {table} (id INT)"
        files[f"{table}.sql"] = f"INSERT INTO {table} SELECT id FROM visit WHERE {WINDOW}"
        config["ddl"].append({"table": table, "sql": f"{table}-ddl.sql"})
        config["dml"].append({"table": table, "sqls": [{"insert-sql": f"{table}.sql"}]})
    config["dml"][-1]["sqls"][0]["update-sqls"] = ["last.sql"]
    return write_organisation(folder / "clinic", database, config, files, **settings)


def add_visits(database, *days):
    """A visit's id is its day of January 2026."""
    kind = "DATETIME" if database.kind == "mysql" else "TIMESTAMP"
    rows = ", ".join(f"({day}, '2026-01-{day:02} 12:00:00')" for day in days)
    database.execute(
        f"CREATE TABLE IF NOT EXISTS visit (id INT, changed {kind})",
        f"INSERT INTO visit VALUES {rows}",
    )


def until(day):
    """Settings under which the sources are complete up to that day's visit."""
    return {"cutoff_sql": f"SELECT '2026-01-{day:02} 12:00:00'"}


def ids(database, table="report"):
    return [id for (id,) in database.rows(f"SELECT id FROM {table} ORDER BY 1")]


def cutoff_days(database):
    rows = database.rows("SELECT db_user, cutoff_datetime FROM post_etl_sync_status")
    return {user: int(str(cutoff)[8:10]) for user, cutoff in rows}
