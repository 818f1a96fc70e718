"""Settings of a RADAR-base process. Its ksql files name neither a server nor a database."""

from msgspec import field

from airflow_redcap_etl.core.location import Location
from airflow_redcap_etl.core.settings import Count, Settings


class RadarSettings(Settings, frozen=True, kw_only=True):
    source: Location | None = None
    source_options: dict[str, str] = field(default_factory=dict)  # librdkafka's, or fsspec's
    schema_registry: str | None = None
    connection: Location | None = None
    queries: tuple[str, ...] = ()  # files; by default all in the folder
    parallel_batches: Count = 2
    files_per_batch: Count = 20_000
    max_file_megabytes: Count = 256  # once decompressed
