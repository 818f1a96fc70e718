"""Airflow's web UI, in a real browser, and who may see our pages in it."""

import os
import shutil
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.airflow_side.harness import eventually
from tests.support.configs import write_task
from tests.support.projects import field, project

QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"
AGE = field("age", form="visit", validation="integer", limits=(0, 120))
PATIENCE_MS = 60_000


@pytest.fixture
def page(airflow):
    """Logged in. ``page.faults`` are script errors, policy breaches and requests to other hosts."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "chromium is not installed"
        )
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET.split())
        context = browser.new_context(
            viewport={"width": 1440, "height": 1000}, timezone_id="UTC", reduced_motion="reduce"
        )
        # Airflow's login form and home page would each take seconds to draw.
        login = {"name": "_token", "value": airflow.log_in(), "httpOnly": True}
        context.add_cookies([login | {"url": f"{airflow.url}/"}])
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        faults = page.faults = []
        own = (airflow.url, "blob:")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda it: it.url.startswith(own) or faults.append(it.url))
        yield page


def add_redcap_connection(page, name, study):
    page.get_by_role("button", name="Add Connection").click()
    form = page.get_by_role("dialog")
    form.locator("input[name=connection_id]").fill(name)
    form.get_by_role("combobox").fill("redcap")
    page.get_by_role("option", name="REDCap").click()
    form.get_by_label("API URL").fill(study.url)
    form.get_by_label("API token").fill(study.token)
    form.get_by_role("button", name="Save").click()
    expect(form).to_be_hidden()


def trigger_full_load(page):
    page.get_by_test_id("trigger-dag-button").click()
    form = page.get_by_role("dialog")
    form.locator("label:has(input[name=element_full])").click()
    form.get_by_role("button", name="Trigger", exact=True).click()
    expect(form).to_be_hidden()


def start_backfill(page, day):
    page.get_by_test_id("trigger-dag-button").click()
    form = page.get_by_role("dialog")
    form.get_by_text("Backfill", exact=True).click()
    for time in ("00:00", "12:00"):
        form.get_by_text("Select date and time").first.click()
        page.locator("input[placeholder='YYYY/MM/DD']:visible").fill(f"{day:%Y/%m/%d}")
        page.locator("input[placeholder='HH:mm']:visible").fill(time)
        form.get_by_text("Date Range").click()
        expect(page.locator("input[placeholder='HH:mm']:visible")).to_have_count(0)
    form.get_by_role("button", name="Run Backfill").click()
    expect(form).to_be_hidden()


def test_from_a_new_connection_to_the_loads_tab(airflow, page, redcap, sqlite, tmp_path):
    records = [{"record_id": f"PATIENT-{n}", "age": age} for n, age in enumerate((7, 8, "PRIVATE"))]
    study = redcap.serve(project(AGE, repeating_forms=["visit"], records=records))
    settings = {"schedule": "@daily", "incremental": True, "redcap_timezone": "UTC"}
    by_name = {"redcap_api_url": "airflow://clicked", "transform_rules_source": 3}
    write_task(tmp_path / "clicked.ini", None, sqlite, settings=settings, **by_name)
    airflow.deploy(tmp_path, "clicked")

    def ended(run_type):
        page.goto("about:blank")  # an open page would keep the server busy
        [run] = eventually(lambda: airflow.runs("clicked", run_type), f"a {run_type} run", 60)
        assert run.wait() == "success", run.logs()
        return run

    page.goto(f"{airflow.url}/connections")
    add_redcap_connection(page, "clicked", study)
    page.goto(f"{airflow.url}/dags/clicked")
    trigger_full_load(page)  # which unpauses the DAG
    ended("scheduled")
    manual = ended("manual")
    assert airflow.api("GET", manual.path)["conf"]["full"] is True

    day = (datetime.now(UTC) - timedelta(days=5)).date()
    study.save("PATIENT-0", {"age": 9}, at=f"{day} 12:00")
    page.goto(f"{airflow.url}/dags/clicked")
    start_backfill(page, day)
    ended("backfill")
    assert sqlite.rows("SELECT age FROM visit ORDER BY record_id") == [(9,), (8,), (None,)]

    page.goto(f"{airflow.url}/plugin/all-loads")
    expect(page.get_by_role("link", name="Loads")).to_be_visible()
    frame = page.frame_locator("iframe[title=Loads]")
    expect(frame.get_by_role("row", name="clicked")).to_contain_text("Up to date")
    frame.get_by_role("link", name="clicked").click()
    expect(page).to_have_url(f"{airflow.url}/dags/clicked/plugin/loads")

    expect(frame.locator(".family > .table")).to_contain_text("main 3 rows")
    expect(frame.locator(".family li")).to_contain_text("visit 3 rows")
    expect(frame.get_by_role("row", name="visit age").get_by_role("cell").last).to_have_text("1")
    runs = frame.get_by_role("row").filter(has_text="Loaded")
    expect(runs.locator("td[data-label=Trigger]")).to_have_count(3)
    expect(runs.first).to_contain_text("backfill")
    expect(frame.locator("rect")).to_have_count(6)
    html = frame.locator("html").inner_html()
    assert [text for text in ("PATIENT-", "PRIVATE", study.token) if text in html] == []

    # Airflow's choice of theme counts, not the system's.
    expect(frame.locator("html")).to_have_css("color-scheme", "light")
    page.evaluate("localStorage.setItem('theme', 'dark')")
    page.reload()
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")
    assert page.faults == []


def test_the_pages_need_a_login_and_every_right_that_they_draw_on(
    airflow, redcap, sqlite, tmp_path
):
    withheld = [f"ward_no_{part}" for part in ("dag", "run", "task_instance", "xcom")]
    study = redcap.serve(project(AGE))
    for name in ("ward_open", *withheld):
        write_task(tmp_path / f"{name}.ini", study, sqlite)
    airflow.deploy(tmp_path, "ward_open", *withheld)
    airflow.add_dag_file("from airflow.sdk import DAG\ndag = DAG('not_ours')", "not_ours")
    tokens = {user: airflow.log_in(user) for user in ("admin", "guest")} | {"expired": "nonsense"}

    def get(path, user=None):
        headers = {"Authorization": f"Bearer {tokens[user]}"} if user else {}
        return httpx.get(f"{airflow.url}/redcap-etl{path}", headers=headers, trust_env=False)

    for path in ("/", "/dags/ward_open", "/dags/no_such_dag"):
        anonymous, expired = get(path), get(path, "expired")
        assert (anonymous.status_code, expired.is_client_error) == (401, True)
        assert "Log in to Airflow" in anonymous.text
        assert "ward_" not in anonymous.text + expired.text

    for name in withheld:
        refused, allowed = get(f"/dags/{name}", "guest"), get(f"/dags/{name}", "admin")
        assert (refused.status_code, allowed.status_code) == (403, 200)
        assert "You need the right" in refused.text
        assert ("Paused" in refused.text, "Paused" in allowed.text) == (False, True)
    assert "Paused" in get("/dags/ward_open", "guest").text

    of_guest, of_admin = get("/", "guest"), get("/", "admin")
    assert "ward_open" in of_guest.text
    assert [name for name in withheld if name in of_guest.text] == []
    assert [name for name in withheld if name in of_admin.text] == withheld
    assert "not_ours" not in of_admin.text
    assert "runs no ETL config" in get("/dags/not_ours", "admin").text
    assert of_admin.headers["Content-Security-Policy"].startswith("default-src 'none';")
