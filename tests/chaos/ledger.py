"""What the processes of a fault run said that they did, and what was seen of them from outside."""

import math
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

import psutil

from tests.chaos.workload import LEASE


@dataclass(eq=False)
class Life:
    """One process."""

    process: psutil.Process | None = None  # until it is seen to have ended
    ended_at: float = 0.0  # when it was last known to be alive, so never later than its real end
    peak_memory: int = 0
    beats: list[tuple[float, float]] = field(default_factory=list)  # sent, and answered
    killed_at: float | None = None
    stopped_at: float | None = None  # by a drill
    calm_since: float = math.inf  # from then to its end, nothing befell it but a drill's stop or kill

    def look(self):
        if process := self.process:
            now = time.monotonic()
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    self.peak_memory = max(self.peak_memory, process.memory_info().rss)
                    self.ended_at = max(self.ended_at, now)
                    return
            self.process = None

    def lapses(self):
        """The spans in which its lease had run out. The margin is for the error in reading a server's clock."""
        spans = [(sent + LEASE - 0.1, answered) for (sent, _), (_, answered) in pairwise([*self.beats, (0, math.inf)])]
        return [(start, end) for start, end in spans if start < end]

    def served(self):
        """The spans between heartbeats that came on time."""
        return [(one, other) for (_, one), (_, other) in pairwise(self.beats) if other - one < LEASE / 2]


@dataclass(slots=True)
class Run:
    """One attempt."""

    life: Life
    claim: int
    name: str
    attempt: int
    tick: float
    started_at: float
    ended_at: float = math.inf
    returned: bool = False


@dataclass
class Descendant:
    """A process that a handler started."""

    life: Life
    parent: Life
    job_id: str


@dataclass
class Workflow:
    """What became of one job's steps. Most fields are by the step's name."""

    ran: dict = field(default_factory=lambda: defaultdict(list))  # the claims under which its function began
    gave: dict = field(default_factory=lambda: defaultdict(list))  # each claim under which it returned, and what
    children: dict = field(default_factory=lambda: defaultdict(set))  # the ids that ran for each index
    sent: dict = field(default_factory=dict)  # for each message that was acknowledged, when
    transacts: bool = False


class Ledger:
    def __init__(self):
        self.accepted = {}  # for each id, when its call began and ended
        self.withdrawn = set()
        self.keyed = defaultdict(set)
        self.parents = defaultdict(list)
        self.runs = defaultdict(list)
        self.workflows = defaultdict(Workflow)
        self.lines = defaultdict(list)  # the ids under each key of `InOrder`, as they were enqueued
        self.lives = []
        self.descendants = []
        self.clock_steps = []
        self.failovers = []  # the spans in which a write may have gone to a primary that was being replaced
        self._living = set()

    def look(self):
        for life in self._living.copy():
            life.look()
            if not life.process:
                self._living.remove(life)

    def first_start(self, job_id):
        return min((run.started_at for run in self.runs.get(job_id, ())), default=None)

    def follow(self, lines, lives):
        """Reads what a process and those under it write. Each that writes is added to `lives`, under its pid."""
        for line in lines:
            at, pid, event, *words = line.split()
            at = float(at)
            if event == "born":
                lives[pid] = self._watch(pid)
                self.lives.append(lives[pid])
                for ancestor in lives.keys() & words:  # a process for isolated jobs lives by its worker's lease
                    lives[pid].beats = lives[ancestor].beats
            life = lives[pid]
            life.ended_at = max(life.ended_at, at)
            match event:
                case "start":
                    job_id, claim, name, attempt, tick = words
                    self.runs[job_id].append(Run(life, int(claim), name, int(attempt), float(tick), at))
                case "returned" | "raised":
                    claim = int(words[1])
                    run = [run for run in self.runs[words[0]] if run.life is life and run.claim == claim][-1]
                    run.ended_at, run.returned = at, event == "returned"
                case "descendant":
                    self.descendants.append(Descendant(self._watch(words[1]), life, words[0]))
                case "beat":
                    life.beats.append((float(words[0]), at))
                case "accepted":
                    self.accepted.update(dict.fromkeys(words[1:], (float(words[0]), at)))
                case "withdrawn":
                    self.withdrawn.update(words)
                case "keyed":
                    self.keyed[words[0]].add(words[1])
                case "follows":
                    self.parents[words[0]] += words[1:]
                case "in-line":
                    self.lines[words[0]] += words[1:]
                case "transacts":
                    self.workflows[words[0]].transacts = True
                case "step-ran":
                    self.workflows[words[0]].ran[words[1]].append(int(words[2]))
                case "step-gave":
                    self.workflows[words[0]].gave[words[1]].append((int(words[2]), words[3]))
                case "child":
                    self.workflows[words[0]].children[int(words[1])].add(words[2])
                case "sent":
                    self.workflows[words[0]].sent[words[1]] = at

    def _watch(self, pid):
        life = Life()
        with suppress(psutil.NoSuchProcess):
            life.process = psutil.Process(int(pid))
            self._living.add(life)
        return life
