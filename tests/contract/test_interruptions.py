"""Whole or not at all, and once: a run is cut short at any statement, and then made up for."""

import signal
import traceback
from collections import Counter
from functools import partial

from tests.contract import faults
from tests.contract.checks import added, assert_loaded
from tests.contract.faults import REPLIES, USERS_SQL_RAN, chosen, moments_of
from tests.contract.runs import child, exit_code
from tests.contract.sites import CsvFolderSite
from tests.support.sweeps import EXHAUSTIVE, only_exhaustive


def make_up(site, before, moment, *, resume):
    """Complete the load by resuming the run or by a new one, and check the outcome."""
    assert site.is_whole(), moment
    if resume and site.can_resume():
        result = site.attempt(resume=True)
        if result.succeeded:
            assert_loaded(site, before, note=moment)
            return
        # The one excuse is a statement of which nobody can know whether it was applied.
        assert "not known whether it took effect" in result.error, (moment, result.error)
        assert max(added(site, before)) <= 1, moment
    site.run()
    assert_loaded(site, before, runs=2, note=moment)


def sweep(site, moments, trial, *, both_ways=EXHAUSTIVE):
    """Try each moment on a new version of the source. The two ways to make up for it take turns."""
    struck = 0
    for index, moment in enumerate(moments):
        for resume in (True, False) if both_ways else (index % 2 == 0,):
            site.advance()
            struck += trial(site.effects(), moment, resume)
    assert struck > len(moments) / 2, "Most of the moments never came."


def kill_trial(site, before, moment, resume):
    with child(faults.signalled_run, site.config, moment, signal.SIGKILL) as process:
        code = exit_code(process)
    assert code in (0, -signal.SIGKILL), moment
    make_up(site, before, moment, resume=resume)
    return code != 0


def test_a_kill(site, seed):
    moments = faults.before_lasting_changes(moments_of(site), site.database)
    sweep(site, chosen(moments, 2, seed), partial(kill_trial, site))


def test_a_kill_leaves_whole_files(tmp_path, sqlite, redcap, seed):
    site = CsvFolderSite("files", tmp_path, sqlite, redcap)
    site.advance()
    site.run()
    moments = moments_of(site)
    at_files = [moment for moment in moments if moment.what == faults.FILE_CHANGED]
    others = faults.before_lasting_changes(moments, sqlite)
    sweep(site, [*chosen(at_files, 3, seed), *chosen(others, 1, seed)], partial(kill_trial, site))
    assert [path for path in (site.folder / "out").iterdir() if path.is_dir()] == []


def failing_trial(site, fault, before, moment, resume):
    """With ``resume`` the step is retried, and resumed if need be. Otherwise a new run follows."""
    settings = {} if resume else {"retries": 0}
    result, struck = faults.run_with_fault(site.config, moment, fault, settings=settings)
    if result.succeeded:
        assert site.loaded() == site.expected(), moment
        assert set(added(site, before)) <= {1}, moment
    else:
        make_up(site, before, moment, resume=resume)
    return struck


def test_a_cut_connection(site, seed):
    moments = [moment for moment in moments_of(site) if moment.what not in REPLIES]
    trial = partial(failing_trial, site, lambda connection: faults.cut_connections(site.database))
    sweep(site, chosen(moments, 3, seed), trial, both_ways=False)  # neighbours leave the same


@only_exhaustive
def test_one_load_whose_connection_is_cut_at_every_statement(site):
    """Each retry gets one statement further, so this also cuts what runs only after a failure."""
    struck, seen = set(), Counter()

    def cut_if_new(moment, connection):
        stack = traceback.walk_stack(None)
        place = moment.step, *((f.f_code, line) for f, line in stack if is_ours(f.f_code))
        seen[place] += 1  # since the last cut, so that a loop is also cut in its second round
        is_new = seen[place] <= 2 and (place, seen[place]) not in struck
        if is_new and moment.step and moment.what not in REPLIES:
            struck.add((place, seen[place]))
            seen.clear()
            faults.cut_connections(site.database)

    site.advance()
    before, runs, resume = site.effects(), 1, False
    run = partial(faults.watched_run, site.config, cut_if_new, settings={"retries": 100})
    while error := run(resume=resume).error:
        assert site.is_whole(), error
        resume = site.can_resume() and "not known whether it took effect" not in error
        runs += not resume
        assert seen.total() < 5000, f"The run fails without any cut: {error}"
    assert len(struck) > 100
    assert site.loaded() == site.expected()
    assert all(1 <= count <= runs for count in added(site, before))


def is_ours(code):
    return "airflow_redcap_etl" in code.co_filename


def test_a_lost_reply(site, seed):
    moments = [moment for moment in moments_of(site) if moment.what in REPLIES]
    users = [moment for moment in moments if moment.what == USERS_SQL_RAN][-1:]
    trial = partial(failing_trial, site, partial(faults.lose_reply, site.database))
    sweep(site, list(dict.fromkeys([*users, *chosen(moments, 1, seed)])), trial)
