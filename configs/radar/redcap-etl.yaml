# Try it with: redcap-etl run configs/radar/ksql
processes:
  ksql:
    dag_id: radar.observations
    schedule: "20 * * * *"
    source: exports                      # or kafka://host:9092, with schema_registry
    connection: sqlite:///dashboard.db   # or airflow://<conn_id>
