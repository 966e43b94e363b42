"""A2C and REINFORCE: the gradient of their textbook losses, on both engines."""

import numpy as np
import pytest
import torch

from rollyard.algorithms.on_policy.advantages import rewards_to_go
from rollyard.algorithms.on_policy.learner import coefficients_at
from rollyard.algorithms.on_policy.update import Updater
from rollyard.config.registry import ALGORITHMS
from tests.workbench import Workbench


def test_rewards_to_go_worked_by_hand():
    rewards, ended = np.array([[1.0], [2], [4], [8]]), np.array([[False], [True], [False], [False]])
    assert rewards_to_go(rewards, ended, 0.5).ravel().tolist() == [2, 2, 8, 8]


@pytest.mark.parametrize("engine", ["torch", "compiled"])
@pytest.mark.parametrize("name", ["reinforce", "a2c"])
def test_an_update_is_one_step_along_the_textbook_gradient(name, engine):
    plain = {f"normalize_{each}": False for each in ("observations", "rewards", "advantages")}
    plain |= {"gae_lambda": 0, "level_critic": False} if name == "a2c" else {}
    params = ALGORITHMS[name].params(rollout_steps=40, engine=engine, **plain).as_ppo()
    bench = Workbench("CartPole-v1", policy={"hidden": []}, **params.model_dump())
    rollout, before = bench.collect(), bench.policy()._network.tensors
    features = rollout.inputs.features
    if name == "reinforce":
        returns = rewards_to_go(rollout.rewards, rollout.terminated, params.gamma)
        advantages = returns - returns.mean(axis=1, keepdims=True)
    else:
        values = bench.values(features.reshape(-1, 4)).reshape(41, -1)
        advantages = rollout.rewards + params.gamma * values[1:] * ~rollout.terminated - values[:-1]
    weight, bias = (torch.tensor(before[f"layers.0.{kind}"]) for kind in ("weight", "bias"))
    logits = torch.tensor(features[:-1]) @ weight.requires_grad_().T + bias.requires_grad_()
    chances = logits.log_softmax(-1).gather(-1, torch.tensor(rollout.raw_actions).long())[..., 0]
    (chances * torch.tensor(advantages)).mean().backward()

    updater = Updater(bench.network, params, "compiled", 0, algorithm=name)
    report = updater.update(rollout, coefficients_at(params, 0), bench.env_steps)
    # Adam's first step is the learning rate, along the gradient's sign.
    moved = bench.policy()._network.tensors["layers.0.weight"] - before["layers.0.weight"]
    np.testing.assert_allclose(moved, params.lr * weight.grad.sign(), rtol=0.1)
    assert ("value_loss" in report, "clip" in report) == (name == "a2c", False)
    if name == "reinforce":  # nothing else has a gradient
        norm = torch.cat([weight.grad.ravel(), bias.grad]).norm().item()
        assert report["grad_norm"] == pytest.approx(norm, rel=1e-3)
