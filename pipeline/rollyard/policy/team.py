"""The trained policies of several agents: each one's observation in, each one's action out."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import safetensors.numpy
from gymnasium import spaces

from rollyard import __version__
from rollyard.core import interfaces
from rollyard.core.errors import InputError, did_you_mean
from rollyard.environment.spaces.structure import describe
from rollyard.policy.files import read_description
from rollyard.policy.loading import DESCRIPTION_FILE
from rollyard.policy.policy import SingleAgentPolicy, require_single_agent
from rollyard.policy.roles import Biases, belong_together, in_role
from rollyard.storage import migrations

# Version 2 added the roles and the newcomers. A team that has neither is written as version 1.
FORMAT_VERSION = 2
_POLICIES_DIR, _ROLES_FILE = "policies", "roles.safetensors"
_READ_ATTEMPTS = 5


def stem_of(agent: str) -> str:
    """The name without a trailing number."""
    return re.sub(r"[\W_]*\d+$", "", agent) or "agent"


class Team(interfaces.Policy):
    """`rollyard.Team`, as `rollyard.load_policy` returns it for a run with several agents.

    Attributes:
        agents: for each trained agent, the name of its policy.
        policies: the policies by name, each as it plays the first of its agents.
        fixed: the agents that were not trained, and so have none.
        sampled, algorithm, env_steps: as for a `Policy`.
    """

    kind = "multi_agent"

    def __init__(
        self,
        policies: dict[str, SingleAgentPolicy],
        agents: dict[str, str],
        fixed: list[str],
        roles: dict[str, Biases] | None = None,
        newcomers: dict[str, str] | None = None,
    ) -> None:
        """`roles` are by policy. A name that fits a pattern of `newcomers` plays as that agent."""
        self.policies, self.agents, self.fixed = policies, agents, fixed
        self._roles, self._newcomers = roles or {}, newcomers or {}
        self._in_roles: dict[str, SingleAgentPolicy] = {}  # by agent, and shared with copies
        first = next(iter(policies.values()))
        self.algorithm, self.env_steps = first.algorithm, first.env_steps
        self.sampled = first.sampled
        self._acting: dict[str, SingleAgentPolicy] = {}  # each with the memory of one agent
        self._seed: int | None = None

    def for_agent(self, agent: Any) -> SingleAgentPolicy:
        """That agent's policy, with an episode's memory of its own."""
        if (name := self._known_as(agent)) in self.fixed:
            raise InputError(f"{name} was a fixed agent, so this team has no policy for it.")
        if name not in self.agents:
            fix = did_you_mean(name, self.agents) or f" It has {', '.join(self.agents):.300}."
            raise InputError(f"This team has no agent {name!r:.80}.{fix}")
        policy = self.policies[own := self.agents[name]]
        if own in self._roles:
            if name not in self._in_roles:
                row = [each for each in self.agents if self.agents[each] == own].index(name)
                self._in_roles[name] = in_role(policy, self._roles[own], row)
            policy = self._in_roles[name]
        return policy._copy(self.sampled)

    def reset(self, seed: int | None = None, *, agent: Any = None) -> None:
        """Call at the start of each episode, and with `agent` when that one joins it anew.

        A `seed` makes sampled actions repeatable.
        """
        if agent is not None:
            self._policy_of(agent).reset(seed)
            return
        if seed is not None:
            self._acting, self._seed = {}, seed
        self._acting = {name: each for name, each in self._acting.items() if name in self.agents}
        for policy in self._acting.values():
            policy.reset()

    def act(
        self,
        observations: Mapping[Any, Any],
        *,
        action_mask: Mapping[Any, Any] | None = None,
        sample: bool | None = None,
        env: Any = None,
    ) -> dict[Any, Any]:
        """An action for each agent in `observations`, apart from any that were fixed.

        `action_mask` has the masks by agent, where they are not part of the observations. An agent
        whose mask allows nothing waits, and is given its first action. With the live `env`,
        AlphaZero searches from its position.
        """
        if not isinstance(observations, Mapping) or not isinstance(action_mask, Mapping | None):
            raise InputError(
                "A team takes a dict of observations by agent, and one of any masks. For one "
                "observation, use team.for_agent(NAME).act."
            )
        trained = [agent for agent in observations if self._known_as(agent) not in self.fixed]
        policies = dict(zip(trained, map(self._policy_of, trained), strict=True))
        waiting = {}
        for agent, policy in policies.items():
            (masks := policy._latest.masks).fill(True)
            try:
                policy._read(observations[agent], (action_mask or {}).get(agent))
            except InputError as error:
                if masks.any() or not masks.size:
                    raise InputError(f"For {agent}: {error}") from None
                waiting[agent] = policy._decoder.neutral_action()
        return {
            agent: waiting[agent] if agent in waiting else policy._decide(sample, env)
            for agent, policy in policies.items()
        }

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Each policy is an ordinary policy's folder, under a number since a name is any text."""
        for index, (name, policy) in enumerate(self.policies.items()):
            policy.save(own := Path(folder, _POLICIES_DIR, str(index)))
            if name in self._roles:
                (own / _ROLES_FILE).write_bytes(safetensors.numpy.save(self._roles[name]))
        by_agent = [(agent, self.policies[name]) for agent, name in self.agents.items()]
        observed = spaces.Dict([(agent, each.observation_space) for agent, each in by_agent])
        acted = spaces.Dict([(agent, each.action_space) for agent, each in by_agent])
        added = {"roles": list(self._roles), "newcomers": self._newcomers}
        added = {key: value for key, value in added.items() if value}
        description = added | {
            "format_version": FORMAT_VERSION if added else 1,
            "kind": self.kind,
            "algorithm": self.algorithm,
            "env_steps": self.env_steps,
            "sampled": self.sampled,
            "policies": list(self.policies),
            "agents": self.agents,
            "fixed": self.fixed,
            "observation_space": describe(observed),
            "action_space": describe(acted),
            "versions": {"rollyard": __version__},
        }
        Path(folder, DESCRIPTION_FILE).write_text(json.dumps(description, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """A running run may put a better team there between one policy's files and the next's."""
        for _ in range(_READ_ATTEMPTS):
            description = read_description(folder, FORMAT_VERSION)
            names = description["policies"]
            folders = {name: folder / _POLICIES_DIR / str(at) for at, name in enumerate(names)}
            policies = {name: SingleAgentPolicy.load(own) for name, own in folders.items()}
            roles = {
                name: safetensors.numpy.load((folders[name] / _ROLES_FILE).read_bytes())
                for name in description.get("roles", ())
            }
            is_whole = all(belong_together(policies[name], each) for name, each in roles.items())
            marks = {(policy.env_steps, policy.sampled) for policy in policies.values()}
            if is_whole and marks == {(description["env_steps"], description["sampled"])}:
                agents, fixed = description["agents"], description["fixed"]
                return cls(policies, agents, fixed, roles, description.get("newcomers"))
        raise ValueError("its policies are of different teams")

    def with_sampling(self, sampled: bool | None) -> Self:
        if sampled is None or sampled == self.sampled:
            return self
        policies = {name: each.with_sampling(sampled) for name, each in self.policies.items()}
        return self._with(policies)

    def _copy(self, sampled: bool) -> Self:
        """A team that shares the weights, and has an episode's memory of its own."""
        return self._with(self.policies).with_sampling(sampled)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.pickled_team(state))

    def _with(self, policies: dict[str, SingleAgentPolicy]) -> Self:
        team = type(self)(policies, self.agents, self.fixed, self._roles, self._newcomers)
        team._in_roles = self._in_roles
        return team

    def _known_as(self, agent: Any) -> str:
        if (name := str(agent)) in self.agents or name in self.fixed:
            return name
        fitting = (seat for pattern, seat in self._newcomers.items() if fnmatchcase(name, pattern))
        return next(fitting, name)

    def _policy_of(self, agent: Any) -> SingleAgentPolicy:
        if (name := str(agent)) not in self._acting:
            self._acting[name] = policy = self.for_agent(name)
            if self._seed is not None:  # agents that share a policy must not share their luck
                is_listed = name in self.agents
                place = list(self.agents).index(name) if is_listed else zlib.crc32(name.encode())
                policy.reset(self._seed * len(self.agents) + place)
        return self._acting[name]


def one_policy_of(policy: interfaces.Policy, agent: str | None) -> SingleAgentPolicy:
    """For `rollyard export`, whose option names the agent."""
    if not isinstance(policy, Team):
        if agent is not None:
            raise InputError("--agent is for a run with several agents. Leave it out.")
        return require_single_agent(policy, "export")
    if agent is None and (len(policy.policies) > 1 or policy._roles):
        raise InputError(
            "Each agent of this team acts in its own way. Choose one with --agent, from "
            f"{', '.join(policy.agents):.300}."
        )
    return policy.for_agent(next(iter(policy.agents)) if agent is None else agent)
