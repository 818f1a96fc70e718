"""Running a config from a test, and a small study to run it on."""

from airflow_redcap_etl import run
from tests.support.projects import field, project


def load(config, **options):
    """A run that must succeed."""
    result = run(config, **options)
    if result.exception:
        raise result.exception
    return result


def refused(config, **options):
    """The error of a run that must fail, in words of our own."""
    result = run(config, **options)
    assert not result.succeeded
    if result.error.startswith("Unexpected"):
        raise result.exception
    return result.error


def said(result):
    return "\n".join(map(str, result.messages))


def mode(result):
    return result.results["merge_schema"]["mode"]


def staging_tables(database):
    return [
        name for name in database.tables() if name.startswith("_etl_s") and name != "_etl_state"
    ]


def clinic(size=4, **layout):
    """Loads as ``main`` (name, age, arm) with a child ``visit`` (weight), two rows a record."""
    records = []
    for number in range(1, size + 1):
        records.append({"record_id": number, "name": f"n{number}", "age": number % 99, "arm": "1"})
        records += (
            {"record_id": number, "redcap_repeat_instance": instance, "weight": 60 + instance}
            for instance in (1, 2)
        )
    return project(
        field("name"),
        field("age", validation="integer", limits=(0, 99)),
        field("arm", "radio", choices="1, Usual care | 2, Coaching"),
        field("weight", form="visit", validation="number"),
        repeating_forms=["visit"],
        records=records,
        **layout,
    )


def names(database, table="main"):
    return dict(database.rows(f'SELECT record_id, name FROM "{table}"'))
