"""What one server's prefix cache holds, as far as can be told from the long prompts that the fleet sent there."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

from fallback_ladder.rungs.protocols.base import Prefixes

MAX_ENTRIES = 4096
ASSUMED_CACHE_TOKENS = 200_000  # for a server that states no size
KEEP_SHARE = 0.85  # new sessions may fill this much, which leaves the others room to grow
QUICK_SECONDS = 30.0  # a server can prefill its whole cache in about this long, so a slower session loses little
HOLD_PAUSES = 2.0  # a session is expected back for this many times the usual pause between turns
QUICK_SHARE = 0.5
_SMOOTHING = 1 / 32


@dataclass(eq=False, slots=True)
class Entry:
    """One prefix."""

    tokens: int = 0  # from the start of the prompt; 0 once it is evicted
    sent_tokens: int = 0  # the same, evicted or not
    size: int = 0  # those of them that no shorter prefix covers
    users: int = 0
    idle_since: float = -math.inf
    follower: int | None = None  # the prefix that last came after it; None if a prompt ended here
    is_shared: bool = False  # different prefixes have come after it


@dataclass(slots=True)
class Visit:
    """One request's use of the cache."""

    warmth: "Warmth"  # a server that falls gets a new one
    prefixes: Prefixes
    entries: list[Entry]
    warm_tokens: int  # as it began
    number: int = field(default_factory=count().__next__)
    is_reported: bool = False  # to the other routers


