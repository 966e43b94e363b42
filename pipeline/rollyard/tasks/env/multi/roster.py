"""Which agents share a policy, which are fixed, and which play on one side."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from rollyard.config.agents import AgentSettings
from rollyard.core.errors import InputError, did_you_mean
from rollyard.environment.multi_agent.games import Spaces
from rollyard.environment.multi_agent.seating import shared_seats
from rollyard.environment.spaces.observations import form_of
from rollyard.policy.team import stem_of

# It holds the binary number of any agent that an env may have.
_LONGEST_CODE = 10
# Rivals' codes are faint, so that they learn alike faster than they learn to differ. Otherwise the
# first to find a rare win keeps it to itself, and the other never learns it.
_OF_RIVALS = 0.01


@dataclass(frozen=True)
class Roster:
    policies: dict[str, list[str]]  # the agents of each
    fixed: dict[str, str]  # by agent: `random`, a rule or a run
    sides: list[list[str]]
    # By agent, what its policy is told: a number from 0, which differs among that policy's roles.
    roles: dict[str, int] = field(default_factory=dict)
    newcomers: dict[str, str] = field(default_factory=dict)  # by pattern, one of its seats

    @classmethod
    def of(cls, spaces: Mapping[str, Spaces], settings: AgentSettings) -> "Roster":
        """`spaces` are by agent, in the env's own order."""
        agents = list(spaces)
        fixed = fixed_agents(agents, settings)
        groups = {str(index): patterns for index, patterns in enumerate(settings.sides or ())}
        sides = list(_matched(groups, agents, "agents.sides").values())
        placed = {agent for side in sides for agent in side}
        sides += [[agent] for agent in agents if agent not in placed]
        policies = _policies({a: s for a, s in spaces.items() if a not in fixed}, fixed, settings)
        if settings.self_play != "none":
            policies = _shared_across_sides(cls(policies, fixed, sides), spaces, settings)
        newcomers = {pattern: seats[0] for pattern, seats in shared_seats(settings.seats).items()}
        return cls(policies, fixed, sides, _roles(policies, sides, settings), newcomers)

    def codes_of(self, agents: list[str]) -> np.ndarray:
        """[agents, width]: a policy's roles, one-hot if they are few and otherwise in binary."""
        roles = np.array([self.roles.get(agent, 0) for agent in agents])[:, None]
        if (count := roles.max() + 1) > _LONGEST_CODE:
            codes = roles >> np.arange(_LONGEST_CODE) & 1
        else:
            codes = roles == np.arange(count if count > 1 else 0)
        return np.asarray(codes * (1 if self.has_teammates(agents) else _OF_RIVALS), np.float32)

    def has_teammates(self, agents: list[str]) -> bool:
        """Whether any two of them are on one side."""
        among = set(agents)
        return any(len(among.intersection(side)) > 1 for side in self.sides)

    @property
    def trained(self) -> list[str]:
        return [agent for agents in self.policies.values() for agent in agents]

    @property
    def groups(self) -> list[list[str]]:
        """For a batch to train in: the agents of each policy, and then each fixed one alone."""
        return [*self.policies.values(), *([agent] for agent in self.fixed)]

    @property
    def trained_sides(self) -> list[list[str]]:
        """The trained agents of each side that has any."""
        sides = ([agent for agent in side if agent not in self.fixed] for side in self.sides)
        return list(filter(None, sides))

    @property
    def is_competitive(self) -> bool:
        return len(self.sides) > 1


def fixed_agents(agents: list[str], settings: AgentSettings) -> dict[str, str]:
    matched = _matched({each: [each] for each in settings.fixed}, agents, "agents.fixed")
    fixed = {agent: settings.fixed[each] for each, names in matched.items() for agent in names}
    if len(fixed) == len(agents):
        raise InputError("agents.fixed: this names every agent. Leave at least one to be trained.")
    return fixed


def suit_one_policy(one: Spaces, other: Spaces) -> bool:
    return _form(one) == _form(other)


def _form(both: Spaces) -> str:
    return str([form_of(both[0], "observation"), form_of(both[1], "action")])


