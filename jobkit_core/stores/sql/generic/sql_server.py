"""What SQL Server needs besides plain SQL."""

from functools import partial

from sqlalchemy import ColumnElement, Connection, bindparam

from jobkit_core.stores.query import Query
from jobkit_core.stores.sql.generic.connections import Connections
from jobkit_core.stores.sql.generic.dialect import Dialect
from jobkit_core.stores.sql.store import SqlStore

_DATABASE_OPTIONS = (
    "SELECT delayed_durability_desc, is_read_committed_snapshot_on FROM sys.databases WHERE database_id = DB_ID()"
)


class SqlServerDialect(Dialect):
    orders_before_limit = True

    def is_tenant(self, query: Query) -> ColumnElement[bool]:
        """Its = ignores trailing spaces, and a tenant must not see another's jobs."""
        tenant = self.tables.jobs.c.tenant
        return super().is_tenant(query) & (tenant + "." == bindparam("tenant", type_=tenant.type) + ".")


class SqlServerConnections(Connections):
    def review(self) -> list[tuple[str, str]]:
        return self.read(sql_server_risks)


def sql_server_risks(connection: Connection) -> list[tuple[str, str]]:
    durability, reads_snapshots = connection.exec_driver_sql(_DATABASE_OPTIONS).one()
    risks = {}
    if durability == "FORCED":
        risks["DELAYED_DURABILITY = ALLOWED"] = "forces delayed durability, so a crash can lose the newest jobs"
    if not reads_snapshots:
        risks["READ_COMMITTED_SNAPSHOT ON"] = "reads under locks, so workers wait for each transaction that enqueued"
    return [(f"The database {risk}.", f"Run ALTER DATABASE CURRENT SET {fix}.") for fix, risk in risks.items()]


sql_server_store = partial(SqlStore, connections=SqlServerConnections, dialect=SqlServerDialect)
