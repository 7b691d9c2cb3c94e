"""Connections through any of SQLAlchemy's dialects, and what their errors mean."""

import math

from sqlalchemy import URL, Connection, Engine
from sqlalchemy.exc import DBAPIError, IntegrityError, InterfaceError, NoSuchModuleError, OperationalError

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.stores import advice
from jobkit_core.stores.retries import Fault
from jobkit_core.stores.sql.engines import pooled_engine
from jobkit_core.stores.urls import missing_driver

_SYNC_DRIVERS = {"mssql": "mssql+pymssql", "mssql+aioodbc": "mssql+pyodbc"}
_DATABASE_OPTIONS = (
    "SELECT delayed_durability_desc, is_read_committed_snapshot_on FROM sys.databases WHERE database_id = DB_ID()"
)


def portable_engine(url: URL, timeout: float) -> Engine:
    url = url.set(drivername=_SYNC_DRIVERS.get(url.drivername, url.drivername))
    is_pymssql = url.drivername == "mssql+pymssql"
    timeouts = dict.fromkeys(("timeout", "login_timeout"), math.ceil(timeout)) if is_pymssql else {}
    try:
        return pooled_engine(url, connect_args=timeouts)
    except ImportError as error:
        raise missing_driver(error.name, "mssql" if is_pymssql else None) from None
    except NoSuchModuleError:
        raise ConfigurationError(f"The setting url names {url.drivername}, which SQLAlchemy lacks.") from None


def sql_server_risks(connection: Connection) -> list[tuple[str, str]]:
    durability, reads_snapshots = connection.exec_driver_sql(_DATABASE_OPTIONS).one()
    risks = {}
    if durability == "FORCED":
        risks["DELAYED_DURABILITY = ALLOWED"] = "forces delayed durability, so a crash can lose the newest jobs"
    if not reads_snapshots:
        risks["READ_COMMITTED_SNAPSHOT ON"] = "reads under locks, so workers wait for each transaction that enqueued"
    return [(f"The database {risk}.", f"Run ALTER DATABASE CURRENT SET {fix}.") for fix, risk in risks.items()]


def diagnose(error: Exception) -> tuple[Fault, str] | None:
    """Drivers share no error codes, so this goes by their words."""
    if isinstance(error, TypeError) and "connect() got an unexpected keyword" in str(error):
        return Fault.REFUSED, f"{error}. Remove that option from url."
    if not isinstance(error, DBAPIError):
        return None
    said = " ".join(str(error.orig).split()).rstrip(".")

    def says(*phrases: str) -> bool:
        return any(phrase in said.lower() for phrase in phrases)

    # A racing writer took the key or made the table, and the next try will see that.
    races = ("deadlock", "is locked", "already", "duplicate", "update conflict", "could not serialize")
    if isinstance(error, IntegrityError) or says(*races):
        return Fault.BUSY, f"{said}. {advice.LOOK_FOR_LOCKS}"
    if says("login failed", "authentication", "denied", "cannot open database"):
        return Fault.REFUSED, f"{said}. Check the user, password and database in url, and that user's privileges."
    if error.connection_invalidated or isinstance(error, OperationalError | InterfaceError):
        return Fault.AWAY, f"{said}. {advice.CHECK_SERVER}"
    return None
