"""Takes one record out of history, and keeps the cuts' checksums true."""

from collections.abc import Iterable

from airflow_redcap_etl.formats.redcap.load.history import numbering
from airflow_redcap_etl.formats.redcap.load.history.points import find_load
from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore
from airflow_redcap_etl.formats.redcap.load.history.tables import CHANGES, CUTS, LATEST, UNDO
from airflow_redcap_etl.formats.redcap.load.history.values import Checksum

RECORD_TABLES = (CHANGES, LATEST, UNDO)  # the tables in which a record has rows of its own


def erase_traces(store: HistoryStore, sources: Iterable[int], record: str) -> None:
    """Take a record out of cuts and row numbers. Call this before its own rows are deleted."""
    store.discard_unpublished()
    for source in sources:
        _remove_from_cuts(store, source, record)
        numbering.remove_record(store, source, record)


def _remove_from_cuts(store: HistoryStore, source: int, record: str) -> None:
    for cut in store.cuts():
        load = find_load(store, cut.name).load
        for _, text in store.past_texts(source, load, only=record):
            checksum = Checksum(cut.records_checksum)
            checksum.remove(store.packer(source, load).digest(text))
            update = CUTS.update().where(store.own(CUTS), CUTS.c.name == cut.name)
            changed = update.values(records_checksum=str(checksum), forgotten=cut.forgotten + 1)
            store.connection.execute(changed)
