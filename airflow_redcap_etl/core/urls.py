"""Database URLs in SQLAlchemy's and JDBC's spellings, and ``airflow://`` names."""

import os
import re
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME, Address
from airflow_redcap_etl.core.errors import EtlError

DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306, "sqlserver": 1433}
_KINDS = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
    "mssql": "sqlserver",
    "sqlite": "sqlite",
    "csv": "csv",
    "parquet": "parquet",
}
_SCHEME = re.compile(r"(?P<scheme>\w+)(?:\+\w+)?://(?P<rest>.*)", re.DOTALL)
# Unlike urlsplit, SQLAlchemy lets a password hold a plain '/', '?' or '#'.
_SERVER = re.compile(
    r"(?:(?P<user>[^:/]*)(?::(?P<password>[^@]*))?@)?"
    r"(?:\[(?P<ipv6>[^/?\]]+)\]|(?P<host>[^/:?@]*))(?::(?P<port>[^/?@]*))?"
    r"/(?P<database>[^?@]+)(?:\?(?P<query>.*))?"
)
_JDBC = re.compile(
    r"(?is)(?P<scheme>mysql|mariadb|postgresql|sqlserver)://"
    r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[\w.-]*))(?P<instance>\\[\w$]+)?"
    r"(?P<comma_port>,\d+)?(?::(?P<port>[^/?;,]*))?"
    r"(?:/(?P<database>[^?;]*))?(?:\?(?P<query>.*)|(?P<properties>;.*))?"
)
_PROPERTY = re.compile(r";\s*([^=;]+?)\s*=\s*(?:\{((?:[^}]|\}\})*)\}|([^;]*))")
_MYSQL_MODES = {
    **{mode: mode.upper() for mode in ("disabled", "preferred", "required")},
    **{mode: mode.upper() for mode in ("verify_ca", "verify_identity")},
    "disable": "DISABLED",  # MariaDB's driver has its own words
    "trust": "REQUIRED",
    "verify-ca": "VERIFY_CA",
    "verify-full": "VERIFY_IDENTITY",
}
_SQLSERVER_ENCRYPTION = {
    **dict.fromkeys(("false", "no", "optional"), ""),
    **dict.fromkeys(("true", "yes", "mandatory"), "require"),
    "strict": "strict",
}
# Each would otherwise be taken for a relative path, and make a local folder of an odd name.
_NOT_LOCAL = {
    r"[A-Za-z]:[/\\]|\\\\": "a Windows path",
    r".*://|[^/]*:[/\\]|//[^/]|:|[\w.-]+@[\w.-]+:"
    r"|(?:file|s3[an]?|gc?s|az|abfss?|wasbs?|hdfs|dbfs|s?ftps?|https?|smb|arn|jdbc):": "an address",
    r"~[\w.-]*(?:/|$)|\$[{A-Za-z_]|%\w+%": "a path with a '~' or a variable that nothing expands",
}
_CERTIFICATE_FILES = {"ca_file", "servercertificate", "serversslcert"}
_CERTIFICATE_FILES |= {"sslrootcert", "sslcert", "sslkey"}
_JAVA_STORES = ("truststore", "trustcertificatekeystoreurl", "clientcertificatekeystoreurl")


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None or text.lower().startswith("jdbc:")


def connection_id(text: str) -> str:
    """Return the id in ``airflow://<conn_id>``."""
    name = text.removeprefix(AIRFLOW_SCHEME)
    if not re.fullmatch(r"[\w.#!()/\\-]+", name):
        raise EtlError("This is not a connection's id.", "Write airflow://<conn_id>.")
    return name


def _parse_port(text: str, kind: str) -> int:
    """Return the port in full, so that two spellings of one server compare equal."""
    if not text:
        return DEFAULT_PORTS[kind]
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < 2**16:
        raise EtlError("The port is not a number from 1 to 65535.", "Check the parts' order.")
    return int(text)


def host_and_port(host: str, port: str, kind: str) -> tuple[str, int | None]:
    """Return where a server listens. Only a named instance of SQL Server may lack a port."""
    if kind != "sqlserver":
        return host, _parse_port(port, kind)
    host, _, own_port = map(str.strip, host.removeprefix("tcp:").partition(","))
    if own_port and port and _parse_port(port, kind) not in (1433, _parse_port(own_port, kind)):
        raise EtlError("The server is given two different ports.", "Remove one of them.")
    if "\\" in host and not (own_port or port):
        return host, None  # the driver asks the server's Browser service for it
    # As in Microsoft's drivers, a port makes the instance's name needless.
    return host.partition("\\")[0], _parse_port(own_port or port, kind)


