"""Runs each peer and us in turn on seeded data, checks that the results are equal, and prints
the wall time, CPU time and peak memory of each whole process. Servers' own work is not counted
in CPU time or memory. The REDCap server is a stand-in.
"""

import argparse
import os
import pkgutil
import platform
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from benchmarks import scenarios
from benchmarks.bench import DESTINATIONS, Bench
from benchmarks.measure import Failure
from benchmarks.redcap import RECORDS
from tests.support.servers import NotInstalled

SCENARIOS = {
    module.name: import_module(f"{scenarios.__name__}.{module.name}")
    for module in pkgutil.iter_modules(scenarios.__path__)
}


def parse_options() -> argparse.Namespace:
    listing = "\n".join(f"  {name:16} {module.__doc__}" for name, module in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"scenarios:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", default=list(SCENARIOS), metavar="SCENARIO", help="default: all")
    add("--redcap-etl", type=Path, metavar="FOLDER", help="a checkout of REDCap-ETL; needs PHP 8")
    tools = Path(__file__).resolve().parents[2] / "shared" / "tools"
    add("--tools", type=Path, default=tools, metavar="FOLDER", help="default: ../shared/tools")
    dlt = "a Python with dlt[postgres,sql_database,parquet], connectorx and adbc-driver-postgresql"
    add("--dlt", type=Path, metavar="PYTHON", help=f"{dlt}, apart from Airflow")
    add("--sling", type=Path, metavar="PROGRAM", help="it looks for updates: run it offline")
    add("--dag-factory", type=Path, metavar="PYTHON", help="one with Airflow and dag-factory")
    add("--peer", action="append", help="of petl_import: Airflow, dlt, sling or 'shell pipe'")
    add("--load", action="append", choices=SCENARIOS["growth"].LOADS, help="of growth")
    add("--release", type=Path, metavar="FOLDER", help="a checkout of an earlier release of ours")
    add("--case", action="append", choices=SCENARIOS["release"].GROUPS, help="of release")
    add("--scale", type=float, default=1, help="multiplies the number of records")
    add("--repeat", type=int, default=1, help="rounds; the median is printed")
    add("--shape", action="append", choices=RECORDS, help="instead of the scenario's own")
    add("--destination", action="append", choices=DESTINATIONS, help="likewise")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    if options.repeat < 1:
        parser.error("--repeat must be at least 1")
    if not (options.tools / "redcap_standin").is_dir():
        parser.error(f"{options.tools} does not hold redcap_standin; name its folder with --tools")
    return options


def main() -> int:
    options, status = parse_options(), 0
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    with ExitStack() as cleanup:
        bench = Bench(options, cleanup)
        for name in options.scenarios:
            print(f"\n{name}: {SCENARIOS[name].__doc__}")
            print(f"{'':16}{'wall':>9} {'CPU':>9} {'memory':>8}", flush=True)
            try:
                for result in SCENARIOS[name].run(bench):
                    print(result, flush=True)
                    status |= bool(result.differences)
            except (Failure, NotInstalled) as problem:
                print(f"  FAILED: {problem}", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
