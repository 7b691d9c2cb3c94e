"""A user's MySQL connection, made fit for JobKit's statements while they run."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.job import Job
from jobkit_core.stores.contract import Entry, Joined
from jobkit_core.stores.query import Query

_REMEMBERED = "jobkit_variables"
_CHARSET = {
    "character_set_client": "utf8mb4",
    "character_set_results": "utf8mb4",
    "collation_connection": "utf8mb4_general_ci",
}
# On since MariaDB 11.6.2. It rolls a transaction back for locking a row that is newer than its snapshot.
_SNAPSHOT_CHECK = "innodb_snapshot_isolation"


@dataclass(frozen=True, slots=True)
class MySqlSession:
    joined: Joined
    connection: Connection

    def insert(self, jobs: Sequence[Job]) -> str | None:
        with self._adapted(locks_rows=jobs[0].has_key):
            return self.joined.insert(jobs)

    def get(self, ids: Collection[str]) -> list[Job]:
        with self._adapted(locks_rows=True):
            return self.joined.get(ids)

    def find(self, query: Query, limit: int) -> list[Job]:
        return self.joined.find(query, limit)

    def update(self, jobs: Sequence[Job]) -> set[str]:
        with self._adapted(locks_rows=True):
            return self.joined.update(jobs)

    def add(self, entry: Entry) -> None:
        with self._adapted(locks_rows=False):
            self.joined.add(entry)

    @contextmanager
    def _adapted(self, *, locks_rows: bool) -> Iterator[None]:
        theirs = self._variables()
        # MySQL's "utf8" has three bytes at most, and may store an emoji as question marks.
        ours = dict(_CHARSET) if theirs["character_set_client"] in ("utf8", "utf8mb3") else {}
        if locks_rows and theirs.get(_SNAPSHOT_CHECK) == "ON":
            ours[_SNAPSHOT_CHECK] = "OFF"
        self._set(ours)
        try:
            yield
        except UnicodeEncodeError:
            raise ConfigurationError(
                f"The session's connection uses {theirs['character_set_client']}, which cannot carry this job's "
                "text. Put charset=utf8mb4 in its engine's URL."
            ) from None
        finally:
            if not self.connection.invalidated:
                self._set({name: theirs[name] for name in ours})

    def _variables(self) -> dict[str, str]:
        """Asked once for each connection."""
        info = self.connection.info
        if _REMEMBERED not in info:
            names = ", ".join(map(repr, (*_CHARSET, _SNAPSHOT_CHECK)))
            rows = self.connection.exec_driver_sql(f"SHOW SESSION VARIABLES WHERE Variable_name IN ({names})")
            info[_REMEMBERED] = {row[0]: row[1] for row in rows}
        return dict(info[_REMEMBERED])

    def _set(self, variables: dict[str, str]) -> None:
        if variables:
            changes = (f"{name} = {value or 'NULL'}" for name, value in variables.items())
            self.connection.exec_driver_sql(f"SET SESSION {', '.join(changes)}")
