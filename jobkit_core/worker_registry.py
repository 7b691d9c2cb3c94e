"""The workers of a store. Each keeps a small heartbeat entry, and a profile that it writes once."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from pydantic_core import from_json, to_json

from jobkit_core.api.info import WorkerInfo
from jobkit_core.model.times import to_datetime
from jobkit_core.stores import Entry, Store

HEARTBEAT = "worker"
PROFILE = "worker-profile"


def heartbeat_interval(lease: float) -> float:
    return min(2.0, lease / 4)


@dataclass(frozen=True, slots=True)
class Profile:
    name: str
    host: str
    pid: int
    queues: list[str] | None
    concurrency: int
    job_names: list[str]
    declared_schedules: list[str]
    started_at: int

    def serves(self, queue: str) -> bool:
        return bool(self.job_names) and (self.queues is None or queue in self.queues)


class Heartbeat(NamedTuple):
    seen_at: int
    lease: int
    stopping: bool

    @classmethod
    def of(cls, entry: Entry) -> "Heartbeat":
        return cls(*from_json(entry.value or ""))

    @property
    def expires_at(self) -> int:
        return self.seen_at + self.lease


class Registration(NamedTuple):
    id: str
    profile: Profile
    heartbeat: Heartbeat
    stalled_since: int | None = None  # its process cannot run Python, and its supervisor renews the lease

    def info(self, now: int) -> WorkerInfo:
        profile = self.profile
        return WorkerInfo(
            id=self.id,
            name=profile.name,
            host=profile.host,
            pid=profile.pid,
            queues=profile.queues,
            concurrency=profile.concurrency,
            job_names=profile.job_names,
            started_at=to_datetime(profile.started_at),
            seen_at=to_datetime(self.heartbeat.seen_at),
            silent=self.heartbeat.expires_at < now,
            stopping=self.heartbeat.stopping,
        )


class WorkerRegistry:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._profiles: dict[str, Profile] = {}

    def registered(self) -> list[Registration]:
        """Oldest first, with those whose lease has expired."""
        beats = {entry.key: entry for entry in self._store.read(HEARTBEAT)}
        profiles = {key: profile for key, profile in self._profiles.items() if key in beats}
        if unseen := beats.keys() - profiles.keys():
            read = self._store.read(PROFILE, unseen)
            profiles.update((entry.key, Profile(**from_json(entry.value or ""))) for entry in read)
        self._profiles = profiles
        found = (Registration(key, each, Heartbeat.of(beats[key]), beats[key].due_at) for key, each in profiles.items())
        return sorted(found, key=lambda worker: worker.profile.started_at)

    def live(self) -> list[Registration]:
        now = self._store.now()
        return [worker for worker in self.registered() if worker.heartbeat.expires_at >= now]

    def renew_stalled(self, worker_id: str, stopping: bool) -> bool:
        """Renews a stalled worker's lease, and notes in `due_at` since when. Returns `False` if the write lost."""
        now = self._store.now()
        for entry in self._store.read(HEARTBEAT, [worker_id]):
            last = Heartbeat.of(entry)
            beat = to_json(Heartbeat(now, last.lease, last.stopping or stopping)).decode()
            return not self._store.swap([replace(entry, value=beat, due_at=entry.due_at or now)])
        return True
