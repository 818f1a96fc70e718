"""What can be said about a process from its files alone."""

from dataclasses import dataclass, field

from airflow_redcap_etl.core.connections import Address, RedcapEndpoint


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a DAG's documentation and lineage show of a process. It holds no secrets."""

    sources: tuple[str, ...] = ()  # such as str(address), a URL or a folder
    destinations: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()  # those known before a run


@dataclass(frozen=True, kw_only=True)
class InlineSecret:
    """A token or password written in a config, and the override that takes it out of use."""

    holds: Address | RedcapEndpoint = field(repr=False)
    override: str  # the key under ``overrides`` that takes ``airflow://<conn_id>``
    also: dict[str, str] = field(default_factory=dict)  # further overrides that go with it
