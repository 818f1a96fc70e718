"""What one whole process costs, and how ours compares with a peer's."""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import astuple, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

STOPWATCH = Path(__file__).with_name("stopwatch.py")


class Failure(Exception):
    """A scenario cannot go on."""


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.wall:7.2f} s {self.cpu:7.2f} s {self.megabytes:5.0f} MB"


@dataclass(frozen=True)
class Result:
    case: str
    peer_name: str
    peer: Cost
    ours: Cost
    note: str
    differences: str  # between the two results; with any, the costs are not comparable

    def __str__(self) -> str:
        if self.differences:
            return f"  {self.case}: FAILED, the results differ:\n{self.differences}"
        note = self.note and f"; {self.note}"
        return (
            f"  {self.case}: {self.peer.wall / self.ours.wall:.1f}x as fast{note}\n"
            f"    {self.peer_name:12}{self.peer}\n"
            f"    {'ours':12}{self.ours}"
        )


def measure(*command: object, **environment: str) -> Cost:
    # The request budget is kept in TMPDIR, and no run should wait for what the last one spent.
    with TemporaryDirectory() as scratch:
        done = subprocess.run(
            [sys.executable, "-I", "-S", STOPWATCH, *map(str, command)],
            env=os.environ | {"TMPDIR": scratch} | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise Failure(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return Cost(**json.loads(done.stdout))


def measure_often(rounds: int, *command: object) -> Cost:
    return median([measure(*command) for _ in range(rounds)])


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*map(astuple, costs), strict=True)))
