"""Run by scripts/test-slow, which installs what these need."""

import os

collect_ignore_glob = [] if os.environ.get("TEST_SLOW") else ["test_*.py"]
