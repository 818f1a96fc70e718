import pytest

from tests.trust.sites import Site, add_people


@pytest.fixture
def site(tmp_path, redcap):
    """``site(database, sql=...)``. The database gets its people."""

    def make(database, **keys):
        made = Site(tmp_path / "site", database, redcap, **keys)
        add_people(database, made.names)
        return made

    return make
