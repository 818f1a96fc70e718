"""Schedules a DAG by a Quartz cron, which Airflow's own timetables cannot read."""

from datetime import datetime, timedelta
from typing import Any, Self
from zoneinfo import ZoneInfo

import pendulum
from airflow.timetables.base import DagRunInfo, DataInterval, TimeRestriction, Timetable

from airflow_redcap_etl.core.quartz import Quartz
from airflow_redcap_etl.core.run import utc_now

_INSTANT = timedelta(microseconds=1)


class QuartzTimetable(Timetable):
    """A run at each tick. Missed ticks, those before the first run included, make one run."""

    def __init__(self, cron: str, timezone: str = "UTC") -> None:
        self.cron = cron
        self.timezone = timezone
        self.description = f"{cron} (Quartz), in {timezone}"
        self._ticks = Quartz(cron)

    @property
    def summary(self) -> str:
        return self.cron

    def serialize(self) -> dict[str, Any]:
        return {"cron": self.cron, "timezone": self.timezone}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(**data)

    def infer_manual_data_interval(self, *, run_after: pendulum.DateTime) -> DataInterval:
        return DataInterval.exact(run_after)

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        zone, now = ZoneInfo(self.timezone), utc_now()
        passed: list[datetime] = []  # the next tick is later than all of these
        if last_automated_data_interval:
            passed.append(last_automated_data_interval.end)
        if restriction.earliest:
            passed.append(restriction.earliest - _INSTANT)
        if not (restriction.catchup and passed):
            latest = self._ticks.at_or_before(now, zone)
            passed.append(latest - _INSTANT if latest else now)
        tick = self._ticks.after(max(passed), zone)
        if tick is None or (restriction.latest and tick > restriction.latest):
            return None
        return DagRunInfo.exact(pendulum.instance(tick).in_timezone("UTC"))
