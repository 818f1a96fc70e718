"""Under a real scheduler, no format leaves a secret or a value in Airflow, well or failing."""

from tests.airflow_side.harness import connection_to
from tests.epts import helpers as epts
from tests.support.sweeps import only_exhaustive
from tests.trust.sites import FORMATS, MARKER, NAMES, Site, add_people, least_rights, markers_in

LEAKY_SQL = f"""DO $$ BEGIN RAISE WARNING '%', (SELECT MIN(name) FROM person); END $$;
    SELECT name::int FROM person WHERE name <> '{MARKER}'"""


@only_exhaustive
def test_no_marker_reaches_airflow(airflow, redcap, new_database, webhook, tmp_path):
    with least_rights(add_people(admin := new_database("postgresql"))) as database:
        url = airflow.add_connection("people", **connection_to(database))
        item = epts.item("person", [{"tableName": "shown", "dstType": "console"}])
        epts.write(
            tmp_path / "console.json", database, None, item, srcConnInfo={"connectionURI": url}
        )
        for format in FORMATS:
            settings = {"dag_id": f"leaky_{format}", "enabled": True}
            settings |= {"notify": [f"{webhook.url}/{MARKER}"]}
            site = Site(tmp_path / format, database, redcap, sql=LEAKY_SQL, settings=settings)
            site.write(format)
        airflow.deploy(tmp_path, "console", *(f"leaky_{format}" for format in FORMATS))
        console = airflow.trigger("console")
        for format in FORMATS:
            run = airflow.trigger(f"leaky_{format}")
            assert run.wait() == ("success" if format == "radar" else "failed"), run.logs()
            assert format == "radar" or "SQLSTATE 22P02" in run.logs()
            assert airflow.trigger(run.dag_id, {"dry_run": True}).wait() == "success"
            admin.execute("DROP TABLE IF EXISTS copy", "DELETE FROM _etl_tables")
        assert console.wait() == "success", console.logs()
        paths = ["/", *(f"/dags/leaky_{format}" for format in FORMATS)]
        pages = [airflow.http.get(f"/redcap-etl{path}").raise_for_status().text for path in paths]
        assert "22P02" in pages[1]
        assert webhook.posts
        posts = [body for _, body in webhook.posts]
        assert not markers_in([airflow.everything_stored(), pages, posts, admin.table("_etl_runs")])
    assert NAMES[0] in (tmp_path / "data/site/shown.tsv").read_text()
