"""A store's content as text, written and read with the database's own driver, so that no later release changes it.

`python -m tests.support.snapshots` records the current format. Run it when a format is released, and never again.
"""

import json
import tempfile
from contextlib import closing
from pathlib import Path

from bson import json_util
from sqlalchemy import MetaData, create_engine, select

from jobkit_core import Concurrency, JobKit, Rate, Recurring
from jobkit_core.stores.contract import JournalItem
from jobkit_core.stores.formats import FORMAT
from jobkit_core.stores.suite import claim_of
from tests.support import snapshot_features
from tests.support.kits import Task, handler_for
from tests.support.postgres import PostgresServer
from tests.support.servers import MongoServer, MySqlServer, RedisServer
from tests.support.sql import sync_url

FOLDER = Path(__file__).parents[1] / "stores"
FEATURES = "features-"  # begins the names of a format's second set of files
DEFAULTS = {"retries": 0, "limits": [Concurrency(5), Rate(1000, per=24 * 3600)]}


def run(job, ctx):
    if job.name == "failed" and ctx.attempt == 1:
        raise RuntimeError("It broke")
    return f"{job.name} \U0001f600"


def fill(kit):
    """Each job is named for its state."""
    jobs, store = kit.jobs, kit.runtime.store
    jobs.enqueue(Task("succeeded"), idempotency_key="once", headers={"trace": 1})
    jobs.enqueue(Task("failed"))
    kit.drain(raise_errors=False)
    jobs.cancel(jobs.enqueue(Task("cancelled")))
    (running,) = store.get([jobs.enqueue(Task("processing"))])
    store.claim(claim_of(running, owner="a worker that died", now=store.now()))
    store.append([JournalItem(running.id, "recorded", "true")])
    with jobs.for_tenant("acme").batch() as batch:
        batch.enqueue(Task("enqueued"), queue="paused", priority=5, correlation_id="request")
        batch.then(Task("awaiting"))
    jobs.enqueue(Task("scheduled"), delay=snapshot_features.A_CENTURY, unique_key="later")
    jobs.pause_queue("paused")
    jobs.add_recurring(Recurring("nightly", Task("nightly"), cron="0 3 * * *", timezone="Europe/Paris"))
    jobs.pause_recurring("nightly")
    jobs.enqueue(Task("enqueued"), queue="paused")  # last, so that on Redis it stays in the inbox


def _dump_sql(url, store):
    def stored(table):
        return select(*(column for column in table.c if column.computed is None))

    engine, found = create_engine(sync_url(url)), MetaData()
    found.reflect(engine)
    with engine.connect() as connection:
        rows = {
            name: [row._asdict() for row in connection.execute(stored(each))] for name, each in found.tables.items()
        }
    engine.dispose()
    return {"schema": store.schema_sql().split(";\n")[:-2], "rows": rows}


def _load_sql(url, content):
    engine, found = create_engine(sync_url(url)), MetaData()
    with engine.begin() as connection:
        for statement in content["schema"]:
            connection.exec_driver_sql(statement)
        found.reflect(connection)
        for name, rows in content["rows"].items():
            if rows:
                connection.execute(found.tables[name].insert(), rows)
    engine.dispose()


def _redis(url):
    import redis

    return redis.Redis.from_url(url, decode_responses=True)


def _dump_redis(url, store):
    with _redis(url) as client:
        commands = {
            "string": lambda key: ["SET", key, client.get(key)],
            "list": lambda key: ["RPUSH", key, *client.lrange(key, 0, -1)],
            "set": lambda key: ["SADD", key, *client.smembers(key)],
            "hash": lambda key: ["HSET", key, *(each for pair in client.hgetall(key).items() for each in pair)],
            "zset": lambda key: ["ZADD", key, *(each for pair in client.zscan_iter(key) for each in pair[::-1])],
        }
        return [commands[client.type(key)](key) for key in sorted(client.keys())]


def _load_redis(url, content):
    with _redis(url) as client:
        for command in content:
            client.execute_command(*command)


def _mongo(url):
    import pymongo

    return pymongo.MongoClient(url)


def _dump_mongo(url, store):
    with _mongo(url) as client:
        database = client.get_database()
        content = {
            name: {
                "options": database[name].options(),
                "indexes": list(database[name].list_indexes()),
                "documents": list(database[name].find()),
            }
            for name in sorted(database.list_collection_names())
        }
    return json.loads(json_util.dumps(content))


def _load_mongo(url, content):
    with _mongo(url) as client:
        database = client.get_database()
        for name, each in json_util.loads(json.dumps(content)).items():
            database.create_collection(name, **each["options"]).insert_many(each["documents"])
            database.command("createIndexes", name, indexes=each["indexes"])


_SQL = (_dump_sql, _load_sql)
KINDS = {
    "sqlite": _SQL,
    "postgres": _SQL,
    "mysql": _SQL,
    "redis": (_dump_redis, _load_redis),
    "mongo": (_dump_mongo, _load_mongo),
}


def recorded_formats():
    return sorted(int(folder.name.removeprefix("format")) for folder in FOLDER.glob("format*"))


def load(format, url, prefix=""):
    kind = next(filter(url.startswith, KINDS))
    KINDS[kind][1](url, json.loads((FOLDER / f"format{format}" / f"{prefix}{kind}.json").read_text()))


def _record(kind, url, prefix):
    fill_store, options = {
        "": (fill, {"handlers": [handler_for(Task, run)], "defaults": DEFAULTS}),
        FEATURES: (snapshot_features.fill, {"handlers": snapshot_features.handlers([])}),
    }[prefix]
    with closing(JobKit(url=url, store_timeout=100, **options)) as kit:
        fill_store(kit)
        text = json.dumps(KINDS[kind][0](url, kit.runtime.store), indent=1)
    (folder := FOLDER / f"format{FORMAT}").mkdir(exist_ok=True)
    # Tracebacks name this machine's folders.
    (folder / f"{prefix}{kind}.json").write_text(text.replace(str(FOLDER.parents[1]), "/app") + "\n")


if __name__ == "__main__":
    servers = {"postgres": PostgresServer, "mysql": MySqlServer, "redis": RedisServer, "mongo": MongoServer}
    for prefix in ("", FEATURES):
        with tempfile.TemporaryDirectory() as temporary:
            _record("sqlite", f"sqlite:///{temporary}/jobs.db", prefix)
        for kind, make in servers.items():
            with make() as server:
                _record(kind, server.url(), prefix)
