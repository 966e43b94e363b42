"""RLlib's own env runner, on Rollyard's envs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from gymnasium.wrappers.vector import DictInfoToList
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import force_list

from rollyard.environment.source import EnvSource
from rollyard.rllib.builtin.flat_envs import FlatEnvs, Scales, waiting_batch
from rollyard.seeds import Draws, Episodes, episode_seeds, generator, seed_global_generators


@dataclass(frozen=True)
class EnvPlan:
    """The config's `env_config["plan"]`, for a run that has taken `env_steps` so far."""

    source: EnvSource
    scales: Scales
    seed: int
    env_steps: int

    def __repr__(self) -> str:
        return "EnvPlan"  # RLlib logs its config, and an env's may hold a secret


class FlatEnvRunner(SingleAgentEnvRunner):
    def make_env(self) -> None:
        config, index = self.config, self.worker_index or 0
        plan, size = config.env_config["plan"], config.num_envs_per_env_runner
        seed_global_generators(plan.seed, Episodes.TRAINING, index)
        if index:
            torch.set_num_threads(1)
            seed_torch(plan.seed, plan.env_steps, index)
        source = replace(plan.source, worker_index=index, num_workers=config.num_env_runners)
        places = range(index * size, (index + 1) * size)
        seeds = episode_seeds(plan.seed, Episodes.TRAINING, places, plan.env_steps)
        envs = FlatEnvs(waiting_batch(source, size), plan.scales, seeds)
        self.env, self.num_envs = DictInfoToList(envs), envs.num_envs
        given = {"env_runner": self, "metrics_logger": self.metrics, "env": envs}
        make_callback(
            "on_environment_created",
            [kind() for kind in force_list(config.callbacks_class)],
            config.callbacks_on_environment_created,
            kwargs=given | {"env_context": source.config},
        )


def take_progress(runner: Any) -> Any:
    return None if runner.env is None else runner.env.unwrapped.take_progress()


def env_state(runner: Any) -> tuple[int, Any]:
    """The runner's index, and what its envs have counted. RLlib starts new episodes in any case."""
    return runner.worker_index or 0, runner.env and runner.env.unwrapped.envs.get_state()


def restore_envs(runner: Any, states: dict[int, Any]) -> None:
    if runner.env is not None and (state := states.get(runner.worker_index or 0)) is not None:
        runner.env.unwrapped.envs.set_state(state)


def seed_torch(seed: int, *position: int) -> None:
    """RLlib's own `seed` is not used, since it leaves torch in its slower deterministic mode."""
    torch.manual_seed(int(generator(seed, Draws.TORCH_GENERATOR, *position).integers(2**63)))