class Warmth:
    """The server evicts what was used least recently, and so does this copy.

    - The server *holds* a session whose last prompt is still warm.
    - It *has space* for a new session if that would evict nothing that is in use or expected back.
    - It *is relied on* while most long prompts are quick returns of a session. Otherwise it always has space.
    """

    def __init__(self) -> None:
        self.cache_tokens: int | None = None  # as the server states it
        self._entries: OrderedDict[int, Entry] = OrderedDict()  # evicted ones too, which still show a session's pace
        self._expected: OrderedDict[Entry, None] = OrderedDict()  # idle, oldest first
        self._stale: OrderedDict[Entry, None] = OrderedDict()  # idle for too long to be expected, oldest first
        self._active_tokens = self._stale_tokens = 0  # the first counts what is in use or expected
        self._pause = 0.0
        self._quick_share = QUICK_SHARE
        self._real_tokens = 1.0  # for each one that the router estimates

    def __len__(self) -> int:
        return len(self._entries)

    def warm_tokens(self, prefixes: Prefixes) -> int:
        warm, (session, prompt_tokens) = 0, prefixes[-1]
        for identity, tokens in prefixes:
            entry = self._entries.get(identity)
            if entry and not (identity == session and entry.tokens > prompt_tokens):  # if it shrank, it was rewritten
                warm = max(warm, min(entry.tokens, tokens))
        return warm

    def sent_tokens(self, prefixes: Prefixes) -> int:
        """The most that could be warm, if the server has evicted less than this copy has."""
        found = ((self._entries.get(identity), tokens) for identity, tokens in prefixes)
        return max((min(entry.sent_tokens, tokens) for entry, tokens in found if entry), default=0)

    def holds(self, prefixes: Prefixes) -> bool:
        earlier = self._last_turn(prefixes)
        is_answered = len(prefixes) > 2  # otherwise an equal prompt is another session that opens alike
        return earlier is not None and earlier.tokens > 0 and (is_answered or earlier.tokens < prefixes[-1][1])

    def is_shared(self, identity: int) -> bool:
        return (entry := self._entries.get(identity)) is not None and entry.is_shared

    def active_tokens(self, now: float) -> int:
        return self._active_tokens - sum(entry.size for entry in self._overdue(now))

    def active_share(self, now: float) -> float:
        return self.active_tokens(now) / self._room

    @property
    def is_relied_on(self) -> bool:
        return self.cache_tokens is not None and self._quick_share >= QUICK_SHARE

    def has_space(self, prefixes: Prefixes, now: float) -> bool:
        if not self.is_relied_on or self.holds(prefixes):
            return True
        return self.active_tokens(now) + prefixes[-1][1] - self.warm_tokens(prefixes) <= self._room * KEEP_SHARE

    def begin(self, prefixes: Prefixes, now: float) -> Visit:
        visit, start = Visit(self, prefixes, [], self.warm_tokens(prefixes)), 0
        self._note_pace(self._last_turn(prefixes), prefixes[-1][1], now)
        for after, (identity, tokens) in enumerate(prefixes, 1):
            follower = prefixes[after][0] if after < len(prefixes) else None
            if entry := self._entries.get(identity):
                self._entries.move_to_end(identity)
                self._drop(entry)
            else:
                entry = self._entries[identity] = Entry()
            entry.tokens, entry.size, start = tokens, tokens - start if tokens > start else 0, tokens
            entry.sent_tokens = tokens
            entry.is_shared |= entry.follower is not None and entry.follower != follower
            entry.follower = follower
            entry.users += 1
            self._active_tokens += entry.size
            visit.entries.append(entry)
        self._evict(now)
        return visit

    def end(self, visit: Visit, was_read: bool, now: float) -> None:
        """If the server never read the prompt, no more of it is warm than before."""
        for entry in reversed(visit.entries):
            entry.users -= 1
            if entry.users:
                continue
            if not was_read and (unread := entry.tokens - visit.warm_tokens) > 0:
                self._active_tokens -= min(unread, entry.size)
                entry.size -= min(unread, entry.size)
                entry.tokens = visit.warm_tokens if entry.size else 0
            entry.idle_since = now
            if entry.tokens:
                self._expected[entry] = None
        self._age(now)

    def calibrate(self, estimated: int, counted: int) -> None:
        """The server counted a prompt's tokens."""
        self._real_tokens += (min(max(counted / estimated, 0.25), 4) - self._real_tokens) * _SMOOTHING * 4

    @property
    def _room(self) -> float:
        return (self.cache_tokens or ASSUMED_CACHE_TOKENS) / self._real_tokens

    def _last_turn(self, prefixes: Prefixes) -> Entry | None:
        """Where the session's last prompt here ended. Its first ended at its opening."""
        for identity, _ in prefixes[:-3:-1]:
            if (entry := self._entries.get(identity)) and entry.follower is None:
                return entry
        return None

    def _note_pace(self, earlier: Entry | None, tokens: int, now: float) -> None:
        pause = now - earlier.idle_since if earlier and not earlier.users else math.inf
        if earlier and earlier.users and earlier.tokens < tokens:
            pause = 0  # its last turn was another router's, which has yet to report the end
        self._quick_share += ((pause <= QUICK_SECONDS) - self._quick_share) * _SMOOTHING
        if pause <= QUICK_SECONDS:
            self._pause += (pause - self._pause) * (_SMOOTHING if self._pause else 1)

    def _overdue(self, now: float) -> list[Entry]:
        overdue, since = [], now - self._pause * HOLD_PAUSES
        for entry in self._expected:
            if entry.idle_since >= since:
                break
            overdue.append(entry)
        return overdue

    def _age(self, now: float) -> None:
        for entry in self._overdue(now):
            del self._expected[entry]
            self._stale[entry] = None
            self._active_tokens -= entry.size
            self._stale_tokens += entry.size

    def _evict(self, now: float) -> None:
        self._age(now)
        room = self._room
        while self._active_tokens + self._stale_tokens > room:
            if not (idle := self._stale or self._expected):
                break
            self._drop(next(iter(idle)))
        while len(self._entries) > MAX_ENTRIES:
            self._drop(self._entries.popitem(last=False)[1])

    def _drop(self, entry: Entry) -> None:
        if entry in self._stale:
            del self._stale[entry]
            self._stale_tokens -= entry.size
        else:
            self._expected.pop(entry, None)
            self._active_tokens -= entry.size
        entry.tokens = entry.size = 0
