"""The defaults and capabilities of the algorithms for several agents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.algorithms.multi_agent.memory import memory_needs
from rollyard.algorithms.multi_agent.params import (
    MADDPGParams,
    MAPPOParams,
    QMIXParams,
    VDNParams,
)
from rollyard.algorithms.off_policy.spec import SPECS as OFF_POLICY_SPECS
from rollyard.algorithms.on_policy.params import PPOParams
from rollyard.algorithms.on_policy.spec import SPECS as PPO_SPECS
from rollyard.config.agents import AgentSettings
from rollyard.config.fields import ConflictError
from rollyard.config.params import GAMMAS, Params
from rollyard.config.schema import Experiment
from rollyard.config.spec import AlgorithmSpec
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.nn.placement import COMPILED_ENGINE_LIMIT
from rollyard.tasks.env.multi.spec import GameAlgorithmSpec
from rollyard.tasks.env.settings import ONE_AGENT_SETTINGS, OPTIONAL_SETTINGS, SET_SETTINGS
from rollyard.tasks.env.single.spec import (
    CONTINUOUS,
    ONE_CHOICE,
)
from rollyard.training.spec import LoopSpec, check_engine, require_plain_module

if TYPE_CHECKING:
    import torch

    from rollyard.environment.multi_agent.batch import GameBatch
    from rollyard.tasks.env.multi.roster import Roster
    from rollyard.training.loop import Loop

_PRESETS = Path(__file__).with_name("presets.yaml")
_PPO, _DQN = PPO_SPECS[0], OFF_POLICY_SPECS[0]
_UNUSED = {"dataset", "resources.learners", "policy.critic_only", *ONE_AGENT_SETTINGS}
_USES = frozenset(OPTIONAL_SETTINGS) - _UNUSED
_OFF_POLICY_USES = _USES & _DQN.uses


@dataclass(frozen=True, kw_only=True)
class TeamSpec(LoopSpec, GameAlgorithmSpec):
    """The spec of a `TeamLearner`.

    Attributes:
        one_agent: the spec of the algorithm for one agent that it is built on, if there is one.
        unused_params: those of that algorithm's params that it has no use for.
    """

    one_agent: AlgorithmSpec | None = None
    unused_params: tuple[str, ...] = ()
    uses: frozenset[str] = _USES
    presets: Path | None = _PRESETS

    def build_loop(self, experiment: Experiment, device: "torch.device") -> "Loop":
        from rollyard.algorithms.multi_agent.sampler import build_team_loop

        return build_team_loop(experiment, self.learner_class(), self.needs_state, device)

    def check_settings(self, experiment: Experiment) -> None:
        params, resources = experiment.params, experiment.resources
        agents, usual = experiment.agents or AgentSettings(), AgentSettings()
        for name in self.unused_params:
            if getattr(params, name) != type(params).model_fields[name].default:
                text = f"with several agents, {self.name} has no use for this. Leave it out."
                raise ConflictError([f"params.{name}"], text)
        if (resources.env_processes or 1) > 1 or resources.env_copies not in _SHARING_A_PROCESS:
            key = "env_processes" if (resources.env_processes or 1) > 1 else "env_copies"
            raise ConflictError(
                [f"resources.{key}"],
                "the copies of an env with several agents share a process. To use more "
                "processes, set resources.env_runners.",
            )
        for name in ("league_size", "league_every"):
            if agents.self_play != "league" and getattr(agents, name) != getattr(usual, name):
                keys = [f"agents.{name}", "agents.self_play"]
                raise ConflictError(keys, "the first is for self_play: league. Leave it out.")
        allowed = ["none"] if self.needs_common_reward else ["none", "latest"]
        if self.one_agent is None and agents.self_play not in allowed:
            raise ConflictError(
                ["algorithm", "agents.self_play"],
                f"{self.name} learns from all the trained agents' steps together, so it cannot "
                "play against itself in this way. Use ppo, mappo or dqn.",
            )
        check_engine(experiment)

    def check_on(self, experiment: Experiment, envs: "GameBatch", roster: "Roster") -> None:
        params, groups = dict(experiment.params), envs.groups[: len(roster.policies)]
        if not isinstance(experiment.params, PPOParams) or self.needs_state:
            require_plain_module(experiment)
        elif any(roster.roles.values()):
            try:
                require_plain_module(experiment)
            except InputError as error:
                raise InputError(
                    f"{error} A shared policy needs those layers to tell its agents apart. If they "
                    "need no roles of their own, set agents.identity=false."
                ) from None
        has_images = any(group.encoder.images for group in groups)
        if has_images and params["engine"] == "compiled":
            raise InputError(f"params.engine: {COMPILED_ENGINE_LIMIT}")
        if params.get("mixed_precision") and not has_images:
            raise InputError("params.mixed_precision: this is for images. Leave it out.")

    def memory_needs(
        self, experiment: Experiment, envs: "GameBatch", roster: "Roster"
    ) -> dict[str, int]:
        return memory_needs(experiment, envs, roster)

    def notices(self, experiment: Experiment) -> list[str]:
        return (self.one_agent or _DQN).notices(experiment)

    def why_bounds_only_choose(self, experiment: Experiment) -> None:
        return None

    def default_search(self, params: Params) -> Mapping[str, Sequence[float]]:
        return self.one_agent.default_search(params) if self.one_agent else self.search

    def settings_to_start_from(self, policy: Policy, experiment: Experiment) -> dict[str, Any]:
        from rollyard.policy.starting import settings_to_start_from
        from rollyard.policy.team import Team

        if not isinstance(policy, Team):
            raise InputError("init_from: that run has one agent. Name a run with several.")
        first = next(iter(policy.policies.values()))
        if self.one_agent is not None:
            return self.one_agent.settings_to_start_from(first, experiment)
        heads = ["values"] if self.needs_common_reward else ["distribution", "squashed"]
        settings = settings_to_start_from(first, experiment.policy, heads)
        if settings["policy.memory"] != "none" or "atoms" in first._network.tensors:
            raise InputError(
                f"init_from: that team has a memory or atoms, and {self.name} has not."
            )
        return settings


_SHARING_A_PROCESS = None, "any", "distinct_indices"
_ON_POLICY: dict[str, Any] = {
    "learner": f"{__package__}.independent:IndependentPPO",
    "one_agent": _PPO,
    "search": _PPO.search,
    "live_params": _PPO.live_params,
}
_JOINT: dict[str, Any] = {
    "learner": f"{__package__}.replay_learners:JointLearner",
    "uses": _OFF_POLICY_USES - SET_SETTINGS,
    "defaults": {"steps": 300_000, "policy": {"activation": "relu"}},
    "live_params": (
        *("lr", "gamma", "minibatch_size", "max_grad_norm", "updates_per_step", "n_step"),
        *("tau", "epsilon", "noise_std"),
    ),
    "search": {**GAMMAS, "n_step": (1, 3, 5), "tau": (0.003, 0.01, 0.03)},
    "takes_turns": False,
    "can_sample": False,
}
_COOPERATIVE: dict[str, Any] = {"actions": (ONE_CHOICE,), "needs_common_reward": True}

SPECS = [
    TeamSpec(
        name="mappo",
        params=MAPPOParams,
        needs_state=True,
        unused_params=("overlap_sampling", "action_noise", "action_smoothness", "exploration"),
        **_ON_POLICY,
    ),
    TeamSpec(name="vdn", params=VDNParams, **_JOINT, **_COOPERATIVE),
    TeamSpec(name="qmix", params=QMIXParams, needs_state=True, **_JOINT, **_COOPERATIVE),
    TeamSpec(
        name="maddpg",
        params=MADDPGParams,
        needs_state=True,
        actions=(ONE_CHOICE, CONTINUOUS),
        **_JOINT,
    ),
    TeamSpec(
        name="ppo",
        params=_PPO.params,
        unused_params=("overlap_sampling", "action_noise", "action_smoothness"),
        **_ON_POLICY,
    ),
    TeamSpec(
        name="dqn",
        params=_DQN.params,
        learner=f"{__package__}.replay_learners:IndependentDQN",
        one_agent=_DQN,
        unused_params=("her", "action_noise", "action_smoothness"),
        uses=_OFF_POLICY_USES,
        defaults=_DQN.defaults,
        search=_DQN.search,
        live_params=_DQN.live_params,
        actions=(ONE_CHOICE,),
        can_sample=False,
    ),
]
