"""An app's own database, with one table."""

import sqlite3
import sys

from sqlalchemy import create_engine, func, make_url, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

_SYNC_DRIVERS = {"sqlite": "sqlite", "postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql"}
_ASYNC_DRIVERS = {"sqlite": "sqlite+aiosqlite", "postgresql": "postgresql+asyncpg", "mysql": "mysql+aiomysql"}


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)


def sync_url(url):
    parsed = make_url(url)
    return parsed.set(drivername=_SYNC_DRIVERS[parsed.get_backend_name()])


def async_url(url):
    parsed = make_url(url)
    return parsed.set(drivername=_ASYNC_DRIVERS[parsed.get_backend_name()])


def app_engine(url):
    engine = create_engine(sync_url(url))
    Base.metadata.create_all(engine)
    return engine


def count_users(engine):
    with engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(User))


class _AlwaysCommits(sqlite3.Connection):
    """Like the real setting, it does not show in `isolation_level`."""

    autocommit, isolation_level = True, ""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **{**options, "isolation_level": None})

    def commit(self):
        pass

    def rollback(self):
        pass


class _AlwaysInTransaction(sqlite3.Connection):
    autocommit = False

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.execute("BEGIN")

    def commit(self):
        super().commit()
        self.execute("BEGIN")

    def rollback(self):
        super().rollback()
        self.execute("BEGIN")


def sqlite_autocommit(value):
    """`connect_args` for sqlite3's `autocommit`. Before Python 3.12, a subclass behaves as that does."""
    if sys.version_info >= (3, 12):
        return {"autocommit": value}
    return {"factory": _AlwaysCommits if value else _AlwaysInTransaction}
