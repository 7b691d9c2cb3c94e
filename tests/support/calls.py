"""Counts what a kit asks of its store."""

from collections import Counter
from dataclasses import dataclass, field

_WRITES = ("insert", "update", "delete", "swap")
_READS = ("heads", "claim", "get", "sizes", "find", "count", "read", "read_due")


@dataclass
class Calls:
    trips: Counter = field(default_factory=Counter)
    rows: Counter = field(default_factory=Counter)


def calls_of(kit):
    """From now on. A call with nothing to get or write makes no round trip."""
    store, calls = kit.runtime.store, Calls()

    def counted(verb, call):
        def count(*arguments, **options):
            answer = call(*arguments, **options)
            calls.trips[verb] += not arguments or bool(arguments[0])
            calls.rows[verb] += len(arguments[0] if verb in _WRITES else () if verb == "count" else answer)
            return answer

        return count

    for verb in (*_WRITES, *_READS):
        setattr(store, verb, counted(verb, getattr(store, verb)))
    return calls
