"""What Airflow loads from this package's plugin entry point."""

from typing import Any
from urllib.parse import quote

from airflow.plugins_manager import AirflowPlugin

from airflow_redcap_etl.plugin.timetable import QuartzTimetable

_PATH = "redcap-etl"  # without a leading slash, a link starts at Airflow's base URL
_ICON = (  # in a grey that shows on both themes, and on the chosen menu item
    "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24' fill='none' stroke='#8795ad' "
    "stroke-width='2.5' stroke-linecap='round'><path d='M5 20v-7M12 20V4M19 20V9'/></svg>"
)
_VIEW: Any = {"name": "Loads", "icon": f"data:image/svg+xml,{quote(_ICON)}"}


class Pages:
    """Imports the web app at its first request, since every task loads the plugins too."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_redcap_etl.plugin.routes import app

        await app(scope, receive, send)


class EtlPlugin(AirflowPlugin):
    name = "redcap_etl"
    timetables = [QuartzTimetable]  # noqa: RUF012
    fastapi_apps = [{"name": "Loads", "app": Pages(), "url_prefix": f"/{_PATH}"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        _VIEW | {"destination": "dag", "url_route": "loads", "href": f"{_PATH}/dags/{{DAG_ID}}"},
        _VIEW | {"destination": "nav", "url_route": "all-loads", "href": f"{_PATH}/"},
    ]
