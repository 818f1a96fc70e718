"""Airflow connections, as REDCap clients and as databases."""
