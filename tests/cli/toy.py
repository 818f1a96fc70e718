"""A format whose steps do whatever a test says."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path

from airflow_redcap_etl.core.process import MappedStep, Process, Step
from airflow_redcap_etl.core.run import RunOptions
from airflow_redcap_etl.core.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Do(Step):
    action: Callable = lambda run: None
    runs: list = field(default_factory=list)
    kind = "do"

    def run(self, run):
        self.runs.append(run)
        return self.action(run) or {}


class Once(Do):
    retryable = False


class Start(Do):
    may_wait = True


class Finish(Do):
    is_final = True


@dataclass(frozen=True, kw_only=True)
class Each(Do, MappedStep):
    pass


class Toy(Process):
    format = "toy"
    options = tuple(option.name for option in fields(RunOptions) if option.name != "adopt")


def toy(*steps, kind=Toy, **settings):
    return kind(id="toy", path=Path("a.toy"), settings=Settings(**settings), steps=steps)


def raising(*errors):
    """An action that raises each of these in turn, and then succeeds."""
    left = list(errors)

    def action(run):
        if left:
            raise left.pop(0)

    return action
