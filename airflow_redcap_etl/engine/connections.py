"""Opens each database once for all the steps that share an interpreter."""

import threading
from dataclasses import replace

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.databases import open_database
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.reflection import find_schema
from airflow_redcap_etl.engine.job import Job
from airflow_redcap_etl.state.placement import state_schema
from airflow_redcap_etl.state.store import StateStore

_OPENING = threading.Lock()  # Airflow's look-up of a connection is not made for threads


def database(run: Run, address: Address) -> Adapter:
    def connect() -> Adapter:
        with _OPENING:
            db = open_database(address, run.connections)
        run.resources.databases.callback(db.close)
        return db

    return run.resources.databases.once(address, connect)


def store_at(job: Job, run: Run, address: Address) -> StateStore:
    """Return the job's state in a database. Another spelling of a home gives that home's."""
    if address not in job.homes:
        return _own_store(job, run, address)
    return _homes_by_address(job, run)[address]


def homes(job: Job, run: Run) -> list[StateStore]:
    return list(dict.fromkeys(_homes_by_address(job, run).values()))


def _own_store(job: Job, run: Run, address: Address) -> StateStore:
    db = database(run, address)

    def find() -> StateStore:
        alike = (home for home in homes(job, run) if _are_one(home.db, db))
        return next(alike, None) or StateStore(db, job.id, job.owner)

    return run.resources.once((job, address), find)


def _homes_by_address(job: Job, run: Run) -> dict[Address, StateStore]:
    def group() -> dict[Address, StateStore]:
        found: dict[Address, StateStore] = {}
        # Of two spellings of one database, that with the strictest TLS is used.
        for address in sorted(job.homes, key=lambda a: (not a.tls.verify, not a.tls.required)):
            db = _home_database(job, run, address)
            alike = (store for store in found.values() if _are_one(store.db, db))
            found[address] = next(alike, None) or StateStore(db, job.id, job.owner)
        return {address: found[address] for address in job.homes}

    return run.resources.once((job, "homes"), group)


def _home_database(job: Job, run: Run, address: Address) -> Adapter:
    db = database(run, address)
    if job.needs_sql and not db.capabilities.has_sql:
        raise EtlError(f"{db} is not a database.", "Give 'connection' a database's URL.")
    if not (job.own_schema and db.access.opens_any_schema):
        return db
    with db.reading() as connection:
        schema = state_schema(db, connection, job.id, find_schema(connection, job.own_schema))
    return database(run, replace(address, schema=schema)) if schema else db


def _are_one(first: Adapter, second: Adapter) -> bool:
    """Say whether two addresses lead to one database, which only the server knows."""
    if first is second or type(first) is not type(second):
        return first is second
    return first.identity() == second.identity()
