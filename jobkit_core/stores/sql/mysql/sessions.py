"""A user's MySQL connection, made fit for JobKit's statements while they run."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from jobkit_core.model.errors import ConfigurationError

_REMEMBERED = "jobkit_variables"
_CHARSET = {
    "character_set_client": "utf8mb4",
    "character_set_results": "utf8mb4",
    "collation_connection": "utf8mb4_general_ci",
}
# On since MariaDB 11.6.2. It rolls a transaction back for locking a row that is newer than its snapshot.
_SNAPSHOT_CHECK = "innodb_snapshot_isolation"


@contextmanager
def borrow(connection: Connection, *, locks_rows: bool) -> Iterator[None]:
    theirs = _variables(connection)
    # MySQL's "utf8" has three bytes at most, and may store an emoji as question marks.
    ours = dict(_CHARSET) if theirs["character_set_client"] in ("utf8", "utf8mb3") else {}
    if locks_rows and theirs.get(_SNAPSHOT_CHECK) == "ON":
        ours[_SNAPSHOT_CHECK] = "OFF"
    _set(connection, ours)
    try:
        yield
    except UnicodeEncodeError:
        raise ConfigurationError(
            f"The session's connection uses {theirs['character_set_client']}, which cannot carry this job's "
            "text. Put charset=utf8mb4 in its engine's URL."
        ) from None
    finally:
        if not connection.invalidated:
            _set(connection, {name: theirs[name] for name in ours})


def _variables(connection: Connection) -> dict[str, str]:
    """Asked once for each connection."""
    if _REMEMBERED not in connection.info:
        names = ", ".join(map(repr, (*_CHARSET, _SNAPSHOT_CHECK)))
        rows = connection.exec_driver_sql(f"SHOW SESSION VARIABLES WHERE Variable_name IN ({names})")
        connection.info[_REMEMBERED] = {row[0]: row[1] for row in rows}
    return dict(connection.info[_REMEMBERED])


def _set(connection: Connection, variables: dict[str, str]) -> None:
    if variables:
        changes = (f"{name} = {value or 'NULL'}" for name, value in variables.items())
        connection.exec_driver_sql(f"SET SESSION {', '.join(changes)}")
