"""Clears up after earlier runs that died: their half-published loads and their staging."""

from contextlib import suppress

import msgspec

from airflow_redcap_etl.core.errors import BusyError
from airflow_redcap_etl.databases.staging import Layout, Staging, open_staging
from airflow_redcap_etl.engine.run_leases import RunLeases

SWITCHING = "switching"  # the series of checkpoints that announce a switch of tables
SWITCHED = "switched"  # the series that keeps a killed run's switch, so its columns stay known


class Switch(msgspec.Struct, frozen=True):
    run_number: int
    salt: str
    layout: Layout
    columns: dict[str, list[str]]  # by table


def recover_interrupted(leases: RunLeases) -> None:
    """Complete a switch that an earlier run made and could not record.

    The stored row counts no longer hold, so a format that merges will load in full.
    """
    for home in leases.homes:
        db, number = home.db, leases.held_in(home).lease.number
        if not open_staging(db, home.process, number, "", Layout()).switch_outlives_rollback:
            continue
        with db.reading() as connection:  # no earlier run can announce one now
            if not home.checkpoints(connection, SWITCHING).under("", Switch):
                continue
        with db.exclusive() as connection:
            announced = home.checkpoints(connection, SWITCHING)
            for (name, _), switch in announced.under("", Switch).items():
                if switch.run_number == number:  # this run is being resumed, and goes on itself
                    continue
                layout = switch.layout
                staging = open_staging(db, home.process, switch.run_number, switch.salt, layout)
                if staging.has_switched(connection):
                    staging.complete(connection)
                    home.ownership(connection).take(table.name for table in layout.tables)
                    home.save_state(connection, table_rows=None)
                    home.checkpoints(connection, SWITCHED).put(name, switch, switch.run_number)
                announced.forget(name)
            leases.fence(home, connection)


def drop_staging(leases: RunLeases, *, keep_own: bool) -> None:
    """Drop earlier runs' staging in the run's homes, and perhaps its own."""
    for home in leases.homes:
        number = leases.held_in(home).lease.number
        staging = open_staging(home.db, home.process, number, "", Layout())
        drop_spent(staging, keep_own=keep_own)


def free_disk(leases: RunLeases) -> None:
    """Drop the process's staging from a full disk, on which not even a lease can be written."""
    for home in leases.homes:
        open_staging(home.db, home.process, 0, "", Layout()).free_disk()


def drop_spent(staging: Staging, *, keep_own: bool) -> None:
    """Drop the staging of each load up to this one. What a stalled run holds is left for later."""
    db = staging.db
    with db.reading() as connection:
        numbers = staging.loads(connection) - ({staging.number} if keep_own else set())
    for number in numbers:
        with suppress(BusyError), db.transaction() as connection, db.lock_timeout(connection):
            open_staging(db, staging.owner, number, "", staging.layout).drop(connection, number)
