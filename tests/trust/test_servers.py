"""A user with few rights, and a disk that fills up."""

import resource
import secrets
from contextlib import contextmanager

import pytest

from airflow_redcap_etl import run
from tests.epts import helpers as epts
from tests.support.configs import write_task
from tests.support.inquiries import problems_of
from tests.support.loads import clinic, load, refused
from tests.trust.sites import FORMATS, NAMES, add_people, least_rights

ROOM = 400_000  # bytes, for any one file
MANY = tuple(secrets.token_hex(100) for _ in range(5000))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_the_documented_rights_are_enough(site, new_database, kind, format):
    made = site(new_database(kind))
    with least_rights(made.database) as made.database:
        config = made.write(format)
        load(config)
        load(config)
        assert made.loaded(format) == list(NAMES)
        assert not [text for text in problems_of(config) if "denied" in text or "lacks" in text]


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_they_are_enough_for_a_merge_with_links_and_observations(
    redcap, new_database, tmp_path, kind
):
    study, settings = redcap.serve(clinic()), {"incremental": True, "observations": True}
    with least_rights(add_people(new_database(kind))) as database:
        config = write_task(
            tmp_path / "study.ini", study, database, label_views=1, settings=settings
        )
        load(config)
        study.save("1", {"name": "new"})
        assert load(config).results["merge_schema"]["mode"] == "incremental"
        assert database.table("main_label_view")[0]["name"] == "new"


@contextmanager
def full_disk():
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("format", ["redcap", "petl", "radar"])
def test_a_full_disk_leaves_the_last_load_in_sqlite(site, sqlite, new_database, format):
    made = site(sqlite)
    load(made.write(format))
    made.names = (*NAMES, *MANY)
    config = made.write(format)
    if format == "petl":
        source = add_people(new_database("sqlite"), made.names)
        (made.folder / "datasources/source.yml").write_text(f"url: {source.url}")
    with full_disk():
        assert "disk" in refused(config)
    assert made.loaded(format) == list(NAMES)
    assert sqlite.rows("PRAGMA integrity_check") == [("ok",)]
    load(config, **{"adopt": True} if format == "redcap" else {})
    assert len(made.loaded(format)) == len(made.names)


@pytest.mark.parametrize("kind", ["CSV", "Parquet"])
@pytest.mark.parametrize("batch", [500, 5000], ids=["joining parts", "writing a part"])
def test_a_full_disk_leaves_the_last_files(site, sqlite, tmp_path, kind, batch):
    def files():
        return {path: path.read_bytes() for path in tmp_path.glob(f"out/*.{kind.lower()}")}

    overrides = {"db_connection": f"{kind}:{tmp_path / 'out'}", "batch_size": batch}
    made = site(sqlite, settings={"overrides": overrides})
    load(made.write("redcap"))
    before, made.names = files(), MANY
    config = made.write("redcap")
    with full_disk():
        assert "File too large" in refused(config)
    assert files() == before != {}
    assert load(config).rows["copy"] == len(MANY)


def test_a_full_disk_leaves_an_epts_file_as_it_was(sqlite, tmp_path):
    item = epts.item("person", [{"tableName": "t", "dstType": "csv"}])
    load(config := epts.write(tmp_path, add_people(sqlite), None, item, reRunable=True))
    before = (file := tmp_path / "data/site/t.csv").read_text()
    epts.create(sqlite, person=[(id, name, None) for id, name in enumerate(MANY, 3)])
    with full_disk():
        assert "File too large" in run(config).error
    assert file.read_text() == before
    load(config)
    assert len(file.read_text().splitlines()) == 1 + 2 * len(NAMES) + len(MANY)
