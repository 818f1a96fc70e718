"""The asset that stands for a process's tables."""

from airflow.sdk import Asset


def asset_of(process_id: str) -> Asset:
    """Schedule a DAG on it to follow every load. Its events carry rows, rejects and cutoff."""
    return Asset(name=f"etl.{process_id}", group="etl")
