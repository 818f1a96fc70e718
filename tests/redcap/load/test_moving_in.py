import json
import runpy

import yaml

from airflow_redcap_etl.catalog import discover
from tests.support.configs import task, write_task, write_workflow
from tests.support.loads import clinic, load, names


def schedules(folder):
    found = discover(folder)
    assert found.broken == {}
    return {each.id: (each.settings.schedule, each.settings.timezone) for each in found.processes}


def test_init_carries_a_crontab_over(study, sqlite, tmp_path, command):
    old, new = tmp_path / "old tool", tmp_path / "airflow"
    for name in ("a.ini", "b[1].ini", "sub/c.json", "twice.ini", "unscheduled.ini"):
        write_task(old / "config" / name, study, sqlite)
    (old / "bin").mkdir()
    (tmp_path / "crontab").write_bytes(
        f"""# m h dom mon dow
MAILTO=""
CRON_TZ=America/Chicago
ETL = "{old}"
0 2 * * *\tphp "$ETL/bin/redcap_etl.php" -c "$ETL/config/a.ini" >> /dev/null 2>&1
@midnight etl cd "{old}/bin"; PASSWORD=s3cret ./redcap_etl.php '../config/b[1].ini'
30 */4 * * mon-fri bash -lc "cd '{old}' && bin/redcap_etl.php config/sub/c.json"
0 6 * * * redcap_etl.php "$ETL/config/twice.ini"
0 18 * * * redcap_etl.php "$ETL/config/twice.ini"
5 7 * * 0 redcap_etl.php "$ETL/config/twice.ini"
0 3 * * * /usr/local/bin/backup --password s3cret
""".replace("\n", "\r\n").encode()
    )
    status, output = command("init", new, "--from-crontab", tmp_path / "crontab")

    assert status == 0
    found = schedules(old / "config")
    assert found.pop("unscheduled")[0] is None
    assert found == {
        "a": ("0 2 * * *", "America/Chicago"),
        "b_1_": ("@daily", "America/Chicago"),
        "sub.c": ("30 */4 * * mon-fri", "America/Chicago"),
        "twice": ("0 6,18 * * *", "America/Chicago"),
    }
    assert "crontab:10: A DAG has one schedule" in output
    assert "crontab:11: This line names no config" in output
    assert "s3cret" not in output
    assert "dag:sub.c" in runpy.run_path(str(new / "dags" / "etl.py"))
    runpy.run_path(str(new / "dags" / "etl_errors.py"))


def test_init_changes_no_existing_file(study, sqlite, tmp_path, command):
    assert command("init", tmp_path)[0] == 0
    config = write_task(tmp_path / "configs" / "a.ini", study, sqlite)
    (tmp_path / "crontab").write_text(f"0 2 * * * redcap_etl.php {config}\n")
    before = (tmp_path / "configs" / "redcap-etl.yaml").read_text()
    _, output = command("init", tmp_path, "--from-crontab", tmp_path / "crontab")

    assert (tmp_path / "configs" / "redcap-etl.yaml").read_text() == before
    assert "schedule: 0 2 * * *" in output
    assert "load_dags('../configs', globals())" in (tmp_path / "dags" / "etl.py").read_text()


def test_secrets_can_be_taken_out_of_the_configs(
    redcap, postgres, mariadb, tmp_path, command, monkeypatch
):
    first, second = redcap.serve(clinic(2)), redcap.serve(clinic(3))
    tasks = {"a": task(first), "b": task(second, mariadb), "c": task(first, table_prefix="c_")}
    config = write_workflow(tmp_path / "flow.ini", tasks, postgres)
    status, output = command("secrets", tmp_path)
    connections, settings = yaml.safe_load_all(output)

    assert status == 0
    assert len(connections) == 4
    assert connections[f"db_{postgres.name}"]["extra"]["sslmode"] == "require"
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path / "airflow"))
    for name, connection in connections.items():
        monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", json.dumps(connection))
        config.write_text(config.read_text().replace(connection["password"], ""))
    (tmp_path / "redcap-etl.yaml").write_text(yaml.safe_dump(settings))
    load(config)
    assert (len(names(postgres)), len(names(mariadb)), len(names(postgres, "c_main"))) == (2, 3, 2)
    assert "No token or password" in command("secrets", tmp_path)[1]


def test_secrets_can_go_to_a_private_file(study, sqlite, configure, tmp_path, command):
    _, output = command("secrets", configure(study, sqlite), "-o", file := tmp_path / "out.yaml")
    assert study.token not in output
    assert study.token in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600


def test_compare_sees_through_kinds_of_database(study, postgres, mariadb, configure, command):
    study.save("1", {"weight": "61.23456789"})
    load(configure(study, mariadb))
    mariadb.execute("ALTER TABLE visit MODIFY weight FLOAT")  # as REDCap-ETL declares it
    load(config := configure(study, postgres))
    assert command("compare", config, "--against", mariadb.url) == (0, "The tables are the same.\n")

    mariadb.execute(
        "UPDATE main SET age = 0 WHERE main_id < 3", "DELETE FROM visit WHERE main_id = 4"
    )
    mariadb.execute("ALTER TABLE main DROP arm_label")
    status, output = command("compare", config, "--against", mariadb.db_connection)
    assert status == 2
    assert "records in 'main': 2 different (in age)" in output
    assert "records in 'visit': 1 only here" in output
    assert f"/{postgres.name}: arm_label" in output
    assert "same database" in command("compare", config, "--against", postgres.url)[1]


def test_check_finds_shared_tables_and_withheld_columns(
    study, sqlite, configure, tmp_path, command
):
    rules = "TABLE,main,main_id,ROOT\nFIELD,name,string"
    configure(study, sqlite, name="generated")
    configure(study, sqlite, name="apart", rules=rules, table_prefix="x_")
    configure(study, sqlite, name="written", rules=rules)
    study.hide("age")
    assert command("check", tmp_path, "--offline")[0] == 0  # generated rules need the project

    status, output = command("check", tmp_path)
    assert status == 2
    assert f"written.ini: Table 'main' in sqlite:{sqlite.name} is also written by" in output
    assert "generated.ini: The token may not export 1 column," in output
    configure(study, sqlite, name="generated", rules=rules)
    assert command("check", tmp_path, "--offline")[0] == 2
