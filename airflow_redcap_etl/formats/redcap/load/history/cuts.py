"""Cuts, and finding the load that a cut's name or a time stands for."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError, listed, suggestion
from airflow_redcap_etl.core.run import utc_now
from airflow_redcap_etl.core.status import Cut
from airflow_redcap_etl.formats.redcap.load.history.store import (
    HistoryStore,
    PastLoad,
)
from airflow_redcap_etl.formats.redcap.load.history.tables import CUTS, LATEST, LOADS
from airflow_redcap_etl.formats.redcap.load.history.values import Checksum, DamagedError

TURN_ON = "Set history to true, and run the process once."


class Point(NamedTuple):
    load: PastLoad
    cut: Cut | None = None  # if that is how it was named


def cuts(store: HistoryStore) -> list[Cut]:
    """Return the process's cuts, newest first."""
    is_its_load = store.own(LOADS) & (LOADS.c.load_number == CUTS.c.load_number)
    query = sa.select(*list(CUTS.c)[1:], LOADS.c.loaded_at).join_from(CUTS, LOADS, is_its_load)
    query = query.where(store.own(CUTS)).order_by(CUTS.c.taken_at.desc())
    rows = store.connection.execute(query).mappings() if store.exists else ()
    return [Cut(**{str(name): value for name, value in row.items()}) for row in rows]


def refuse_taken(store: HistoryStore, name: str) -> None:
    if any(cut.name.lower() == name.lower() for cut in cuts(store)):
        raise EtlError(
            f"'{store.process}' already has a cut '{name}', and a cut cannot be moved.",
            "Choose another name.",
        )


def take_cut(store: HistoryStore, name: str) -> Cut:
    """Name the latest load. The transaction must be exclusive, so that no other comes between."""
    load = find(store, None).load
    refuse_taken(store, name)
    checksum, records = Checksum(), 0
    for digest in store.connection.scalars(sa.select(LATEST.c.digest).where(store.own(LATEST))):
        checksum.add(digest)
        records += 1
    insert = CUTS.insert().values(process=store.process, name=name, load_number=load.number)
    sums = {"records_checksum": str(checksum), "design_checksum": load.design}
    store.connection.execute(
        insert.values(taken_at=utc_now(), records=records, forgotten=0, **sums)
    )
    return next(cut for cut in cuts(store) if cut.name == name)


def find(store: HistoryStore, point: str | datetime | None) -> Point:
    """Return the load that a cut names, the one that stood at a time, or else the last."""
    if store.latest is None:
        raise EtlError(f"'{store.process}' has no history in {store.db}.", TURN_ON)
    if isinstance(point, str):
        return _named(store, point)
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
            "Name a cut, or a time when history was on." if point else TURN_ON,
        )
    return Point(found[0])


def _named(store: HistoryStore, name: str) -> Point:
    known = {cut.name: cut for cut in cuts(store)}
    if (cut := known.get(name)) is None:
        others = f"Its cuts are: {listed(list(known))}." if known else "It has none yet."
        raise EtlError(f"'{store.process}' has no cut '{name}'.", suggestion(name, known) or others)
    (load,) = store.loads(LOADS.c.load_number == cut.load_number)
    if load.design != cut.design_checksum:
        raise DamagedError(f"the design of the cut '{name}' does not match its checksum")
    return Point(load, cut)


def _shown(moment: datetime) -> str:
    return moment.isoformat(" ", "seconds")
