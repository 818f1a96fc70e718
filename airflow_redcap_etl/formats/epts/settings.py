"""What ``redcap-etl.yaml`` can say about an epts-etl process."""

from airflow_redcap_etl.core.settings import Count, Settings


class EptsSettings(Settings, frozen=True, kw_only=True):
    rows_per_commit: Count | None = None  # None: by the operation's processingBatch
    commits_per_task: Count = 20
    classes: dict[str, str] = {}  # noqa: RUF012 (a Java class's name -> module:function)
    csv_exact: bool = False
