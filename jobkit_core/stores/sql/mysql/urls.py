"""What a MySQL URL asks of PyMySQL, in whichever driver's spelling."""

import inspect
import ssl
from typing import Any

import pymysql
from sqlalchemy import URL
from sqlalchemy.dialects.mysql.pymysql import MySQLDialect_pymysql
from sqlalchemy.util import asbool

from jobkit_core.model.errors import ConfigurationError

_JOBKITS_OWN = (
    *("charset", "collation", "use_unicode", "autocommit", "sql_mode", "read_timeout", "write_timeout"),
    *("compress", "conv", "cursorclass", "defer_connect", "max_allowed_packet", "named_pipe"),
)
_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
# The mode that a switch stands for when it is off, and when it is on. The last that is given decides.
_SWITCHES = {
    "ssl": ("DISABLED", "VERIFY_IDENTITY"),
    "ssl_verify_cert": ("REQUIRED", "VERIFY_CA"),
    "ssl_check_hostname": ("VERIFY_CA", "VERIFY_IDENTITY"),
    "ssl_verify_identity": (None, "VERIFY_IDENTITY"),
    "ssl_disabled": (None, "DISABLED"),
}
_FILES = ("ssl_ca", "ssl_capath", "ssl_cert", "ssl_key", "ssl_key_password", "ssl_cipher")


def connection_parameters(url: URL) -> dict[str, Any]:
    options = {name.lower().replace("-", "_"): values[-1] for name, values in url.normalized_query.items()}
    tls = {name: options.pop(name) for name in (*_SWITCHES, *_FILES, "ssl_mode", "sslmode") if name in options}
    others = url.set(query=options).difference_update_query(_JOBKITS_OWN)
    try:
        given = {**MySQLDialect_pymysql(dbapi=pymysql).create_connect_args(others)[1], **_tls_parameters(tls)}
    except ValueError as error:
        raise ConfigurationError(f"The setting url has a bad option: {error}") from None
    except OSError as error:
        raise ConfigurationError(f"The setting url names a TLS file that cannot be used: {error}") from None
    if unknown := sorted(set(given) - set(inspect.signature(pymysql.Connection).parameters)):
        raise ConfigurationError(f"The setting url has the option {unknown[0]!r}, which PyMySQL lacks. Remove it.")
    # PyMySQL would encode a password as Latin-1, and servers take it as UTF-8.
    return {**given, "password": given.get("password", "").encode()}


def _tls_parameters(options: dict[str, str]) -> dict[str, Any]:
    """Passed on as they are, "false" would count as true, and a name would be checked only beside `ssl_ca`."""
    mode = _tls_mode(options)
    if mode in ("DISABLED", "PREFERRED"):
        return {"ssl_disabled": mode == "DISABLED"}
    context = ssl.create_default_context(cafile=options.get("ssl_ca"), capath=options.get("ssl_capath"))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL makes for itself fail it
    context.check_hostname = mode == "VERIFY_IDENTITY"
    if mode == "REQUIRED" and not {"ssl_ca", "ssl_capath"} & set(options):
        context.verify_mode = ssl.CERT_NONE
    if "ssl_cert" in options:
        context.load_cert_chain(options["ssl_cert"], options.get("ssl_key"), options.get("ssl_key_password"))
    if "ssl_cipher" in options:
        context.set_ciphers(options["ssl_cipher"])
    return {"ssl": context}


def _tls_mode(options: dict[str, str]) -> str:
    if named := options.get("ssl_mode") or options.get("sslmode"):
        if (mode := named.upper().replace("-", "_")) not in _MODES:
            raise ValueError(f"ssl_mode must be one of {', '.join(_MODES)}.")
        return mode
    mode = "REQUIRED" if "ssl_cert" in options else "PREFERRED"
    if {"ssl_ca", "ssl_capath"} & set(options):
        mode = "VERIFY_IDENTITY"
    for name, modes in _SWITCHES.items():
        if name in options:
            mode = modes[asbool(options[name])] or mode
    return mode
