"""Kettle and Docker, as stubs that record how they were called."""

from pathlib import Path

import pytest

from tests.petl.trees import datasource, iterating, pipeline, sql_job

KJB = "<job><parameters>{}</parameters></job>".format(
    "".join(
        f"<parameter><name>{name}</name></parameter>"
        for name in ("db.port", "db.login", "site", "unset")
    )
)
DOCKER = """#!/bin/sh
cd "$(dirname "$0")"; for name; do :; done
case $2 in
  inspect) cat "$name" ;;
  start) echo true > "$name"; echo "start $name" >> calls ;;
  stop) echo false > "$name"; echo "stop $name" >> calls ;;
esac
"""


def kettle_job(file="load.kjb", **keys):
    job = {"filePath": file, "logLevel": "BASIC", "plugins": ["org.example.Step"]}
    configuration = {"job": job, **keys}
    return {
        "type": "pentaho-job",
        "parameters": {"key": "${db.password}"},
        "configuration": configuration,
    }


def test_kettle_gets_every_value_and_no_password_in_its_arguments(tree, kettle):
    tree.properties(db={"password": "hunter2"})
    file = tree.write("jobs/load.kjb", KJB)
    tree.run(kettle_job(db={"port": 3306, "login": "${key}"}, site="a; $(b) é😀\\", list=[True]))
    assert (kettle / "arguments").read_text().splitlines() == [
        *("kitchen.sh", f"-file={file}", "-level=Basic", "-param:db.port=3306"),
        *("-param:db.login=${PETL_SECRET_4}", "-param:site=a; $(b) é😀\\"),
    ]
    for name in ("kettle.properties", "pih-kettle.properties"):
        assert (kettle / name).stat().st_mode & 0o077 == 0
        assert set((kettle / name).read_text().splitlines()) >= {
            *("db.port=3306", "db.login=hunter2", "PETL_SECRET_4=hunter2", "list[0]=true"),
            "site=a; $(b) \\u00e9\\ud83d\\ude00\\\\",
        }
    assert "CLASSES=org.example.Step,org.pentaho" in (kettle / "options").read_text()
    assert not Path((kettle / "home").read_text().strip()).exists()


def test_kettles_output_stays_out_of_the_log(tree, kettle):
    tree.write("jobs/failing.kjb", KJB)
    result = tree.attempt(kettle_job("failing.kjb"))
    assert "Ada" not in str(result.messages)
    log = Path(result.error.partition("Its output is in ")[2].rstrip("."))
    assert (log.read_text(), log.stat().st_mode & 0o077) == ("row of Ada Example\n", 0)


def test_a_missing_kettle_names_the_setting(tree, tmp_path):
    tree.write("jobs/load.kjb", KJB)
    error = tree.attempt(kettle_job(), settings={"kettle_dir": str(tmp_path)}).error
    assert "There is no kitchen.sh in kettle_dir" in error


@pytest.fixture
def docker(tree, new_database, tmp_path, monkeypatch):
    """Datasources in containers of their own names, of which only ``up`` is running."""
    (folder := tmp_path / "docker").mkdir()
    (folder / "docker").write_text(DOCKER)
    (folder / "docker").chmod(0o700)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    for name in ("a", "b", "up", "unknown"):
        tree.write(
            f"datasources/{name}.yml", datasource(new_database("sqlite")) | {"containerName": name}
        )
        if name != "unknown":
            (folder / name).write_text(str(name == "up").lower())
    tree.sql(fine="select 1", wrong="select wrong")
    return lambda: (folder / "calls").read_text().replace("\n", ", ")


def test_containers_run_only_while_they_are_needed(tree, docker):
    up = sql_job("fine", on="up")
    held = pipeline(sql_job("fine", on="a"), up, sql_job("fine", on="a"), datasources=["a.yml"])
    result = tree.run(
        pipeline(up, up, held, sql_job("fine", on="b"), sql_job("fine", on="unknown"))
    )
    assert docker() == "start a, stop a, start b, stop b, "
    assert "has no container 'unknown'" in str(result.messages)


def test_containers_stop_after_a_failure_too(tree, docker):
    job = iterating(sql_job("wrong", on="${on}"), "on", "aab", limit=3)
    assert not tree.attempt(job).succeeded
    assert docker() == "start a, start b, stop b, stop a, "
