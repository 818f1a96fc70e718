"""Spares long-lived processes and their forks the same imports and garbage collections."""

import gc
import pkgutil
from contextlib import contextmanager, suppress
from importlib import import_module

LIBRARIES = """
    sqlalchemy.dialects.postgresql.psycopg sqlalchemy.dialects.mysql.pymysql
    sqlalchemy.dialects.sqlite sqlglot.dialects.mysql sqlglot.dialects.postgres
    sqlglot.dialects.sqlite
"""


@contextmanager
def kept_for_good():
    """Keep the garbage collector away from all that the block makes, now and later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_rarely():
    gc.set_threshold(50_000)


@kept_for_good()
def preload(*modules):
    """Import everything that a load needs, and these modules too."""
    for name in ("catalog", "databases", "engine", "formats", "state"):
        package = import_module(f"airflow_redcap_etl.{name}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            with suppress(ModuleNotFoundError):  # an extra that is not installed
                import_module(found.name)
    for name in (*LIBRARIES.split(), *modules):
        import_module(name)
