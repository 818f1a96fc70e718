"""Taking a cut in each of a process's databases, by the command or at the end of a run."""

from contextlib import ExitStack

from airflow_redcap_etl.core.errors import EtlError, counted
from airflow_redcap_etl.core.status import Cut
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.redcap.load.connections import Context, loaded_databases
from airflow_redcap_etl.formats.redcap.load.history.cuts import cuts, find, refuse_taken, take_cut
from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore, held_history


def cut_now(context: Context, name: str) -> list[Cut]:
    """Name the data as last loaded, and return the cut in each database."""
    databases, process = loaded_databases(context), context.job.id
    for database in databases:  # first, as a mere attempt must not create a database
        with held_history(database.db, process) as store:
            find(store, None)
            refuse_taken(store, name)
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
        return [take_cut(store, name) for store in stores]


def check_cut_of_run(context: Context, name: str) -> None:
    """Refuse, before anything is loaded, a cut that could not be taken afterwards."""
    if not context.job.settings.history:
        fix = f"Set history to true, or leave out {context.run.option_name('cut')}."
        raise EtlError("No cut can be taken while history is off.", fix)
    if not (context.record and context.record.outcome == "success"):  # or it is this run's own
        for database in loaded_databases(context)[:1]:  # the first is the last to be finished
            with database.destination.reading() as snapshot:
                refuse_taken(HistoryStore(database.db, snapshot.connection, context.job.id), name)


def take_cut_of_run(context: Context, transaction: Transaction) -> None:
    """Take the cut that the run was asked for, in the transaction that ends the run."""
    name, db = context.options.cut, transaction.db
    if name and any(database.db is db for database in loaded_databases(context)):
        store = HistoryStore(db, transaction.connection, context.job.id)
        wanted = name, find(store, None).load.number
        # An earlier attempt to end the run may have taken it already.
        taken = (cut for cut in cuts(store) if (cut.name, cut.load_number) == wanted)
        cut = next(taken, None) or take_cut(store, name)
        context.log(f"The cut '{name}' has {counted(cut.records, 'record')} in {db}.")
