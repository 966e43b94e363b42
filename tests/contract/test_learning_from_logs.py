"""The offline algorithms learn from all that logs hold."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from tests.datasets import logged
from tests.trials import trained


class Harvest(gymnasium.Env):
    """It shows the day. Taking much costs on the first, and pays on the second and last."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return np.float32([0]), {}

    def step(self, action):
        self.day += 1
        reward = float(action[0]) * (1 if self.day == 2 else -1)
        return np.float32([self.day]), reward, False, self.day == 2, {}


class Menu(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([1]), {"action_mask": np.int8([1, 1])}

    def step(self, action):
        return np.float32([1]), 0.0, True, False, {"action_mask": np.int8([1, 1])}


@pytest.mark.parametrize("name", ["marwil", "iql"])
def test_a_reward_at_the_time_limit_is_learned_without_next_observations(name, tmp_path):
    logged(Harvest(), 200).filter(regex="^(?!next)").to_csv(tmp_path / "log.csv", index=False)
    params = {"lr": 0.01, "minibatch_size": 128} | ({"tau": 0.5} if name == "iql" else {})
    trainer, _ = trained(f"{__name__}:Harvest", name, 20_000, dataset=tmp_path, params=params)
    first, last = (trainer.export_policy().act(np.float32([day]))[0] for day in range(2))
    assert first < -0.15 < 0.15 < last


def test_a_clone_prefers_what_the_teacher_took_whenever_it_was_allowed(tmp_path):
    is_offered = np.arange(50) < 10
    rows = {"episode": range(50), "obs": 1, "action": 1 * is_offered, "reward": 0, "terminated": 1}
    masks = {"action_mask_0": True, "action_mask_1": is_offered}
    pd.DataFrame(rows | masks).to_parquet(tmp_path / "log.parquet")
    params = {"lr": 0.01, "minibatch_size": 64}
    trainer, _ = trained(f"{__name__}:Menu", "bc", 2000, dataset=tmp_path, params=params)
    policy = trainer.export_policy()
    assert [policy.act([1], action_mask=mask) for mask in ([1, 1], [1, 0])] == [1, 0]
