"""An entry job, expanded to its whole tree of steps."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_redcap_etl.core.errors import ConfigError, Problem, raise_on_errors, suggestion
from airflow_redcap_etl.core.process import Group, Node
from airflow_redcap_etl.core.tree import matches
from airflow_redcap_etl.formats.petl.config.jobs import JobConfig, Library, RunawayError
from airflow_redcap_etl.formats.petl.config.sections import Section
from airflow_redcap_etl.formats.petl.job import PetlJob
from airflow_redcap_etl.formats.petl.leaves import Hold
from airflow_redcap_etl.formats.petl.naming import Names, iteration_titles
from airflow_redcap_etl.formats.petl.steps import LEAF_TYPES, Collapsed

MAX_JOBS = 20_000
PIPELINE, ITERATING, AZURE = "job-pipeline", "iterating-job", "azure-file-data-import"
_NAMEABLE = re.compile(r"[^:@=]{1,80}")  # not a URL, which may hold a password, nor SQL
Holds = tuple[Hold, ...]


class Expansion:
    def __init__(self, entry: PetlJob, library: Library) -> None:
        self.entry = entry
        self.library = library
        self.group_ids: list[str] = []
        self._jobs = 0
        self._problems: dict[tuple[Any, ...], Problem] = {}

    def members_of(self, job: JobConfig, path: Path) -> Node:
        """Return the entry job's tree. Its name is part of the ids only if it is collapsed."""
        names = Names("")
        if job.type in (PIPELINE, ITERATING):
            id = Names("").next_id(job.title.lower(), path.stem, job.type)
            node = self._container(job, id, (), is_collapsed=False, names=names)
        else:
            node = self._leaf(job, names, (job.title.lower(), path.stem), ())
        raise_on_errors(self._problems.values())
        return node

    def _node(
        self, section: Section, names: Names, title: str, holds: Holds, is_collapsed: bool
    ) -> "Node | None":
        self._jobs += 1
        if self._jobs > MAX_JOBS:
            cause = f"The tree expands past the limit of {MAX_JOBS:,} jobs."
            raise RunawayError(section.problem("", cause, "Split it into several entry jobs."))
        try:
            job = self.library.job(section)
            if job.type not in (PIPELINE, ITERATING):
                return self._leaf(job, names, (title, job.title.lower()), holds)
            id = names.next_id(title, job.title.lower(), job.type)
            return self._container(job, id, holds, is_collapsed)
        except RunawayError:
            raise
        except ConfigError as error:  # so that the problems of its siblings show too
            for problem in error.problems:
                self._problems.setdefault((problem.file, problem.line, problem.cause), problem)
            return None

    def _leaf(self, job: JobConfig, names: Names, titles: tuple[str, ...], holds: Holds) -> Node:
        if job.type == AZURE:
            fix = "List the blobs in a task of your own, with Airflow's Azure provider."
            raise job.section.error("type", f"Jobs of type {AZURE} are not supported.", fix)
        if job.type not in LEAF_TYPES:
            types = (*LEAF_TYPES, PIPELINE, ITERATING)
            fix = suggestion(job.type, types) or f"Use one of: {', '.join(types)}."
            raise job.section.error("type", f"There is no job type '{job.type}'.", fix)
        kind, configuration = LEAF_TYPES[job.type], job.section.section("configuration", True)
        values = kind.leaf_type.read(configuration, self.library)
        leaf = kind.leaf_type(id="", configuration=configuration, holds=holds, **values)
        file = next((file.path.stem for file in leaf.files()), "")
        leaf = replace(leaf, id=names.next_id(*titles, leaf.table, file, job.type))
        self.entry.leaves.append(leaf)
        for hold in holds:
            hold.last_leaf = leaf.id
        return kind(id=leaf.id, job=self.entry, leaf=leaf, retry_policy=job.retry_policy)

    def _container(
        self, job: JobConfig, id: str, holds: Holds, is_collapsed: bool, names: Names | None = None
    ) -> Node:
        """Return a job's group. ``is_collapsed`` says that an outer one runs as one task."""
        configuration = job.section.section("configuration", required=True)
        policy = job.retry_policy if job.retry_policy and job.retry_policy.retries else None
        is_one_task = bool(policy) or matches(id, self.entry.settings.collapse)
        self.group_ids.append(id)
        if job.type == PIPELINE:
            self.library.check_keys(configuration, ("jobs", "datasources"))
            holds += self._holds(configuration, id)
            children = [
                ("", configuration.reaching(each.written))
                for each in configuration.sections("jobs", True)
            ]
            limit, attempts_all = 1, False
        else:
            keys = ("jobTemplate", "iterations", "maxConcurrentJobs")
            self.library.check_keys(configuration, keys)
            children = list(_iterations(configuration, self.library))
            limit = max(1, configuration.number("maxConcurrentJobs", 1))
            attempts_all = limit > 1 or self.entry.settings.continue_on_failure
        names = names if names and not is_one_task else Names(id)
        nodes = [
            self._node(section, names, title, holds, is_collapsed or is_one_task)
            for title, section in children
        ]
        group = Group(
            id=id,
            members=tuple(node for node in nodes if node),
            attempts_all=attempts_all,
            max_parallel=limit,
            retry_policy=policy,
        )
        if is_one_task and not is_collapsed:
            return Collapsed(id=id, group=group, job=self.entry)
        return group

    def _holds(self, configuration: Section, id: str) -> Holds:
        names = configuration.list_of_text("datasources")
        held = [self.library.datasource(configuration, "datasources", name) for name in names]
        return (Hold(id, tuple(held)),) if held else ()


def _iterations(configuration: Section, library: Library) -> Iterator[tuple[str, Section]]:
    """Yield the template under each iteration's parameters, with a title for it."""
    template = configuration.section("jobTemplate", required=True).written
    sections, shown = [], []
    for iteration in configuration.sections("iterations", required=True):
        written = {iteration.fill(key, key): text for key, text in iteration.texts().items()}
        with iteration.errors_at(""):
            parameters = iteration.parameters.with_values(
                written, iteration.parameters.fill, library.application.has_secret
            )
        chain = configuration.reaching(iteration.written).chain
        sections.append(Section(template, parameters, configuration.job_dir, chain))
        public = {
            key: parameters.values[key] for key in written if key not in parameters.secret_names
        }
        shown.append({key: text for key, text in public.items() if _NAMEABLE.fullmatch(text)})
    return zip(iteration_titles(shown), sections, strict=True)
