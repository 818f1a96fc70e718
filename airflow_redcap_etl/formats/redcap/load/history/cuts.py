"""Takes a cut in each of a process's databases, by the command or at the end of a run."""

from contextlib import ExitStack

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError, counted
from airflow_redcap_etl.core.run import utc_now
from airflow_redcap_etl.core.status import Cut
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.redcap.load.connections import Context, loaded_databases
from airflow_redcap_etl.formats.redcap.load.history.points import find_load
from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore, held_history
from airflow_redcap_etl.formats.redcap.load.history.tables import CUTS, LATEST
from airflow_redcap_etl.formats.redcap.load.history.values import Checksum


def cut_now(context: Context, name: str) -> list[Cut]:
    """Name the data as last loaded, and return the cut in each database."""
    databases, process = loaded_databases(context), context.job.id
    for database in databases:  # first, as a mere attempt must not create a database
        with held_history(database.db, process) as store:
            find_load(store, None)
            _refuse_taken_name(store, name)
        with database.destination.reading() as snapshot:
            if len(databases) > 1 and any(run.outcome != "success" for run in snapshot.runs(1)):
                raise EtlError(
                    f"The last run of '{process}' did not succeed, so its databases may differ.",
                    "Take the cut after a run that has.",
                )
    with ExitStack() as stack:
        stores = [
            HistoryStore(d.db, stack.enter_context(d.db.exclusive()), process) for d in databases
        ]
        return [_take_cut(store, name) for store in stores]


def check_cut_of_run(context: Context, name: str) -> None:
    """Refuse, before anything is loaded, a cut that could not be taken afterwards."""
    if not context.job.settings.history:
        fix = f"Set history to true, or leave out {context.run.option_name('cut')}."
        raise EtlError("No cut can be taken while history is off.", fix)
    if not (context.record and context.record.outcome == "success"):  # else this run took it
        for database in loaded_databases(context)[:1]:  # the first is the last to be finished
            with database.destination.reading() as snapshot:
                store = HistoryStore(database.db, snapshot.connection, context.job.id)
                _refuse_taken_name(store, name)


def take_cut_of_run(context: Context, transaction: Transaction) -> None:
    """Take the cut that the run was asked for, in the transaction that ends the run."""
    name, db = context.options.cut, transaction.db
    if name and any(database.db is db for database in loaded_databases(context)):
        store = HistoryStore(db, transaction.connection, context.job.id)
        wanted = name, find_load(store, None).load.number
        # An earlier attempt to end the run may have taken it already.
        taken = (cut for cut in store.cuts() if (cut.name, cut.load_number) == wanted)
        cut = next(taken, None) or _take_cut(store, name)
        context.log(f"The cut '{name}' has {counted(cut.records, 'record')} in {db}.")


def _refuse_taken_name(store: HistoryStore, name: str) -> None:
    if any(cut.name.lower() == name.lower() for cut in store.cuts()):
        raise EtlError(
            f"'{store.process}' already has a cut '{name}', and a cut cannot be moved.",
            "Choose another name.",
        )


def _take_cut(store: HistoryStore, name: str) -> Cut:
    """Name the latest load. The transaction must be exclusive, so that no other comes between."""
    load = find_load(store, None).load
    _refuse_taken_name(store, name)
    checksum, records = Checksum(), 0
    for digest in store.connection.scalars(sa.select(LATEST.c.digest).where(store.own(LATEST))):
        checksum.add(digest)
        records += 1
    insert = CUTS.insert().values(process=store.process, name=name, load_number=load.number)
    sums = {"records_checksum": str(checksum), "design_checksum": load.design}
    store.connection.execute(
        insert.values(taken_at=utc_now(), records=records, forgotten=0, **sums)
    )
    return next(cut for cut in store.cuts() if cut.name == name)