def local_path(text: str) -> str:
    """Return the text if it is a path on this machine. Errors never quote it: it may hold a key."""
    for pattern, what in _NOT_LOCAL.items():
        if re.match(pattern, text.lstrip(" \t'\""), re.IGNORECASE):
            raise EtlError(
                f"This is {what}, and only a file or folder on this machine can be used here.",
                "Give its full path. Mount remote storage first, or copy the files afterwards.",
            )
    return text


def file_address(kind: str, path: str, base: Path) -> Address:
    if not path or path == ":memory:":
        raise EtlError("The destination has no path.", "Name a SQLite file or a folder.")
    if "\0" in path:
        raise EtlError("The path holds a NUL.", "In a URL, write a '%' as %25.")
    return Address(kind=kind, database=os.path.realpath(base / local_path(path)))


def parse_database_url(text: str, base: Path) -> Address:
    """Parse a URL, whose paths start at ``base``. Errors never quote it: it holds a password."""
    if text.startswith(AIRFLOW_SCHEME):
        return Address(kind="airflow", database=connection_id(text))
    if text.lower().startswith("jdbc:"):
        return _parse_jdbc(text[len("jdbc:") :].strip(), base)
    url = _SCHEME.fullmatch(text)
    kind = url and _KINDS.get(url["scheme"].lower())
    if not url or not kind:
        schemes = ", ".join(f"{scheme}://" for scheme in _KINDS)
        fix = f"Start it with {schemes} or airflow://. The file a.db is written sqlite:///a.db."
        raise EtlError("This is not a known kind of URL.", fix)
    if kind not in DEFAULT_PORTS:
        if kind != "sqlite" and "+" in text.partition(":")[0]:  # as in parquet+s3://
            raise EtlError("Files are written only on this machine.", f"Write {kind}:///folder.")
        if url["rest"][:1] not in ("/", ""):
            raise EtlError(
                "A file's URL has no host.", f"Write {kind}:///relative or {kind}:////absolute."
            )
        return file_address(kind, unquote(url["rest"][1:].partition("?")[0]), base)
    server = _SERVER.fullmatch(url["rest"])
    if not server:
        raise EtlError(
            "The URL is not of the form scheme://user:password@host:port/database.",
            "Name the database, and write an '@' in the password as %40.",
        )
    host, port = host_and_port(server["ipv6"] or server["host"], server["port"] or "", kind)
    options = parse_qsl(server["query"] or "")
    if kind == "sqlserver":
        options = _chosen(_sqlserver_options(_by_lower_name(options, base)))
    schema = ""
    if kind == "postgresql":  # whose driver has no such option
        schema = dict(options).get("schema", "")
        options = [(name, value) for name, value in options if name != "schema"]
    return Address(
        kind=kind,
        schema=schema,
        database=unquote(server["database"]),
        host=host,
        port=port,
        user=unquote(server["user"] or ""),
        password=unquote(server["password"] or ""),
        options=tuple(options),
    )


def without_secrets(url: str) -> str:
    """Return a URL that is safe to show: it has no login, query or session."""
    return re.sub(r"(?s)(?<=://)(?:[^/?#]*:(?!\d+[/?#]).*|[^/?#]*)@|[?#;].*", "", url)


def _parse_jdbc(text: str, base: Path) -> Address:
    """Parse a JDBC URL. Options that only tune a Java driver are dropped, but never TLS's."""
    if text.lower().startswith("sqlite:"):
        return file_address("sqlite", text[len("sqlite:") :].partition("?")[0], base)
    url = _JDBC.fullmatch(text)
    if not url or (url["comma_port"] and url["scheme"].lower() != "sqlserver"):
        raise EtlError(
            "This is not a JDBC URL of one MySQL, MariaDB, PostgreSQL, SQL Server or SQLite"
            " database.",
            "Write it like jdbc:mysql://host:3306/database.",
        )
    kind = _KINDS.get(url["scheme"].lower(), "sqlserver")
    properties = _PROPERTY.findall(url["properties"] or "")
    pairs = [(key, braced.replace("}}", "}") or plain.strip()) for key, braced, plain in properties]
    given = _by_lower_name(pairs + parse_qsl(url["query"] or ""), base)
    instance = url["instance"] or ("instancename" in given and "\\" + given["instancename"]) or ""
    server = url["ipv6"] or url["host"] or given.get("servername", "localhost")
    host, port = host_and_port(
        server + instance + (url["comma_port"] or ""),
        url["port"] or given.get("portnumber") or given.get("port", ""),
        kind,
    )
    return Address(
        kind=kind,
        database=unquote(url["database"] or "")
        or given.get("databasename", given.get("database", "")),
        host=host,
        port=port,
        user=given.get("user", ""),
        password=given.get("password", ""),
        schema=given.get("currentschema", "").partition(",")[0],
        options=tuple(_chosen(_JDBC_OPTIONS[kind](given))),
    )


