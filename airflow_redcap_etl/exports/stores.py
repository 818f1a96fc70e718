"""Opens the place that an export names, with an object store's login if it needs one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow_redcap_etl.core.connections import Connections
from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.export_settings import ExportSettings
from airflow_redcap_etl.core.urls import connection_id, is_url
from airflow_redcap_etl.exports.file_formats import FileFormat, format_of
from airflow_redcap_etl.exports.target import Folder, StoreFolder, Target

_DRIVERS = {"s3": "'airflow-redcap-etl[s3]'", "gs": "gcsfs", "gc": "gcsfs"}
_STORE_LIBRARIES = (
    "botocore",
    "aiobotocore",
    "aiohttp",
    "gcsfs",
    "azure",
    "deltalake",
    "_internal",
)


def open_target(settings: ExportSettings, format: FileFormat, connections: Connections) -> Target:
    place, file = settings.to.url_or_path().rstrip("/"), ""
    if format.holds_all_tables and format_of(place):
        place, _, file = place.rpartition("/")
    if not is_url(place):
        return Target(Folder(place or "/"), file)
    import fsspec  # type: ignore[import-untyped]

    options, delta_options = _login(place, settings.connection, connections)
    try:
        files, _ = fsspec.url_to_fs(
            place, skip_instance_cache=True, use_listings_cache=False, **options
        )
    except ImportError:
        fix = f"Install it with: pip install {_DRIVERS.get(place[:2], 'adlfs')}"
        raise EtlError(f"{place} needs a driver that is not installed.", fix) from None
    return Target(StoreFolder(place, files, delta_options), file)


def _login(
    url: str, connection: str | None, connections: Connections
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the options of fsspec and of the Delta library. Both also read the environment."""
    if not connection:
        return {}, {}
    found = connections.service(connection_id(connection), ("aws", "generic"))
    extra = found.extra
    if not url.startswith("s3"):
        return extra.get("fsspec", {}), extra.get("delta", {})
    if extra.get("role_arn"):
        cause = f"{connection} names a role to assume, which exports cannot do."
        raise EtlError(cause, "Give it an access key, or give the role to the worker.")
    key = found.user or extra.get("aws_access_key_id")
    secret = found.password or extra.get("aws_secret_access_key")
    token, endpoint, region = map(extra.get, ("aws_session_token", "endpoint_url", "region_name"))
    options = {"key": key, "secret": secret, "token": token, "endpoint_url": endpoint}
    delta_options = {
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_SESSION_TOKEN": token,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": region,
        "AWS_ALLOW_HTTP": "true" * str(endpoint).startswith("http://"),
    }
    return (
        {name: value for name, value in options.items() if value}
        | {"client_kwargs": {"region_name": region} if region else {}},
        {name: value for name, value in delta_options.items() if value},
    )


@contextmanager
def explaining_failures(target: Target) -> Iterator[None]:
    """Turn a disk's or a store's error into ours, since its own text may quote data or a login."""
    try:
        yield
    except PermissionError as error:
        cause = f"{target} cannot be written: {str(error.strerror or error).rstrip('.')}."
        raise EtlError(cause, "Check the rights, or the store's login.") from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        cause = f"{target} cannot be written, as a file is where a folder must be, or the reverse."
        raise EtlError(cause, "Export to another place.") from None
    except OSError as error:
        reason = str(error.strerror or error).splitlines()[0].rstrip(".")
        raise TransientError(f"{target} cannot be written: {reason}.") from None
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in _STORE_LIBRARIES:
            raise
        cause = f"{target} cannot be written: {type(error).__name__}."
        raise TransientError(cause, "Check the store's address and login.") from None
