import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from croniter import croniter

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.quartz import Quartz


def ticks(cron, count, start="2026-01-01", zone=UTC):
    moment, found = datetime.fromisoformat(start).replace(tzinfo=zone), []
    while len(found) < count and (moment := Quartz(cron).after(moment, zone)):
        found.append(moment.astimezone(zone))
    return found


@pytest.mark.parametrize(
    ("day_fields", "days"),
    [
        ("? * 1", "01-04 01-11"),  # Sundays
        ("? * fri-mon", "01-02 01-03 01-04 01-05 01-09"),
        ("? * L", "01-03 01-10"),
        ("? * 6L", "01-30 02-27"),
        ("? * WED#5", "04-29 07-29"),
        ("? * 6#3", "01-16 02-20"),
        ("L * ?", "01-31 02-28"),
        ("L-3 * ?", "01-28 02-25"),
        ("LW * ?", "01-30 02-27 03-31 04-30 05-29"),
        ("15W * ?", "01-15 02-16 03-16"),
        ("1W AUG ?", "08-03"),  # the 1st is a Saturday, and July is another month
        ("31W 4,5 ?", "05-29"),
        ("1/10 NOV-FEB/3 ?", "02-01 02-11 02-21 11-01"),
    ],
)
def test_days(day_fields, days):
    found = ticks(f"0 30 6 {day_fields}", len(days.split()))
    assert " ".join(f"{tick:%m-%d}" for tick in found) == days


def test_seconds_and_years():
    assert [f"{t:%Y %H:%M:%S}" for t in ticks("10/25 5 23-0 1 1 ? 2028", 9)] == [
        *("2028 00:05:10", "2028 00:05:35", "2028 23:05:10", "2028 23:05:35")
    ]
    assert ticks("0 0 0 30 2 ?", 1) == []


def test_clock_changes_neither_drop_nor_double_a_run():
    zone = ZoneInfo("America/Chicago")
    assert [f"{t:%d %H:%M}" for t in ticks("0 30 2 * * ?", 2, "2026-03-08", zone)] == [
        *("08 03:30", "09 02:30")
    ]
    assert [f"{t:%d %H:%M}" for t in ticks("0 30 1 * * ?", 2, "2026-11-01", zone)] == [
        *("01 01:30", "02 01:30")
    ]


@pytest.mark.parametrize(
    "cron",
    [
        *("30 6 * * *", "0 0 0 * * *", "0 0 0 ? * ?", "60 0 0 ? * *", "0 0 24 ? * *"),
        *("0 0 0 ? * 0", "0 0 0 ? * 6#6", "0 0 0 32W * ?", "0 0 0 L,1 * ?", "0 0/0 0 ? * *"),
        *("0 0, 0 ? * *", "0 0 0 ? FOO *", "0 0 0 ? * * 2030-2020", "0 0 ² ? * *"),
    ],
)
def test_invalid(cron):
    with pytest.raises(EtlError, match="as in '0 30 6"):
        Quartz(cron)


def test_agrees_with_croniter_in_both_directions():
    rng = random.Random(5)

    def field(low, high):
        first, last = sorted(rng.sample(range(low, high + 1), 2))
        return rng.choice([f"{first}", f"{first},{last}", f"{first}-{last}", f"{first}-{last}/2"])

    for _ in range(150):
        second, unix = field(0, 3), f"{field(0, 9)} {field(0, 23)} {field(1, 28)} {field(1, 12)}"
        moment = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=rng.randrange(10**8))
        quartz = Quartz(f"{second} {unix} ?")
        tick = quartz.after(moment, UTC)
        assert tick == croniter(f"{unix} * {second}", moment).get_next(datetime)
        assert quartz.at_or_before(tick, UTC) == tick
        assert quartz.after(quartz.at_or_before(moment, UTC), UTC) == tick
