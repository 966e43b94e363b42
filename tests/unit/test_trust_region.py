"""TRPO: its step is the natural gradient's, and keeps to the bound on the KL divergence."""

import copy

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal, kl_divergence

from rollyard.algorithms.on_policy.learner import coefficients_at
from rollyard.algorithms.on_policy.trust_region import conjugate_gradient
from rollyard.nn.network import InputTensors
from tests.tasks import Recall
from tests.trials import trained, trainer_of
from tests.unit.test_learning_tasks import replay

SMALL = {"num_envs": 4, "rollout_steps": 64, "epochs": 2, "normalize_observations": False}


def test_conjugate_gradient_solves_a_system_in_as_many_steps_as_it_has_rows():
    matrix, b = torch.tensor([[4.0, 1], [1, 3]]), torch.tensor([1.0, 2])
    assert conjugate_gradient(matrix.mv, b, 2).tolist() == pytest.approx([1 / 11, 7 / 11])


def outputs_of(network, rollout):
    rows = rollout.inputs.map(
        lambda part: part[:-1].reshape(rollout.is_transition.size, part.shape[2])
    )
    inputs = InputTensors.of(rows)
    with torch.no_grad():
        outputs, log_std = network.outputs(network.embed(inputs)[0])
    options = network.decoder.num_options
    return (
        outputs[:, :options].where(inputs.masks, -1e9),
        outputs[:, options:],
        log_std.detach().exp(),
    )


@pytest.mark.parametrize("bound", [0.001, 0.05])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "tests.known_envs:Simulator"])
def test_every_update_moves_the_policy_and_never_past_the_bound(env, bound):
    with trainer_of(env, "trpo", params=SMALL | {"target_kl": bound, "lr": 0.05}) as trainer:
        params = trainer.learner.updater.params
        for update in range(5):
            rollout = trainer.sampler.collector.collect(64, params, 256 * update)
            old = outputs_of(trainer.learner.network, rollout)
            report = trainer.learner.updater.update(
                rollout, coefficients_at(params, 0), 256 * update
            )
            new = outputs_of(trainer.learner.network, rollout)
            kl = kl_divergence(Normal(*old[1:]), Normal(*new[1:])).sum(1)
            if old[0].numel():
                kl += kl_divergence(Categorical(logits=old[0]), Categorical(logits=new[0]))
            assert 0.1 * bound < kl.mean() <= bound * 1.001
            assert report["approx_kl"] == pytest.approx(float(kl.mean()), rel=0.01)
            assert report["policy_loss"] < 0


def test_the_step_of_a_linear_gaussian_policy_is_the_natural_gradient_worked_by_hand():
    params = SMALL | {"gamma": 0, "normalize_rewards": False, "cg_damping": 1e-6, "target_kl": 1e-3}
    with trainer_of("Pendulum-v1", "trpo", params=params, policy={"hidden": []}) as trainer:
        trainer.learner.network.critic.terms[0][
            0
        ].data.zero_()  # so that the advantages are the rewards
        rollout = trainer.sampler.collector.collect(64, trainer.learner.updater.params, 0)
        before = copy.deepcopy(trainer.learner.network.weights[:5])
        z = (
            rollout.raw_actions.ravel()
            - outputs_of(trainer.learner.network, rollout)[1].numpy().ravel()
        )
        trainer.learner.updater.update(
            rollout, coefficients_at(trainer.learner.updater.params, 0), 0
        )
        step = (trainer.learner.network.weights[:5] - before).numpy()
    x = np.c_[rollout.inputs.features[:-1].reshape(-1, 3), np.ones(len(z))]
    advantages = rollout.rewards.ravel() - rollout.rewards.mean()
    # With a standard deviation of 1, the Fisher matrix is 2 for its log, and x'x for the mean.
    natural = np.r_[np.mean(advantages * (z**2 - 1)) / 2, np.linalg.lstsq(x, advantages * z)[0]]
    assert step / np.linalg.norm(step) == pytest.approx(natural / np.linalg.norm(natural), abs=0.02)


def test_it_learns_through_a_memory():
    params = SMALL | {"target_kl": 0.03}
    trainer, _ = trained(
        "tests.tasks:Recall", "trpo", 4000, params=params, policy={"memory": "gru"}
    )
    assert replay(trainer.export_policy(), Recall()) == 1
