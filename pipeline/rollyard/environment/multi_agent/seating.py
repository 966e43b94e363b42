"""Seats for the agents of an RLlib env that does not list them.

Training needs a fixed list of agents. A name that every episode has is a seat of its own. The
other agents take a free seat of their pattern when they arrive, and free it when they end.
"""

import re
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from rollyard.environment.spaces.fields import ObservationError

# A trained policy may keep more agents in the game than random play does.
_SPARE_SEATS = 2
# What ends a name and tells it from its like: a number, or a hexadecimal one such as a UUID.
_NUMBER = re.compile(r"(?<![A-Za-z])[0-9a-f][0-9a-f-]{3,}$|\d+$")


def seats_of(pattern: str, count: int) -> list[str]:
    if "*" not in pattern:
        return [pattern]
    form = "agent_*" if pattern == "*" else pattern
    return [form.replace("*", str(index)) for index in range(count)]


def shared_seats(seats: Mapping[str, int] | None) -> dict[str, list[str]]:
    """By pattern, the seats that change hands."""
    return {each: seats_of(each, count) for each, count in (seats or {}).items() if "*" in each}


class Seating:
    """Who has which seat in the present episode. Its arguments are settings under `agents`."""

    def __init__(self, seats: Mapping[str, int], sides: Sequence[Sequence[str]]) -> None:
        self.names = [seat for pattern, count in seats.items() for seat in seats_of(pattern, count)]
        self._own, self.shared = {each for each in seats if "*" not in each}, shared_seats(seats)
        self.of_teammates = {
            pattern
            for pattern, names in self.shared.items()
            for side in sides
            if all(any(fnmatchcase(name, each) for each in side) for name in names)
        }
        self.clear()

    def clear(self) -> None:
        # The seat that has been free the longest goes first, since its agent may still be paid.
        self._free = {pattern: deque(seats) for pattern, seats in self.shared.items()}
        self._seat_of: dict[Hashable, str] = {}
        self.holders: dict[str, Hashable] = {}
        self.arrivals = Counter[str]()  # by pattern, in this episode

    def admit(self, agents: Iterable[Hashable]) -> None:
        for agent in agents:
            if (name := str(agent)) in self._own:
                self._seat_of[agent], self.holders[name] = name, agent
                continue
            free = self._free[pattern := self._pattern_of(name)]
            seat = self._seat_of.get(agent)
            if seat is not None and self.holders[seat] == agent:
                if seat in free:  # it has come back
                    free.remove(seat)
                continue
            if not free:
                raise self._too_few(pattern)
            self._seat_of[agent] = seat = free.popleft()
            self.holders[seat] = agent
            self.arrivals[pattern] += 1

    def release(self, seat: str) -> None:
        if seat not in self._own:
            self._free[self._pattern_of(str(self.holders[seat]))].append(seat)

    def by_seat(self, by_agent: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Without the keys that hold no seat, such as `__all__`."""
        seated = ((self._seat_of.get(agent), agent) for agent in by_agent)
        return {s: by_agent[a] for s, a in seated if s is not None and self.holders[s] == a}

    def rewards_by_seat(self, rewards: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        paid = [agent for agent, reward in rewards.items() if reward]
        self.admit([agent for agent in paid if agent not in self._seat_of])
        for agent in paid:
            if self.holders[self._seat_of[agent]] != agent:
                raise self._too_few(self._pattern_of(str(agent)))
        return self.by_seat(rewards)

    def _pattern_of(self, name: str) -> str:
        for pattern in self.shared:
            if fnmatchcase(name, pattern):
                return pattern
        raise ObservationError(
            f"the agent {name} has no seat. Add a pattern that it fits to agents.seats, with the "
            "most such agents that are in the game at once"
        )

    def _too_few(self, pattern: str) -> ObservationError:
        return ObservationError(
            f"more than {len(self.shared[pattern])} agents that fit {pattern} are in the game at "
            "once, or are still to be paid. Raise that number in agents.seats"
        )


class Stay(NamedTuple):
    """The first and the last step at which the env showed an agent something, or paid it."""

    first: int
    last: int


def seats_for(episodes: Sequence[Mapping[str, Stay]], most: int) -> dict[str, int]:
    """`agents.seats`, from the agents of some episodes."""
    kinds: dict[str, list[set[str]]] = {}  # each one's names in each episode
    for index, stays in enumerate(episodes):
        for name in stays:
            kind = _NUMBER.sub("", name)
            kinds.setdefault(kind, [set() for _ in episodes])[index].add(name)
    seats, patterns = dict[str, int](), dict[str, set[str]]()
    for kind, names in kinds.items():
        if all(each == names[0] for each in names):
            seats |= dict.fromkeys(names[0], 1)
            continue
        everyone = set[str]().union(*names)
        is_one_off = everyone == {kind} and sum(map(bool, names)) == 1
        patterns.setdefault("*" if is_one_off else f"{kind}*", set()).update(everyone)
    room = max((most - len(seats)) // max(len(patterns), 1), 1)
    for pattern in sorted(patterns, key=len, reverse=True):  # the first that fits a name counts
        own = [[stays[name] for name in patterns[pattern] & stays.keys()] for stays in episodes]
        # Where only the names are new, a spare seat would count as a player who never plays.
        is_fixed = len(set(map(len, own))) == 1 and not any(s.first for each in own for s in each)
        most_seen = max(map(_most_at_once, own))
        seats[pattern] = min(most_seen if is_fixed else _SPARE_SEATS * most_seen, room)
    return seats


def _most_at_once(stays: list[Stay]) -> int:
    counts = (sum(each.first <= stay.first <= each.last for each in stays) for stay in stays)
    return max(counts, default=0)
