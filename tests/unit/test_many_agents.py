"""Memory grows no faster than the number of agents, and `check` knows how much it is."""

import contextlib
import tracemalloc

import numpy as np
import pytest

from rollyard.algorithms.multi_agent import central_critic
from rollyard.algorithms.multi_agent.states import side_by_side
from rollyard.tasks.env.multi.roster import Roster
from tests.trials import experiment_of, trainer_of
from tests.unit.test_agent_rollouts import experiment_on, sampled, with_states

SWARM = "benchmarks.crowds:Swarm"
SMALL = {
    "mappo": {"num_envs": 2, "rollout_steps": 20, "epochs": 1, "minibatch_size": 64},
    "qmix": {"num_envs": 2, "buffer_size": 16, "learning_starts": 1, "minibatch_size": 32},
}
SMALL["maddpg"] = SMALL["qmix"]


def held_and_estimated(algorithm, agents):
    """The most bytes of arrays in a first rollout and update, and those that `check` expects."""
    settings = {"algorithm": algorithm, "params": SMALL[algorithm], "env_config.size": agents}
    experiment = experiment_of(SWARM, agents={}, **settings)
    tracemalloc.start()
    try:
        with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as trainer:
            trainer.train_until(1)
            held, envs = tracemalloc.get_traced_memory()[1], trainer.sampler._envs
    finally:
        tracemalloc.stop()
    roster = Roster.of(envs.spaces, experiment.agents)
    return held, sum(experiment.spec.memory_needs(experiment, envs, roster).values())


@pytest.mark.parametrize("algorithm", SMALL)
def test_five_times_the_agents_take_at_most_five_times_the_memory(algorithm, monkeypatch):
    monkeypatch.setattr(central_critic, "NUMBERS_AT_ONCE", 2**16)
    with trainer_of(SWARM, algorithm, params=SMALL[algorithm], **{"env_config.size": 2}) as first:
        first.train_until(1)  # it imports and compiles
    (few, _), (many, estimated) = (held_and_estimated(algorithm, count) for count in (30, 150))
    assert many < 5 * few
    assert many / 5 < estimated < many


@pytest.mark.parametrize(
    ("params", "policy"), [({"target_kl": 1e-3}, {}), ({"sequence_steps": 3}, {"memory": "gru"})]
)
def test_mappo_learns_the_same_from_a_few_minibatches_at_a_time(params, policy, monkeypatch):
    def after_training():
        settings = {"params": SMALL["mappo"] | {"epochs": 3} | params, "env_config.size": 7}
        with trainer_of(SWARM, "mappo", policy=policy, **settings) as trainer:
            metrics = trainer.train_until(80).metrics | {"speed/sampling_share": 0}
            return metrics, trainer.learner.networks[0].weights.numpy()

    metrics, weights = after_training()
    monkeypatch.setattr(central_critic, "NUMBERS_AT_ONCE", 2 * 64 * (8 + 7 + 56))
    in_parts = after_training()
    assert in_parts[0] == pytest.approx(metrics, rel=1e-4, abs=1e-7)
    assert in_parts[1] == pytest.approx(weights, abs=1e-6)


def test_the_rows_of_several_env_runners_keep_their_own_states():
    replies = sampled(experiment_on("Shifts", algorithm="mappo"), 6, 6)
    tables = [reply.states for reply in replies]
    joined = side_by_side([reply.rollouts[1] for reply in replies], tables)
    for inputs in (joined.inputs, joined.final_inputs):
        times, states = with_states(inputs, np.concatenate(tables)).features.T
        assert times.tolist() == (-states).tolist()
    assert joined.inputs.features[0, :, 0].tolist() == [0, 1]
