"""Switches a database's checks of foreign keys on or off."""

from typing import Any

import sqlalchemy as sa

from airflow_redcap_etl.databases.adapter import Adapter

_CHECKS = "checks_foreign_keys"


def check_foreign_keys(db: Adapter, is_on: bool) -> None:
    """Set whether the transactions that follow check foreign keys, where a session may choose."""
    if not (sql := db.access.foreign_key_switch):
        return

    def switch(connection: Any, record: Any, proxy: object) -> None:
        wanted = db.engine.get_execution_options()[_CHECKS]
        if record.info.get(_CHECKS) != wanted:
            connection.cursor().execute(sql.format(int(wanted)))
            record.info[_CHECKS] = wanted

    is_listening = _CHECKS in db.engine.get_execution_options()
    db.engine.update_execution_options(**{_CHECKS: is_on})
    if not is_listening:  # SQLite ignores the switch once a transaction has begun
        sa.event.listen(db.engine, "checkout", switch)
