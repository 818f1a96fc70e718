"""How much the tests try. scripts/test-slow asks for more than the default."""

import os

import pytest

EXHAUSTIVE = bool(os.environ.get("TEST_EXHAUSTIVE"))
ALL_DATABASES = EXHAUSTIVE or bool(os.environ.get("TEST_ALL_DATABASES"))
only_exhaustive = pytest.mark.skipif(not EXHAUSTIVE, reason="runs with TEST_EXHAUSTIVE=1")