def _matched(groups: Mapping[str, list[str]], agents: list[str], key: str) -> dict[str, list[str]]:
    """The agents that each group's patterns match. No two groups may match the same one."""
    members: dict[str, list[str]] = {}
    taken: dict[str, tuple[str, str]] = {}  # each agent's group and pattern
    for group, patterns in groups.items():
        members[group] = []
        for pattern in patterns:
            names = (
                [pattern] if pattern in agents else [a for a in agents if fnmatchcase(a, pattern)]
            )
            if not names:
                raise InputError(
                    f"{key}: {pattern} matches no agent.{did_you_mean(pattern, agents)} The env's "
                    f"agents are {_listed(agents)}."
                )
            for name in names:
                if name not in taken:
                    taken[name] = group, pattern
                    members[group].append(name)
                elif taken[name][0] != group:
                    raise InputError(
                        f"{key}: {name} is matched by both {taken[name][1]} and {pattern}. Narrow "
                        "one of them."
                    )
    return members


def _policies(
    trained: dict[str, Spaces], fixed: dict[str, str], settings: AgentSettings
) -> dict[str, list[str]]:
    policies = {}
    for name, agents in _matched(settings.policies, [*trained, *fixed], "agents.policies").items():
        key = f"agents.policies.{name}"
        policies[name] = agents = [agent for agent in agents if agent not in fixed]
        if not agents:
            raise InputError(f"{key}: all its agents are in agents.fixed. Take them out of one.")
        for agent in agents:
            _require_alike(agents[0], agent, trained, key, "Give them separate policies.")
    alike: dict[tuple[str, str], list[str]] = {}
    named = {agent for agents in policies.values() for agent in agents}
    for agent in [each for each in trained if each not in named]:
        alike.setdefault((stem_of(agent), _form(trained[agent])), []).append(agent)
    stems = [stem for stem, _ in alike]
    for (stem, _), agents in alike.items():
        name = stem if stems.count(stem) == 1 and stem not in policies else agents[0]
        while name in policies:
            name += "_"
        policies[name] = agents
    return policies


def _roles(
    policies: dict[str, list[str]], sides: list[list[str]], settings: AgentSettings
) -> dict[str, int]:
    """In self-play all sides have the same roles. Seats that change hands are a single role."""
    roles: dict[str, int] = {}
    kinds = {seat: each for each, seats in shared_seats(settings.seats).items() for seat in seats}
    for agents in policies.values() if settings.identity else ():
        for side in [agents] if settings.self_play == "none" else sides:
            numbers: dict[str, int] = {}
            for agent in filter(set(agents).__contains__, side):
                roles[agent] = numbers.setdefault(kinds.get(agent, agent), len(numbers))
    return roles


def _shared_across_sides(
    roster: Roster, spaces: Mapping[str, Spaces], settings: AgentSettings
) -> dict[str, list[str]]:
    """In self-play the first agents of all sides share a policy, and so do the second ones."""
    key, fix = "agents.self_play", "Set it to none, and each side learns a policy of its own."
    first, *others = roster.trained_sides
    if not others:
        for agent in first:
            _require_alike(first[0], agent, spaces, f"{key} needs seats that are alike", fix)
        raise InputError(
            f"{key}: the trained agents, {_listed(first)}, are all on one side, so there is nobody "
            "to play against. Set it to none, or say who competes in agents.sides."
        )
    policies = dict(roster.policies)
    for side in others:
        if len(side) != len(first):
            raise InputError(
                f"{key} needs seats that are alike, and one side has {_listed(first)} where "
                f"another has {_listed(side)}. {fix}"
            )
        for one, other in zip(first, side, strict=True):
            _require_alike(one, other, spaces, f"{key} needs seats that are alike", fix)
            kept, merged = (
                next(name for name, agents in policies.items() if agent in agents)
                for agent in (one, other)
            )
            if kept != merged:
                if merged in settings.policies:
                    kept, merged = merged, kept
                if merged in settings.policies:
                    raise InputError(
                        f"{key} has {one} and {other} share a policy, and agents.policies gives "
                        "them two. Leave one of the two settings out."
                    )
                policies[kept] = policies[kept] + policies.pop(merged)
    return policies


def _require_alike(one: str, other: str, spaces: Mapping[str, Spaces], key: str, fix: str) -> None:
    for kind, first, second in zip(
        ("observation", "action"), spaces[one], spaces[other], strict=True
    ):
        if form_of(first, kind) != form_of(second, kind):
            raise InputError(
                f"{key}: {one} has the {kind} space {first!s:.200} and {other} has "
                f"{second!s:.200}, so they cannot share a policy. {fix}"
            )


def _listed(agents: Iterable[str]) -> str:
    return f"{', '.join(agents):.300}"
