"""What Airflow learns about this package from its entry point. Read at every start-up."""

from typing import Any

_CONNECTION_TYPE = {
    "connection-type": "redcap",
    "hook-class-name": "airflow_redcap_etl.hooks.redcap.RedcapHook",
    "hook-name": "REDCap",
    "conn-fields": {
        "ssl_verify": {
            "label": "Verify the server's certificate",
            "schema": {"type": ["boolean", "null"], "default": True},
        },
        "ca_cert_file": {
            "label": "CA file",
            "description": "A PEM file on the workers, if a private authority signed the server.",
            "schema": {"type": ["string", "null"]},
        },
    },
    "ui-field-behaviour": {
        "hidden-fields": ["login", "port", "schema"],
        "relabeling": {"host": "API URL", "password": "API token"},
        "placeholders": {"host": "https://redcap.example.org/api/"},
    },
}

_CONFIG = {
    "description": "Options of the airflow-redcap-etl provider.",
    "options": {
        "wait_interval": {
            "description": "Seconds between tries of a run that waits for another to finish. "
            "Airflow fails a try that falls due before the scheduler has seen the last one end, "
            "so keep this well above the time of a scheduler loop.",
            "version_added": "0.1.0",
            "type": "float",
            "example": None,
            "default": "20",
        }
    },
}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-redcap-etl",
        "name": "REDCap ETL",
        "description": "Runs health-data ETL config files unchanged, as DAGs.",
        "connection-types": [_CONNECTION_TYPE],
        "config": {"redcap_etl": _CONFIG},
    }
