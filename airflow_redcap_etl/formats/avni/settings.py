"""Settings of an Avni process. Avni takes these from its record of the organisation."""

from airflow_redcap_etl.core.location import Location
from airflow_redcap_etl.core.settings import Settings


class AvniSettings(Settings, frozen=True, kw_only=True):
    connection: Location | None = None
    schema: str | None = None  # by default the folder's name
    db_user: str | None = None  # likewise; it names the row in post_etl_sync_status
    cutoff_sql: str | None = None
    sql_is_repeatable: bool = False
