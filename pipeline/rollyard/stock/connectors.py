"""Keeping the exported policy true to a run that has env-to-module connectors of its own."""

from typing import Any

import numpy as np
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.numpy import SMALL_NUMBER

from rollyard.environment.scales import Scales
from rollyard.errors import InputError

_KEY = "params.rllib.env_to_module_connector"


def require_exportable(config: Any, spaces: tuple[Any, Any]) -> None:
    """A policy acts without RLlib. It can do what one MeanStdFilter does, and no other change."""
    config = config.copy(copy_frozen=False)
    config.add_default_connectors_to_env_to_module_pipeline = False
    names = INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES, DEFAULT_MODULE_ID
    pipeline = config.build_env_to_module_connector(None, dict.fromkeys(names, spaces), None)
    connectors = list(pipeline.connectors)
    if filters := pipeline[MeanStdFilter]:
        connectors.remove(filters[0])
    rng = np.random.default_rng(0)
    episode = SingleAgentEpisode(observation_space=spaces[0], action_space=spaces[1])
    for step in range(3):
        given = (rng.standard_normal(spaces[0].shape) * 10**step).astype(np.float32)
        if step:
            episode.add_env_step(given.copy(), spaces[1].sample(), 1.0)
        else:
            episode.add_env_reset(given.copy())
        for connector in connectors:
            batch = connector(rl_module=None, batch={}, episodes=[episode], shared_data={})
            if Columns.OBS in batch or not np.array_equal(episode.get_observations(-1), given):
                raise InputError(
                    f"{_KEY}: {type(connector).__name__} changes observations, which an exported "
                    "policy could not do. Of such connectors it takes one MeanStdFilter. Put "
                    "other changes under `wrappers`."
                )


def with_filter(scales: Scales, runner: Any) -> tuple[Scales, float | None]:
    """`scales` followed by the runner's MeanStdFilter if it has one, and where that clips."""
    for connector in runner._env_to_module[MeanStdFilter]:
        for each in (connector._filters or {}).values():
            stats = each.running_stats
            mean = scales.mean + scales.std * stats.mean * each.demean
            std = scales.std * (stats.std + SMALL_NUMBER if each.destd else 1)
            joined = Scales(mean.astype(np.float32), std.astype(np.float32), scales.reward)
            return joined, each.clip or None
    return scales, None
