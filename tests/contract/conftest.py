"""Every test that asks for ``site`` runs for each format, on the databases that its mark names.

Without a mark, the formats and tests take the three databases in rotation. TEST_ALL_DATABASES=1
and a sweep (TEST_EXHAUSTIVE=1) run every format on all of them.
"""

import zlib

import pytest

from tests.contract.runs import toy_known
from tests.contract.sites import SITES
from tests.support.sweeps import ALL_DATABASES

KINDS = ("sqlite", "postgresql", "mysql")


def pytest_configure(config):
    config.addinivalue_line("markers", "contract(on, part): where a test applies")


def pytest_generate_tests(metafunc):
    if "site" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("contract")
    wishes = mark.kwargs if mark else {}
    kinds, offset = wishes.get("on", KINDS), zlib.crc32(metafunc.function.__name__.encode())
    cases = []
    for index, (name, site) in enumerate(SITES.items()):
        reason = site.exempt.get(wishes.get("part"))
        marks = [pytest.mark.skip(f"This cannot apply to {name}: {reason}.")] if reason else []
        is_everywhere = ALL_DATABASES and not reason
        for kind in kinds if is_everywhere else [kinds[(index + offset) % len(kinds)]]:
            cases.append(pytest.param((name, kind), id=f"{name}-{kind}", marks=marks))
    metafunc.parametrize("site", cases, indirect=True)


@pytest.fixture
def site(request, tmp_path, new_database, redcap):
    """Return a site whose source's first version has been loaded."""
    name, kind = request.param
    with toy_known():
        made = SITES[name](name, tmp_path, new_database(kind), redcap)
        made.create_tables()
        made.advance()
        made.run()
        assert made.loaded() == made.expected()
        yield made


@pytest.fixture
def seed(request):
    return request.node.name
