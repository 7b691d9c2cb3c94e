"""A namespace's collections: making, copying and dropping them."""

from contextlib import AbstractContextManager, suppress
from typing import Any

import pymongo
from pymongo import IndexModel, ReturnDocument, errors
from pymongo.database import Database

from jobkit_core.model.job import ENQUEUED, SCHEDULED
from jobkit_core.stores.formats import leased_lock
from jobkit_core.stores.mongo.documents import Document
from jobkit_core.stores.retries import Retrier


def _index(name: str, keys: list[Any], only: Document | None = None, *, unique: bool = False) -> IndexModel:
    """Unless `only` says otherwise, it holds the documents that have its first field."""
    return IndexModel(keys, name=name, unique=unique, partialFilterExpression=only or {keys[0]: {"$exists": True}})


_JOB_INDEXES = [
    IndexModel(["state", "_id"], name="state"),
    _index("ready", ["state", "queue", ("priority", -1), "run_at", "_id"], {"state": ENQUEUED}),
    _index("due", ["run_at"], {"state": SCHEDULED}),
    _index("unsettled", ["unsettled", "_id"], {"unsettled": True}),
    _index("parked", ["parked_on", "_id"]),
    _index("batch", ["batch_id", "state", "_id"]),
    _index("tenant", ["tenant", "state", "_id"]),
    _index("correlation", ["correlation_id", "_id"]),
    _index("parent", ["parent_ids", "_id"]),
    _index("unique", ["unique_key"], unique=True),
    _index("idempotency", ["idempotency_key"], unique=True),
    _index("stages", ["stages"]),
    _index("reveals", ["reveals"]),
]
_ENTRY_INDEXES = [
    IndexModel(["kind", "key"], name="key", unique=True),
    IndexModel(["kind", "due_at", "key"], name="due"),
]


class MongoLayout:
    def __init__(self, database: Database[Document], namespace: str, retrier: Retrier) -> None:
        self.database = database
        self.jobs = database[f"{namespace}_jobs"]
        self.entries = database[f"{namespace}_entries"]
        self.wakeups = database[f"{namespace}_wakeups"]
        self._schema = database[f"{namespace}_schema"]
        self._retrier = retrier

    def stored_format(self) -> str | None:
        with pymongo.timeout(self._retrier.remaining):
            found = self._schema.find_one({"_id": "format"})
        return str(found["value"]) if found else None

    def set_format(self, value: str) -> None:
        self._schema.replace_one({"_id": "format"}, {"value": value}, upsert=True)

    def lock(self) -> AbstractContextManager[object]:
        def take(holder: str, milliseconds: int) -> bool:
            free = {"$or": [{"$eq": ["$holder", holder]}, {"$lt": ["$until", "$$NOW"]}]}
            taken = {"_id": "lock", "holder": {"$literal": holder}, "until": {"$add": ["$$NOW", milliseconds]}}
            change = [{"$replaceWith": {"$cond": [free, taken, "$$ROOT"]}}]
            with pymongo.timeout(self._retrier.remaining):
                lock = self._schema.find_one_and_update(
                    {"_id": "lock"}, change, upsert=True, return_document=ReturnDocument.AFTER
                )
            return lock is not None and lock["holder"] == holder

        def release(holder: str) -> None:
            self._schema.delete_one({"_id": "lock", "holder": holder})

        return leased_lock(take, release, self._retrier.remaining)

    def create(self) -> None:
        self.jobs.create_indexes(_JOB_INDEXES)
        self.entries.create_indexes(_ENTRY_INDEXES)
        self._create_wakeups()

    def clone(self, namespace: str, format: str) -> None:
        theirs = MongoLayout(self.database, namespace, self._retrier)
        theirs.drop()
        for old, new in ((self.jobs, theirs.jobs), (self.entries, theirs.entries)):
            old.aggregate([{"$out": new.name}])
            indexes = [dict(index) for index in old.list_indexes() if index["name"] != "_id_"]
            self.database.command("createIndexes", new.name, indexes=indexes)
        theirs._create_wakeups()
        theirs.set_format(format)

    def drop(self) -> None:
        for collection in (self.jobs, self.entries, self.wakeups):
            collection.drop()
        self._schema.delete_one({"_id": "format"})

    def _create_wakeups(self) -> None:
        with suppress(errors.CollectionInvalid):
            self.database.create_collection(self.wakeups.name, capped=True, size=2**16)
        self.wakeups.insert_one({})  # a cursor on an empty capped collection dies at once
