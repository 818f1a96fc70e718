"""Docker containers that datasources name: started when needed, and stopped afterwards."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.formats.petl.config.datasources import Datasource
from airflow_redcap_etl.formats.petl.job import PetlContext, PetlJob
from airflow_redcap_etl.formats.petl.leaves import Leaf

STARTUP_SECONDS = 60
DOCKER_SECONDS = 120
STARTED = "started containers"  # a series of checkpoints, of which the latest run has one
WHOLE_RUN = "the run"
Started = dict[str, list[str]]  # for each container that the run started, the jobs that need it


def _docker(*arguments: str) -> subprocess.CompletedProcess[str]:
    try:
        command = ["docker", "container", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=DOCKER_SECONDS)
    except subprocess.TimeoutExpired:
        raise TransientError(f"Docker gave no answer in {DOCKER_SECONDS} seconds.") from None


def start(context: PetlContext, datasource: Datasource) -> bool:
    """Start the datasource's container if it is stopped, and return whether that was done."""
    if not (name := datasource.container):
        return False
    state = shutil.which("docker") and _docker("inspect", "-f", "{{.State.Running}}", "--", name)
    if not state or state.returncode:
        context.log(f"Docker is not installed, or has no container '{name}'.", "warning")
        return False
    if state.stdout.strip() == "true":
        return False
    if (started := _docker("start", "--", name)).returncode:
        raise EtlError(f"Docker cannot start '{name}': {started.stderr.strip()}")
    context.log(f"Started the container '{name}'.")
    return True


def wait_for(context: PetlContext, datasource: Datasource) -> None:
    if not (datasource.container and shutil.which("docker")):
        return
    transient, stop = retry_if_exception_type(TransientError), stop_after_delay(STARTUP_SECONDS)
    for attempt in Retrying(retry=transient, stop=stop, wait=wait_fixed(1), reraise=True):
        with attempt, context.source(datasource.address()).reading():
            pass


def stop(context: PetlContext, name: str) -> None:
    if _docker("stop", "--", name).returncode:
        context.log(f"Docker could not stop the container '{name}'.", "warning")
    else:
        context.log(f"Stopped the container '{name}'.")


def _started_for_home(job: PetlJob, run: Run) -> set[str]:
    """Return the containers that this task started before it could record that in the home."""
    return run.resources.once((job, STARTED), set)


def start_home(job: PetlJob, run: Run) -> None:
    """Start the container of the database that records the run."""
    context, home = RunContext(job, run), job.home_datasource
    if home and not run.options.dry_run and start(context, home):
        _started_for_home(job, run).add(home.container)
        wait_for(context, home)


def _has_containers(job: PetlJob) -> bool:
    return any(_needs(leaf) for leaf in job.leaves)


def _stored(context: PetlContext) -> Started:
    with context.home.reading() as snapshot:
        return snapshot.lasting_checkpoints(STARTED).get(context.run.id, Started) or {}


@contextmanager
def _started_by_run(context: PetlContext) -> Iterator[Started]:
    """Yield the started containers, and store the block's changes for the run's other tasks."""
    with context.home.db.named_lock(STARTED):
        started = _stored(context)
        started |= {name: [WHOLE_RUN] for name in _started_for_home(context.job, context.run)}
        try:
            yield started
        finally:
            with context.home.transaction() as transaction:
                transaction.lasting_checkpoints(STARTED).forget()
                transaction.lasting_checkpoints(STARTED).add(context.run.id, started)


def reset_started(context: PetlContext) -> None:
    """Replace an earlier run's list, so that its last task stops nothing that this run uses."""
    if _has_containers(context.job):
        with _started_by_run(context):
            pass


@contextmanager
def stopping_all(job: PetlJob, run: Run) -> Iterator[None]:
    """Stop the containers that the run started, and the home's only after the block."""
    context, started = RunContext(job, run), set[str]()
    if not run.options.dry_run and _has_containers(job):
        with suppress(EtlError):  # the block finds out if the home is out of reach
            start_home(job, run)
            started |= _started_for_home(job, run)
            started |= _stored(context).keys()
    last = {job.home_datasource.container} if job.home_datasource else set()
    for name in started - last:
        stop(context, name)
    try:
        yield
    finally:
        for name in started & last:
            stop(context, name)


def _needs(leaf: Leaf) -> list[tuple[Datasource, str]]:
    """Return the datasources in containers, each with the job or pipeline that needs it."""
    own = [(each, leaf.id) for each in (leaf.source, leaf.target) if each]
    held = [(each, hold.pipeline) for hold in leaf.holds for each in hold.datasources]
    return [(each, job) for each, job in (*held, *own) if each.container]


@contextmanager
def running(context: PetlContext, leaf: Leaf) -> Iterator[None]:
    """Keep up the containers of the leaf's datasources, and of the pipelines around it."""
    needs = _needs(leaf)
    if context.is_dry or not (needs or _started_for_home(context.job, context.run)):
        yield
        return
    ended = {leaf.id, *(hold.pipeline for hold in leaf.holds)}  # all of them, should it fail
    try:
        with _started_by_run(context) as started:
            for datasource in dict(needs):
                if start(context, datasource):
                    started.setdefault(datasource.container, [])
            for datasource, job in needs:
                if datasource.container in started:
                    started[datasource.container] = [*{*started[datasource.container], job}]
        for datasource in dict(needs):
            wait_for(context, datasource)
        yield
        ended -= {hold.pipeline for hold in leaf.holds if hold.last_leaf != leaf.id}
    finally:
        with _started_by_run(context) as started:
            for name in list(started):
                started[name] = [job for job in started[name] if job not in ended]
                if not started[name]:
                    stop(context, name)
                    del started[name]
