"""Operators that adapt Airflow's context and call a step."""
