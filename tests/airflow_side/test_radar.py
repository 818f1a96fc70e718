"""Kafka to the observation table under a real scheduler, by Airflow's connections."""

from tests.airflow_side.harness import connection_to
from tests.radar.studies import RESPONSES, kafka_cluster, numbers, response, write_process


def test_partitions_are_the_mapped_batches(airflow, postgres, tmp_path):
    with kafka_cluster() as kafka:
        kafka.send(RESPONSES, response(("PRIVATE", 1), user="PATIENT"), b"PRIVATE")
        kafka.send(RESPONSES, response(2), response(("PRIVATE", 1), user="PATIENT"), partition=1)
        brokers = {"bootstrap.servers": kafka.servers}
        registry = {"host": kafka.registry, "login": "me", "password": "registry-password"}
        write_process(
            tmp_path,
            postgres,
            dag_id="observations",
            source=airflow.add_connection("brokers", "kafka", extra=brokers),
            schema_registry=airflow.add_connection("schemas", "http", **registry),
            connection=airflow.add_connection("dashboard", **connection_to(postgres)),
        )
        airflow.deploy(tmp_path, "observations")
        run = airflow.trigger("observations")
        assert run.wait() == "success", run.logs()
    assert {"load[0]", "load[1]"} < run.states().keys()
    assert numbers(postgres) == [1, 2]
    assert (run.xcom("finish")["rows"], run.xcom("finish")["rejects"]) == ({"observation": 2}, 1)
    assert None not in kafka.http.logins
    assert not [word for word in ("PRIVATE", "PATIENT", "registry-password") if word in run.logs()]