def _by_lower_name(pairs: list[tuple[str, str]], base: Path) -> dict[str, str]:
    """Return a URL's options, with the full path of each certificate file."""
    given = {key.lower(): value for key, value in pairs}
    if any(store in given for store in _JAVA_STORES):
        raise EtlError(
            "A Java key store cannot be read.",
            "Export its certificates as PEM, and name the file in serverSslCert (MySQL,"
            " SQL Server) or sslrootcert (PostgreSQL).",
        )
    for key in given.keys() & _CERTIFICATE_FILES:
        given[key] = given[key] if given[key] == "system" else str(base / given[key])
    return given


def _chosen(options: dict[str, str]) -> list[tuple[str, str]]:
    return [(key, value) for key, value in options.items() if value]


def _is_on(given: dict[str, str], key: str) -> bool:
    return given.get(key, "").lower() in ("true", "yes")


def _mysql_options(given: dict[str, str]) -> dict[str, str]:
    if "sslmode" in given:
        if not (mode := _MYSQL_MODES.get(given["sslmode"].lower(), "")):
            raise EtlError(
                "The URL's sslMode is unknown.", f"Use one of {', '.join(_MYSQL_MODES)}."
            )
    elif given.get("usessl", "").lower() in ("false", "no"):
        mode = "DISABLED"
    elif _is_on(given, "verifyservercertificate") or "serversslcert" in given:
        mode = "VERIFY_CA"
    else:
        mode = "REQUIRED" if _is_on(given, "usessl") or _is_on(given, "requiressl") else ""
    are_null = given.get("zerodatetimebehavior", "").lower().replace("_", "") == "converttonull"
    return {
        "ssl_mode": mode,
        "ssl_ca": given.get("serversslcert", ""),
        "session_variables": re.sub(r";(?=\s*[@\w.]+\s*=)", ",", given.get("sessionvariables", "")),
        "zero_dates": "null" if are_null else "",
    }


def _postgres_options(given: dict[str, str]) -> dict[str, str]:
    kept = ("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "options")
    options = {key: given.get(key, "") for key in kept}
    if _is_on(given, "ssl") and not options["sslmode"]:
        is_trusting = given.get("sslfactory", "").endswith("NonValidatingFactory")
        options["sslmode"] = "require" if is_trusting else "verify-full"
    return options


def _sqlserver_options(given: dict[str, str]) -> dict[str, str]:
    """Return ``encryption`` and ``ca_file``, from those or from JDBC's and ODBC's options."""
    method = given.get("authentication", "notspecified").lower()
    is_integrated = _is_on(given, "integratedsecurity") or _is_on(given, "trusted_connection")
    if is_integrated or "accesstoken" in given or method not in ("notspecified", "sqlpassword"):
        raise EtlError(
            "Windows and Microsoft Entra logins (integratedSecurity, authentication, accessToken)"
            " are not supported.",
            "Remove that option, and give the user and password of a SQL Server login.",
        )
    # Microsoft's drivers encrypt by default once a way to log in is named.
    encrypt = given.get("encrypt", "true" if method == "sqlpassword" else "false").lower()
    if (encryption := _SQLSERVER_ENCRYPTION.get(encrypt)) is None:
        fix = f"Use one of {', '.join(_SQLSERVER_ENCRYPTION)}."
        raise EtlError("The URL's encrypt option is unknown.", fix)
    ca_file = given.get("ca_file", "")
    if encryption == "strict" or (encryption and not _is_on(given, "trustservercertificate")):
        ca_file = ca_file or given.get("serversslcert") or given.get("servercertificate", "system")
    return {"encryption": encryption or given.get("encryption", ""), "ca_file": ca_file}


def sqlserver_tls(address: Address) -> dict[str, str]:
    """Return ``encryption`` and ``ca_file``, as strict as the URL or the config asks."""
    options, tls = dict(address.options), address.tls
    encryption, ca_file = options.get("encryption", ""), options.get("ca_file", "")
    if encryption not in ("", "default", "off", "request", "require", "strict"):
        fix = "Use off, request, require or strict."
        raise EtlError(f"The encryption option of {address} is unknown.", fix)
    if tls.verify or encryption == "strict":
        ca_file = str(tls.ca_file or ca_file or "system")
    if (tls.required or ca_file) and encryption != "strict":
        encryption = "require"
    return dict(_chosen({"encryption": encryption, "ca_file": ca_file}))


_JDBC_OPTIONS = {
    "mysql": _mysql_options,
    "postgresql": _postgres_options,
    "sqlserver": _sqlserver_options,
}
