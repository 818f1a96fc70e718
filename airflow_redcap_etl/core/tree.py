"""Steps nested in groups that run one after another, or side by side."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.process import Group, MappedStep, Node, Process, Step


@dataclass(frozen=True, kw_only=True)
class Subtree(Step):
    """A group run as one task. Its steps do their own retrying."""

    group: Group

    retryable = False


def steps_in(node: Node) -> Iterator[Step]:
    if isinstance(node, Step):
        yield node
        return
    for member in node.members:
        yield from steps_in(member)


def parts_of(step: Step) -> list[Step]:
    """Return the steps that a subtree hides, or else the step itself."""
    return list(steps_in(step.group)) if isinstance(step, Subtree) else [step]


@dataclass(frozen=True)
class _Gate:
    """What must succeed, and what must only have ended, before a step starts."""

    after: tuple[str, ...] = ()
    behind: tuple[str, ...] = ()


def linked(tree: Group) -> Group:
    """Return the tree, with its order written into each step's ``after`` and ``behind``."""
    return _link_group(tree, _Gate())[0]


def _link(node: Node, gate: _Gate) -> tuple[Node, _Gate]:
    """Return the linked node, and the gate for whatever follows the node."""
    if isinstance(node, Group):
        return _link_group(node, gate)
    return replace(node, after=gate.after, behind=gate.behind), _Gate((node.id,))


def _link_group(group: Group, gate: _Gate) -> tuple[Group, _Gate]:
    members: list[Node] = []
    exits: list[_Gate] = []
    for index, member in enumerate(group.members):
        entry = gate
        if not group.attempts_all:
            entry = exits[-1] if exits else gate
        elif index >= group.max_parallel:  # Airflow limits tasks, not groups, so these form lanes
            entry = _Gate(gate.after, last_steps(members[index - group.max_parallel]))
        member, exit = _link(member, entry)
        members.append(member)
        exits.append(exit)
    if group.attempts_all:
        exits.append(_Gate(tuple(dict.fromkeys(id for exit in exits for id in exit.after))))
    return replace(group, members=tuple(members)), exits[-1] if members else gate


def last_steps(node: Node) -> tuple[str, ...]:
    """Return the steps whose end is the node's end. A failure ends only its own branch."""
    if isinstance(node, Step):
        return (node.id,)
    ends = [last_steps(member) for member in node.members]
    if not node.attempts_all:
        ends = [ids for ids in ends[:-1] if len(ids) > 1] + ends[-1:]
    return tuple(id for ids in ends for id in ids)


def matches(step_id: str, globs: Iterable[str]) -> bool:
    """Say whether a glob matches the step, or a group that holds it."""
    return any(fnmatchcase(step_id, glob) or fnmatchcase(step_id, f"{glob}.*") for glob in globs)


def chosen_steps(process: Process, globs: tuple[str, ...]) -> set[str]:
    """Return the ids of the steps that match, and of those that no run can do without."""
    if not globs:
        return {step.id for step in process.steps}
    chosen = {s.id for s in process.steps if s.is_final or (s.may_wait and not s.after)}
    for glob in globs:
        matching = [
            step
            for step in process.steps
            if any(matches(part.id, [glob]) for part in (step, *parts_of(step)))
        ]
        if not matching:
            raise EtlError(f"No step matches '{glob}'.", "The plan command lists them.")
        chosen |= {step.id for step in matching}
        chosen |= {step.planned_by for step in matching if isinstance(step, MappedStep)}
    return chosen
