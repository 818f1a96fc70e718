"""A cut that is named in the trigger form, under a real scheduler."""

from tests.exports.studies import command
from tests.support.configs import write_task
from tests.support.history import EVENTS, copy_of, trial


def test_a_triggered_run_takes_its_cut_once(airflow, redcap, postgres, tmp_path):
    study = redcap.serve(trial())
    settings = {"history": True, "retries": 0, "pages_per_batch": 1}
    config = write_task(tmp_path / "cutting.ini", study, postgres, batch_size=3, settings=settings)
    airflow.deploy(tmp_path, "cutting")

    run = airflow.trigger("cutting", {"cut": "paper1"})
    assert run.wait() == "success", run.logs()
    assert "The cut 'paper1' has 5 records" in run.logs()
    then = copy_of(config)

    study.save("1", {"age": 1}, event=EVENTS[0])
    again = airflow.trigger("cutting", {"cut": "paper1"})
    assert again.wait() == "failed"
    assert "a cut cannot be moved" in again.logs()
    assert copy_of(config) == then

    command("run", config)
    assert copy_of(config, "paper1") == then != copy_of(config)
