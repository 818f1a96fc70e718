import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from airflow_redcap_etl import runner
from airflow_redcap_etl.core.errors import BusyError, EtlError, TransientError
from airflow_redcap_etl.core.run import Message, RunOptions
from tests.cli.toy import Do, Each, Finish, Once, Start, Toy, raising, toy


def run(process, on_progress=None, **options):
    return runner.run_process(process, RunOptions(**options), None, on_progress=on_progress)


def said(result):
    return [message.text for message in result.messages]


@pytest.fixture
def naps(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken


def batched(action=lambda run: {"batch": run.batch}):
    return toy(
        Start(id="start"),
        Do(id="plan", action=lambda run: {"batches": {"a.load": 2}}),
        Each(id="a.load", planned_by="plan", action=action),
        Do(id="b.load"),
        Finish(id="finish", action=lambda run: {"rows": {"visit": 3}}),
    )


def test_steps_and_batches_run_in_order_on_shared_resources():
    closed = []
    process = batched(lambda run: run.resources.callback(closed.append, run.batch) and None)
    result = run(process)
    assert (result.succeeded, result.rows) == (True, {"visit": 3})
    assert list(result.results) == ["start", "plan", "a.load[0]", "a.load[1]", "b.load", "finish"]
    [last] = process.steps[-1].runs
    assert (last.failed, last.in_one_process, last.id) == (False, True, result.run_id)
    assert "plan" in last.results
    assert "a.load" not in last.results
    assert closed == [1, 0]


def test_progress_spans_the_batches():
    shares = []
    run(batched(lambda run: run.progress(1, 2)), lambda *share: shares.append(share))
    assert [share for step, share in shares if step == "a.load"] == [0, 0.25, 0.5, 0.75]


def test_a_dry_run_takes_all_batches_at_once():
    assert run(batched(), dry_run=True).results["a.load"] == {"batch": None}


def test_only_keeps_the_steps_that_a_run_needs():
    assert list(run(batched(), only=("b.*",)).results) == ["start", "b.load", "finish"]
    assert list(run(batched(), only=("a",)).results)[:3] == ["start", "plan", "a.load[0]"]
    with pytest.raises(runner.OptionError, match="No step matches 'c'"):
        run(batched(), only=("a", "c"))


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (raising(EtlError("No rights.")), "No rights."),
        (raising(ValueError("a patient's name")), "Unexpected ValueError."),
        (raising(KeyboardInterrupt()), "The run was interrupted."),
        (lambda run: signal.raise_signal(signal.SIGTERM), "The run was interrupted."),
    ],
)
def test_after_any_failure_only_the_final_step_runs(action, error):
    before = signal.getsignal(signal.SIGTERM)
    process = toy(Do(id="a", action=action), Do(id="b"), Finish(id="finish"))
    result = run(process)
    assert (result.succeeded, result.error, said(result)) == (False, error, [error])
    assert [[run.failed for run in step.runs] for step in process.steps] == [[False], [], [True]]
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_failing_final_step_does_not_hide_the_cause():
    first, last = raising(EtlError("First.")), raising(EtlError("Last."))
    result = run(toy(Do(id="a", action=first), Finish(id="finish", action=last)))
    assert (result.error, said(result)) == ("First.", ["First.", "Last."])


def test_an_error_that_a_step_logged_is_not_repeated():
    def action(run):
        run.log(Message("No rights.", "error", task="visits"))
        raise EtlError("No rights.")

    assert said(run(toy(Do(id="a", action=action)))) == ["No rights."]


@pytest.mark.parametrize(
    ("kind", "failures", "attempts", "error"),
    [(Do, 2, 3, None), (Do, 3, 3, "Down."), (Once, 1, 1, "Down.")],
)
def test_transient_errors_are_retried(naps, kind, failures, attempts, error):
    step = kind(id="a", action=raising(*[TransientError("Down.")] * failures))
    assert run(toy(step, retries=2)).error == error
    assert len(step.runs) == attempts
    assert naps == [0.5, 1][: attempts - 1]


def test_waiting_uses_no_retry_and_is_said_once(naps):
    result = run(toy(Start(id="a", action=raising(*[BusyError("Busy.")] * 3)), retries=0))
    assert (result.succeeded, said(result), naps) == (True, ["Waiting: Busy."], [1, 1, 1])


def test_resume():
    class Unfinished(Toy):
        def unfinished_run(self, run):
            return "earlier"

    step = Do(id="a")
    with pytest.raises(EtlError, match="no unfinished run"):
        run(toy(step), resume=True)
    run(toy(step, kind=Unfinished), resume=True)
    assert [run.id for run in step.runs] == ["earlier"]


def test_a_step_is_stopped_at_its_timeout():
    step = Do(id="a", action=lambda run: time.sleep(30))
    assert "'a' took longer" in run(toy(step, timeout=timedelta(milliseconds=20))).error


def test_off_the_main_thread_a_step_is_stopped_when_it_reports_progress():
    step = Do(id="a", action=lambda run: time.sleep(0.03) or run.progress(1, 2))
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run, toy(step, timeout=timedelta(milliseconds=20))).result()
    assert "'a' took longer" in result.error
