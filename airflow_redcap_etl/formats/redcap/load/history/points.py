"""Finds the load that a point in history stands for: a cut's name, or a time."""

from datetime import datetime
from typing import NamedTuple

from airflow_redcap_etl.core.cuts import Point
from airflow_redcap_etl.core.errors import EtlError, listed, suggestion
from airflow_redcap_etl.core.status import Cut
from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore, PastLoad
from airflow_redcap_etl.formats.redcap.load.history.tables import LOADS
from airflow_redcap_etl.formats.redcap.load.history.values import DamagedError

_TURN_ON = "Set history to true, and run the process once."


class FoundLoad(NamedTuple):
    load: PastLoad
    cut: Cut | None = None  # if that is how it was named


def find_load(store: HistoryStore, point: Point | None) -> FoundLoad:
    """Return the load that a cut names, the one that stood at a time, or else the last."""
    if store.latest is None:
        raise EtlError(f"'{store.process}' has no history in {store.db}.", _TURN_ON)
    if isinstance(point, str):
        return _find_cut(store, point)
    found = store.loads(LOADS.c.loaded_at <= point, limit=1) if point else [store.latest]
    if not found:
        raise EtlError(
            f"The history of '{store.process}' begins on {_shown(store.loads()[-1].time)}.",
            "Give a later time.",
        )
    if (ended := found[0].ended_at) and (point is None or point >= ended):
        later = store.loads(LOADS.c.load_number == found[0].number + 1)
        until = f"until {_shown(later[0].time)}" if later else "on"
        raise EtlError(
            f"'{store.process}' was loaded without history from {_shown(ended)} {until}.",
            "Name a cut, or a time when history was on." if point else _TURN_ON,
        )
    return FoundLoad(found[0])


def _find_cut(store: HistoryStore, name: str) -> FoundLoad:
    known = {cut.name: cut for cut in store.cuts()}
    if (cut := known.get(name)) is None:
        others = f"Its cuts are: {listed(list(known))}." if known else "It has none yet."
        raise EtlError(f"'{store.process}' has no cut '{name}'.", suggestion(name, known) or others)
    (load,) = store.loads(LOADS.c.load_number == cut.load_number)
    if load.design != cut.design_checksum:
        raise DamagedError(f"the design of the cut '{name}' does not match its checksum")
    return FoundLoad(load, cut)


def _shown(moment: datetime) -> str:
    return moment.isoformat(" ", "seconds")
