"""What the fork server imports, so that its children start at once."""

from tests.support.preloading import collect_rarely, preload

preload("pytest", "tests.contract.faults", "tests.contract.sites")
collect_rarely()
