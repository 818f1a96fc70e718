"""De-identification lets nothing out by way of a calculation or a placeholder date."""

import pytest

from tests.exports.readers import read_export
from tests.exports.studies import command
from tests.support.configs import write_task
from tests.support.projects import field, project

GIVES_AWAY = [
    "[mrn] + 1",
    "round([baseline_arm_1][mrn], 0)",
    "if([weight] > 0, [mrn], '') // a comment\n",
    "// a comment\n[mrn]",
    "[dropped_0] * 2",
    "[record_id] * 10",
    "[record-dag-id]",
    "[phone] * 1 + [weight]",
    "if([weight] > 0, [remark], 0)",
    "[remark] * 1",
    "if([tribe(1)] = 1, 1, 0)",
    "month([born])",
    "datediff([born], 'today', 'y')",
    "round(datediff([born], '2000-01-01', 'y'), 3)",
    "rounddown(datediff([born], 'today', 'd'), 0)",
    "datediff('2020-01-01', [seen], 'd')",  # and with the shifted date, the shift
    "day([seen])",
]
SAFE = [
    "[weight] / ([height] * [height])",
    "[kept_0] * 2 + [kept_1]",
    "datediff([born], [seen], 'y', 'ymd')",
    "if([born] = '', '', rounddown(datediff([born], 'today', 'y'), 0))",
    'floor(datediff([born], "today", "d") / 365.25)',
    "year([born])",
    "[height] * 2.54",
    "if([seen] > '2020-03-01' and [remark] <> 'no', 1, 0)",
]
TAGGED = {
    "dropped_copy": ("integer", "@HIDDEN @CALCTEXT(if([weight] > 0, [mrn], ''))"),
    "dropped_default": ("integer", "@DEFAULT='[mrn]'"),
    "dropped_birthday": ("date_ymd", "@CALCDATE([born], 18, 'y')"),
    "kept_due": ("date_ymd", "@CALCDATE([seen], 7, 'd')"),
    "kept_noted": ("integer", "@DEFAULT='5' Not the same as [mrn]"),
}


def shared(redcap, sqlite, folder, study):
    config = write_task(folder / "a.ini", redcap.serve(study), sqlite)
    command("run", config)
    command("export", config, "--to", folder / "out", "--format", "parquet", "--deidentify")
    return read_export(folder / "out")["main"]


def test_a_calculation_that_gives_away_an_unsafe_field_is_dropped(redcap, sqlite, tmp_path):
    derived = [
        *(field(f"dropped_{n}", "calc", choices=text) for n, text in enumerate(GIVES_AWAY)),
        *(field(f"kept_{n}", "calc", choices=text) for n, text in enumerate(SAFE)),
        *(
            field(name, validation=validation) | {"field_annotation": tags}
            for name, (validation, tags) in TAGGED.items()
        ),
    ]
    study = project(
        field("mrn", validation="integer", identifier=True),
        field("born", validation="date_ymd", identifier=True),
        field("tribe", "checkbox", choices="1, Any", identifier=True),
        field("phone", validation="phone"),
        field("seen", validation="date_ymd"),
        field("weight", validation="number"),
        field("height"),
        field("remark"),
        *derived,
        records=[{"record_id": "1", "weight": "60"}],
    )

    (row,) = shared(redcap, sqlite, tmp_path, study)

    names = [each["field_name"] for each in derived]
    assert [name for name in names if name in row] == [name for name in names if "kept" in name]


@pytest.mark.parametrize(("validation", "time"), [("date_ymd", ""), ("datetime_ymd", " 09:30")])
def test_a_placeholder_date_does_not_show_the_shift(redcap, sqlite, tmp_path, validation, time):
    placeholders = ["0001-01-01", "1800-01-01", "1899-12-30", "1900-01-01", "9999-12-31"]
    days = [*placeholders, "1895-06-01", "2099-02-28"]
    records = [{"record_id": n, "day": day + time, "n": n} for n, day in enumerate(days, 1)]
    fields = field("day", validation=validation), field("n", validation="number")

    rows = shared(redcap, sqlite, tmp_path, project(*fields, records=records))

    assert {row["n"] for row in rows if row["day"]} == {6, 7}
