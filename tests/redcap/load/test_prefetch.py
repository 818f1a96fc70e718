"""A batch's first pages are requested while the step before it is still at work."""

import threading

from airflow_redcap_etl import run
from tests.support.configs import task, write_workflow
from tests.support.loads import clinic, load, names, refused
from tests.support.redcap import Reply

IN_BATCHES = {"batch_size": 1, "settings": {"pages_per_batch": 1}}


def test_the_next_tasks_page_is_requested_early_and_only_once(redcap, study, sqlite, tmp_path):
    other, asked, early = redcap.serve(clinic(project_id=9)), threading.Event(), []
    other.save("3", {"name": "of the second project"})
    pages = []

    def note(request):
        if len(request.array("records")) > 1:
            pages.append(project := redcap.project_for(request))
            if project is other:
                asked.set()

    def before_second_task(step, share):
        if step == "b.load" and not early:
            early.append(asked.wait(30))

    redcap.hook = note
    tasks = {"a": task(study, table_prefix="a_"), "b": task(other, table_prefix="b_")}
    config = write_workflow(tmp_path / "both.ini", tasks, sqlite)
    assert run(config, on_progress=before_second_task).succeeded
    assert early == [True]
    assert [project is other for project in pages] == [False, True]
    assert names(sqlite, "b_main") != names(sqlite, "a_main")


def test_a_failure_ahead_spoils_only_its_own_batch(redcap, study, sqlite, configure):
    config = configure(study, sqlite, **IN_BATCHES)
    redcap.fail(Reply(b"", status=400), when=lambda request: request.array("records") == ["3"])
    refused(config)
    redcap.reset_counters()
    load(config, resume=True)
    assert [r.array("records") for r in redcap.requests if r.array("records")] == [["3"], ["4"]]
    assert len(names(sqlite)) == 4
