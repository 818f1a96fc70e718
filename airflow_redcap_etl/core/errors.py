"""Errors worded as cause and remedy. Their text never holds a secret or a record's value."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path

MOST_NAMES_SHOWN = 20
MOST_PROBLEMS_SHOWN = 100  # an error's text goes to Airflow's database, and into mail
_MISSPELT = 0.75  # the similarity of two four-letter words that differ in one letter


@dataclass(frozen=True)
class Problem:
    """Something wrong with a user's file or set-up, with its place and its remedy."""

    cause: str
    fix: str = ""
    file: Path | None = None
    line: int | None = None
    key: str = ""
    is_warning: bool = False

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        what = f"{self.cause} {self.fix}".strip()
        return ": ".join(part for part in (place, self.key, what) if part)


class EtlError(Exception):
    """A failure that we can explain, and so show without a traceback. A retry would not help."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".strip())


class TransientError(EtlError):
    """A failure that may pass, so the step is worth retrying."""


class BusyError(TransientError):
    """Another run is in the way. The step waits for its turn without using up a retry."""


class SupersededError(EtlError):
    """A later run has taken this one's turn, so this one can commit nothing more."""

    def __init__(self, *, can_start_over: bool = False) -> None:
        super().__init__(
            "This run is superseded: another run of the process has taken its turn.",
            "Its work is unfinished. Clear its failed tasks in Airflow, or give the command"
            " --resume, and it starts over.",
        )
        self.can_start_over = can_start_over  # it had ended as failed, and someone has resumed it


class StoppedError(KeyboardInterrupt):
    """The step was stopped from outside. Like Ctrl-C, it is never retried or handled."""


class ConfigError(EtlError):
    """Every problem found in a config, or in the files it names."""

    def __init__(self, *problems: Problem) -> None:
        lines = [str(problem) for problem in problems[:MOST_PROBLEMS_SHOWN]]
        if more := len(problems) - len(lines):
            lines.append(f"There are {more:,} more.")
        super().__init__("\n".join(lines))
        self.problems = problems


def raise_on_errors(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """Return the warnings, or raise the problems that are not warnings."""
    found = tuple(dict.fromkeys(problems))
    if errors := [problem for problem in found if not problem.is_warning]:
        raise ConfigError(*errors)
    return found


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 row" and "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """Join names for a message, and cut a long list short."""
    more = f" and {len(names) - MOST_NAMES_SHOWN} more" if len(names) > MOST_NAMES_SHOWN else ""
    return ", ".join(names[:MOST_NAMES_SHOWN]) + more


def merged_text(*texts: str | None) -> str | None:
    """Join causes with each line once, as several tasks or destinations may give the same."""
    return "\n".join(dict.fromkeys(line for t in texts for line in (t or "").splitlines())) or None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a remedy that names the nearest known word, or a blank if none is near."""
    typed, spellings = word.lower(), {each.lower(): each for each in known}
    for near in get_close_matches(typed, spellings):
        is_part_or_shuffled = typed in near or near in typed or sorted(typed) == sorted(near)
        if is_part_or_shuffled or SequenceMatcher(None, near, typed).ratio() >= _MISSPELT:
            return f"Did you mean '{spellings[near]}'?"
    return ""


def may_pass(error: BaseException) -> bool:
    """Say whether another try could succeed, as is assumed of an unforeseen error."""
    return isinstance(error, TransientError) or not isinstance(error, EtlError)


def error_text(error: BaseException) -> str:
    """Return text that is safe to log: of an unforeseen error, which may quote data, its type."""
    if isinstance(error, EtlError | StoppedError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "The run was interrupted."
    if isinstance(error, OSError | ImportError):
        return f"{type(error).__name__}: {error}"
    return f"Unexpected {type(error).__name__}."
