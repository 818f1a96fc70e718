import os
from pathlib import Path

import pytest

from tests.radar.studies import EXAMPLE, kafka_cluster


@pytest.fixture
def kafka():
    with kafka_cluster() as cluster:
        yield cluster


@pytest.fixture(params=["ours", "RADAR-base's"])
def queries(request):
    if request.param == "ours":
        return EXAMPLE / "ksql"
    if not (checkout := os.environ.get("TEST_RADAR_KUBERNETES")):
        pytest.skip("TEST_RADAR_KUBERNETES names no checkout of RADAR-Kubernetes")
    return Path(checkout) / "etc" / "cp-ksql-server"
