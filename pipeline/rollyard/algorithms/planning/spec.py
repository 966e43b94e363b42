"""The defaults and capabilities of AlphaZero and MuZero."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.algorithms.planning.params import AlphaZeroParams, MuZeroParams, SearchParams
from rollyard.config.agents import AgentSettings
from rollyard.config.fields import ConflictError
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.tasks.env.multi.spec import GameAlgorithmSpec
from rollyard.tasks.env.settings import ENV_SETTINGS
from rollyard.tasks.env.single.spec import (
    ONE_CHOICE,
    EnvAlgorithmSpec,
    network_memory,
    observation_bytes,
)
from rollyard.training.spec import LoopSpec

if TYPE_CHECKING:
    import torch

    from rollyard.environment.batch.base import EnvBatch
    from rollyard.environment.multi_agent.batch import GameBatch, Group
    from rollyard.tasks.env.multi.roster import Roster
    from rollyard.training.loop import Loop

_PRESETS = Path(__file__).with_name("presets.yaml")
_USES = ENV_SETTINGS | {"info_metrics", "curriculum", "policy.hidden", "policy.activation"}
_SEARCH = {
    "simulations": (8, 16, 32),
    "td_lambda": (0.5, 0.7, 0.95),
    "updates_per_step": (0.01, 0.02, 0.04),
}


@dataclass(frozen=True, kw_only=True)
class _TreeSearch(LoopSpec):
    learner: str = "rollyard.algorithms.planning.learner:PlanningLearner"
    presets: Path | None = _PRESETS
    live_params: tuple[str, ...] = (
        *("lr", "gamma", "td_lambda", "epsilon", "simulations", "value_coef"),
        *("minibatch_size", "max_grad_norm", "updates_per_step"),
    )
    can_sample: bool = False

    def build_loop(self, experiment: Experiment, device: "torch.device") -> "Loop":
        from rollyard.algorithms.planning.arenas import arena_for
        from rollyard.algorithms.planning.self_play import SelfPlay
        from rollyard.seeds import Episodes, seed_global_generators
        from rollyard.training.learner import LearnerSettings
        from rollyard.training.loop import Loop

        seed_global_generators(experiment.seed, Episodes.TRAINING)
        arena, settings = arena_for(experiment), LearnerSettings.of(experiment)
        return Loop(SelfPlay(arena, settings), self.learner_class()(arena, settings))


@dataclass(frozen=True, kw_only=True)
class OneAgentSpec(_TreeSearch, EnvAlgorithmSpec):
    def memory_needs(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, int]:
        return _memory_needs(experiment, envs)


@dataclass(frozen=True, kw_only=True)
class DuelSpec(_TreeSearch, GameAlgorithmSpec):
    needs_duel: bool = True

    return_label = "the first player's return"

    def check_settings(self, experiment: Experiment) -> None:
        agents = experiment.agents or AgentSettings()
        harmless = {"sides", "seats", "respawn", "identity"}
        given = agents.model_dump(exclude_defaults=True, exclude=harmless)
        if given.get("self_play") == "latest":
            del given["self_play"]
        if given:
            raise ConflictError(
                ["algorithm", f"agents.{min(given)}"],
                f"{self.name} always plays both seats with its latest network. Leave this out. To "
                "score it against another player, set evaluation.opponent.",
            )
        resources = experiment.resources
        if (resources.env_processes or 1) > 1 or resources.env_copies not in (None, "any"):
            key = "env_processes" if (resources.env_processes or 1) > 1 else "env_copies"
            text = "the copies of a game share the search's process. Leave this out."
            raise ConflictError([f"resources.{key}"], text)

    def check_on(self, experiment: Experiment, envs: "GameBatch", roster: "Roster") -> None:
        if isinstance(experiment.params, MuZeroParams):
            return
        from rollyard.algorithms.planning.copying import why_it_cannot_look_ahead  # imports numba
        from rollyard.environment.multi_agent.games import TurnBasedGame, game_class

        reason: str | None = "that needs a PettingZoo AEC env"
        if game_class(envs.env) is TurnBasedGame:
            reason = why_it_cannot_look_ahead(
                envs.env, envs.seats[0].encoder, envs.seats[0].decoder
            )
        if reason is not None:
            raise InputError(
                f"algorithm: alphazero looks ahead on copies of the env, and {reason}. Use muzero, "
                "which learns a model of the game and copies nothing."
            )

    def memory_needs(
        self, experiment: Experiment, envs: "GameBatch", roster: "Roster"
    ) -> dict[str, int]:
        return _memory_needs(experiment, envs.seats[0])


def _memory_needs(experiment: Experiment, envs: "EnvBatch | Group") -> dict[str, int]:
    params, policy_bytes = experiment.params, 4 * envs.decoder.num_options
    assert isinstance(params, SearchParams)
    rows = min(params.buffer_size, experiment.steps)
    nodes = params.num_envs * params.simulations
    positions = params.minibatch_size * (1 + getattr(params, "unroll_steps", 0))
    return network_memory(experiment, envs, networks=1) | {
        # The search's policies, the logits, their log softmax and two gradients.
        "params.minibatch_size": positions * 5 * policy_bytes,
        "params.buffer_size": rows * (observation_bytes(envs) + policy_bytes),
        "params.num_envs and params.simulations": nodes * 3 * policy_bytes,
    }


_MUZERO: dict[str, Any] = {
    "name": "muzero",
    "params": MuZeroParams,
    "defaults": {"steps": 200_000, "policy": {"hidden": [128], "activation": "relu"}},
    "actions": (ONE_CHOICE,),
    "search": _SEARCH,
}

SPECS = [
    DuelSpec(
        name="alphazero",
        params=AlphaZeroParams,
        uses=_USES - {"action_masks"},
        defaults={"steps": 200_000, "policy": {"hidden": [128, 128], "activation": "relu"}},
        actions=(ONE_CHOICE,),
        search=_SEARCH,
    ),
    OneAgentSpec(uses=_USES, **_MUZERO),
    DuelSpec(uses=_USES - {"action_masks"}, **_MUZERO),
]
