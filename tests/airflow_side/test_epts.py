"""An OpenMRS-shaped merge under a real scheduler, and by the command."""

from tests.airflow_side.harness import connection_to
from tests.epts.helpers import create, write
from tests.support.command import redcap_etl
from tests.support.sweeps import ALL_DATABASES

KEYS = {"users": "user_id", "person": "person_id", "patient": "patient_id"}
KEYS |= {"visit": "visit_id", "encounter": "encounter_id", "obs": "obs_id"}
LINKS = {
    "users": {"person_id": "person", "creator": "users"},
    "person": {"creator": "users"},
    "patient": {"creator": "users"},
    "visit": {"patient_id": "patient", "creator": "users"},
    "encounter": {"patient_id": "patient", "visit_id": "visit"},
    "obs": {"person_id": "person", "encounter_id": "encounter", "obs_group_id": "obs"},
}
OPTIONAL = {("person", "creator"), ("obs", "obs_group_id")}
CENTRAL = {
    "users": [(1, "admin", 1, 1)],
    "person": [(1, "PRIVATE-admin", None), (2, "PRIVATE-other", 1), (3, "PRIVATE-b", 1)],
    "patient": [(2, 1), (3, 1)],
}
SITE = {
    "users": [(1, "site admin", 4, 1), (2, "nurse", 3, 3), (3, "admin", 5, 3)],
    "person": [
        *((1, "PRIVATE-a", 2), (2, "PRIVATE-b", 2), (3, "PRIVATE-nurse", 1)),
        *((4, "PRIVATE-site admin", 1), (5, "PRIVATE-admin", None)),
    ],
    "patient": [(1, 2), (2, 2)],
    "visit": [(1, "v-a", 1, 2), (2, "v-b", 2, 1)],
    "encounter": [(1, "e-b", 2, 2), (2, "e-a", 1, 1)],
    "obs": [
        (1, "o-1", 1, 2, 4),
        (2, "o-2", 2, 1, None),
        (3, "o-3", 2, 1, 2),
        (4, "o-4", 1, 2, None),
    ],
}
JOINED = """
SELECT o.uuid, g.uuid, p.uuid, e.uuid, v.uuid, vp.uuid, u.uuid, up.uuid, uc.uuid
  FROM obs o LEFT JOIN obs g ON g.obs_id = o.obs_group_id JOIN person p ON p.person_id = o.person_id
  JOIN encounter e ON e.encounter_id = o.encounter_id JOIN visit v ON v.visit_id = e.visit_id
  JOIN patient t ON t.patient_id = v.patient_id JOIN person vp ON vp.person_id = t.patient_id
  JOIN users u ON u.user_id = v.creator JOIN person up ON up.person_id = u.person_id
  JOIN users uc ON uc.user_id = u.creator ORDER BY 1"""


def openmrs(database, rows):
    tables, keys = [], ["patient ADD FOREIGN KEY (patient_id) REFERENCES person (person_id)"]
    for name, links in LINKS.items():
        first = "INT PRIMARY KEY" if name == "patient" else "AUTO, uuid CHAR(38) NOT NULL UNIQUE"
        rest = (f"{c} INT{'' if (name, c) in OPTIONAL else ' NOT NULL'}" for c in links)
        tables.append(f"{name} ({KEYS[name]} {first}, {', '.join(rest)})")
        keys += [
            f"{name} ADD FOREIGN KEY ({c}) REFERENCES {p} ({KEYS[p]})" for c, p in links.items()
        ]
    create(database, *tables, **rows).execute(*(f"ALTER TABLE {key}" for key in keys))
    return database


def test_an_openmrs_merge_from_mariadb(airflow, mariadb, new_database, tmp_path):
    openmrs(mariadb, SITE)
    runs, destinations = [], []
    for kind, mode in [("postgresql", "PARALLEL"), *[("mysql", "SERIAL")] * ALL_DATABASES]:
        scheduled, commanded = (openmrs(new_database(kind), CENTRAL) for _ in range(2))
        destinations += [scheduled, commanded]
        operation = {"processingBatch": 3, "processingMode": mode}
        config = write(
            tmp_path / "by_command.json", mariadb, commanded, *LINKS, operation=operation
        )
        (folder := tmp_path / kind).mkdir()
        (folder / "redcap-etl.yaml").write_text("defaults: {commits_per_task: 1, retries: 0}")
        url = airflow.add_connection(f"epts_{kind}", **connection_to(scheduled))
        keys = {"operation": operation, "dstConnInfo": {"connectionURI": url}}
        write(folder / f"epts_{kind}.json", mariadb, scheduled, *LINKS, **keys)
        airflow.deploy(folder, f"epts_{kind}")
        runs.append(airflow.trigger(f"epts_{kind}"))
        output = redcap_etl("run", config)
        assert "person: 5 read = 3 inserted + 0 updated + 2 kept + 0 rejected" in output
    for run in runs:
        assert run.wait() == "success", run.logs()
        assert "create.obs.load[1]" in run.states()
        rows = {"users": 2, "person": 3, "patient": 1, "visit": 2, "encounter": 2, "obs": 4}
        assert run.xcom("finish")["rows"] == rows
    expected = mariadb.rows(JOINED)
    assert len(expected) == 4
    for destination in destinations:
        found = destination.rows(JOINED)
        assert [tuple(uuid and uuid.rstrip() for uuid in row) for row in found] == expected
    assert "PRIVATE-nurse" not in airflow.everything_stored()
    tested = airflow.test_task("epts_postgresql", "create.obs.load")
    assert "obs: 4 rows read and mapped" in tested
