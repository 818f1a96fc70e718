"""The largest tree we know of, in a browser. Screenshots are left in the test's folder."""

from playwright.sync_api import expect

from tests.airflow_side.test_ui import page  # noqa: F401
from tests.support.sweeps import only_exhaustive

DAG_ID = "refresh-zl-warehouse"


@only_exhaustive
def test_the_production_tree_opens(airflow, page, shared, tmp_path):  # noqa: F811
    airflow.deploy(shared / "corpus" / "petl" / "zl-etl", DAG_ID)  # paused, so it never runs
    page.set_viewport_size({"width": 3200, "height": 1400})  # only nodes in view are drawn
    page.goto(f"{airflow.url}/dags/{DAG_ID}")
    page.get_by_text("refreshing_openmrs_data_for_all_sites").first.wait_for()
    expect(page.get_by_text("0 0 22 ? * *").first).to_be_visible()
    page.get_by_role("button", name="Expand").first.click()
    expect(page.get_by_text("all_lab_orders").first).to_be_visible()
    page.screenshot(path=tmp_path / "grid.png")

    page.get_by_role("button", name="Collapse").first.click()
    page.get_by_role("button", name="Graph").first.click()
    page.locator(".react-flow__node").get_by_text("11 Tasks").dispatch_event("click")
    page.locator(".react-flow__controls-fitview").click()
    expect(page.locator(".react-flow__node").get_by_text("cange").first).to_be_attached()
    page.screenshot(path=tmp_path / "graph.png")
    assert page.faults == []
