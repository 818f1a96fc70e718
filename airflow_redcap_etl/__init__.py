"""Run health-data ETL config files unchanged, as Airflow DAGs or from the shell."""
