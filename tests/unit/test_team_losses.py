"""The losses of VDN, QMIX and MADDPG by hand, and the two engines against each other."""

import contextlib
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.algorithms.multi_agent.identity import Identities
from rollyard.algorithms.multi_agent.joint.losses import Central, TeamBatch, mixed
from rollyard.algorithms.multi_agent.replay_learners import JointLearner
from rollyard.algorithms.multi_agent.team_learner import TeamLayout
from rollyard.environment.spaces.inputs import Inputs
from rollyard.tasks.env.multi.roster import Roster
from rollyard.training.learner import LearnerSettings
from tests.trials import experiment_of, trainer_of

CPU = torch.device("cpu")


def learner_of(algorithm, counts, actions, steps, engine, hidden=(), width=1, state=1, **params):
    """A policy for each of `counts`, with that many agents and that action space."""
    params |= {"engine": engine, "minibatch_size": steps, "normalize_observations": False}
    experiment = experiment_of(
        "A", algorithm=algorithm, params=params, policy={"hidden": list(hidden)}
    )
    policies = {f"p{i}": [f"p{i}_{j}" for j in range(count)] for i, count in enumerate(counts)}
    edges = np.cumsum([0, *counts]).tolist()
    layout = TeamLayout(
        Roster(policies, {}, []),
        [(spaces.Box(-9, 9, (width + i,)), each) for i, each in enumerate(actions)],
        list(map(slice, edges, edges[1:])),
        state,
        [Identities(np.zeros((count, 0), np.float32), 1) for count in counts],
    )
    return JointLearner(layout, LearnerSettings.of(experiment), experiment.agents, CPU).updaters[0]


def floats(values):
    return np.array(values, np.float32)


def inputs_of(features, masks):
    empty = np.zeros((len(features), 0))
    return Inputs(floats(features), empty.astype(np.uint8), np.array(masks, bool), floats(empty))


def set_layer(layers, weight, bias):
    layers.linears[0].weight.data[:] = torch.tensor(weight)
    layers.linears[0].bias.data[:] = torch.tensor(bias)


@pytest.mark.parametrize("engine", ["torch", "compiled"])
def test_vdn_adds_up_the_values_of_those_who_act(engine):
    learner = learner_of("vdn", [3], [spaces.Discrete(2)], 1, engine)
    set_layer(learner.online.policies[0].actor, [[1.0], [2.0]], [0.0, 0.0])  # x and 2x
    set_layer(learner.target.policies[0].actor, [[30.0], [10.0]], [0.0, 0.0])
    batch = TeamBatch(
        [inputs_of([[1], [2], [7]], [[1, 1]] * 3)],
        [floats([[0], [1], [1]])],
        floats([[1, 1, 0]]),
        floats([[0] * 4]),
        floats([1]),
        floats([0.5]),
        [inputs_of([[1], [2], [7]], [[1, 1], [1, 0], [1, 1]])],
        floats([[1, 1, 0]]),
        floats([[0] * 4]),
    )
    # The online network picks action 1 and, under the mask, action 0. The target values them.
    error = (1 + 4) - (1 + 0.5 * (10 + 60))
    assert list(map(float, learner.engine.team_value_gradients(batch))) == [error**2, 5]
    assert learner.adams[0].gradient.tolist() == [2 * error * each for each in (1, 2, 1, 1)]


def test_the_mixer_by_hand_and_that_it_rises_with_each_value():
    central = Central([1, 9], "relu", CPU)
    # Two agents and two units: their first weights, the bias, the second weights and the last bias.
    set_layer(central.layers, [[1.0]] * 9, [0.0, -3, 2, -1, -1, -9, -3, 2, 4])
    total = mixed(torch.tensor([[1.0, 2.0]]), central, torch.ones(1, 1))
    hidden = 1 * 1 + 2 * 3 + 0, math.expm1(1 * 2 + 2 * 0 - 8)
    assert total.item() == pytest.approx(2 * hidden[0] + 3 * hidden[1] + 5)
    torch.manual_seed(0)
    values = torch.randn(200, 3, requires_grad=True)
    mixed(values, Central([4, 16, 41], "relu", CPU), 3 * torch.randn(200, 4)).sum().backward()
    assert values.grad.min() > 0


@pytest.mark.parametrize("engine", ["torch", "compiled"])
def test_maddpg_gives_each_agent_its_own_value_and_changes_only_its_own_action(engine):
    learner = learner_of("maddpg", [2], [spaces.Box(-1, 1, (1,))], 1, engine, state=0)
    for networks, scale in ((learner.online, 1), (learner.target, 2)):
        set_layer(networks.policies[0].actor, [[1.0 * scale]], [0.0])
        # After the two flags come the actions a and b. The values are a + 2b and 3a - b.
        set_layer(networks.central.layers, [[0.0, 0, scale, 2 * scale], [0, 0, 3, -1]], [0.0, 0])
    shown, ones = [inputs_of([[0.1], [0.2]], np.zeros((2, 0)))], floats([[1, 1]])
    batch = TeamBatch(
        shown,
        [floats([[0.5], [-1]])],
        ones,
        ones,
        floats([[1, -1]]),
        floats([0.5]),
        shown,
        ones,
        ones,
    )
    a, b = math.tanh(0.2), math.tanh(0.4)
    errors = -1.5 - (1 + 0.5 * (2 * a + 4 * b)), 2.5 - (-1 + 0.5 * (3 * a - b))
    loss, value = map(float, learner.engine.critic_gradient(batch))
    assert (loss, value) == pytest.approx([np.square(errors).mean(), 0.5], rel=1e-5)
    values, penalty = (math.tanh(0.1) - 2, 1.5 - math.tanh(0.2)), 1e-3 * (0.01 + 0.04) / 2
    loss = float(learner.engine.actor_gradients(batch, [np.zeros((2, 0), np.float32)]))
    assert loss == pytest.approx(penalty - np.mean(values), rel=1e-5)


@settings(max_examples=30)
@given(
    algorithm=st.sampled_from(["vdn", "qmix", "maddpg"]),
    policies=st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 5), st.booleans()), min_size=1, max_size=3
    ),
    hidden=st.lists(st.sampled_from([3, 20, 128]), max_size=2),
    steps=st.sampled_from([1, 7, 100]),
)
def test_the_compiled_gradients_equal_autograd(algorithm, policies, hidden, steps):
    counts, rng = [count for count, *_ in policies], np.random.default_rng(0)
    actions = [
        spaces.Box(-1, 1, (size,)) if is_box and algorithm == "maddpg" else spaces.Discrete(size)
        for _, size, is_box in policies
    ]
    learners = [
        learner_of(algorithm, counts, actions, steps, engine, hidden, width=3, state=4)
        for engine in ("torch", "compiled")
    ]
    for each in zip(*(learner._target_weights for learner in learners), strict=True):
        shift = torch.tensor(rng.normal(0, 0.05, len(each[0])), dtype=torch.float32)
        for weights in each:
            weights += shift

    def step():
        inputs = []
        for index, (count, space) in enumerate(zip(counts, actions, strict=True)):
            masks = rng.random((steps * count, getattr(space, "n", 0))) < 0.7
            masks[:, :1] = True
            inputs.append(inputs_of(rng.normal(size=(steps * count, 3 + index)), masks))
        acting = floats(rng.random((steps, sum(counts))) < 0.8)
        return inputs, acting, floats(rng.normal(size=(steps, sum(counts) + 4)))

    raw_actions = []
    for count, space in zip(counts, actions, strict=True):
        space.seed(0)
        raw_actions.append(floats([np.ravel(space.sample()) for _ in range(steps * count)]))
    (inputs, *now), shape = step(), (steps, sum(counts)) if algorithm == "maddpg" else steps
    batch = TeamBatch(
        inputs,
        raw_actions,
        *now,
        floats(rng.normal(size=shape)),
        floats(rng.random(steps)),
        *step(),
    )
    gumbels = [floats(rng.gumbel(size=each.masks.shape)) for each in inputs]

    def compare(call, networks):
        reference, compiled = (
            torch.tensor(call(learner.engine)).double().numpy() for learner in learners
        )
        assert compiled == pytest.approx(reference, rel=1e-3, abs=1e-5)
        for expected, got in zip(*(learner.adams[networks] for learner in learners), strict=True):
            assert (
                got.gradient - expected.gradient
            ).norm() <= 1e-3 * expected.gradient.norm() + 1e-6

    if algorithm == "maddpg":
        compare(lambda engine: engine.critic_gradient(batch), slice(-1, None))
        compare(lambda engine: [engine.actor_gradients(batch, gumbels)], slice(-1))
    else:
        compare(lambda engine: engine.team_value_gradients(batch), slice(None))


def test_each_agents_rewards_add_up_over_n_steps_and_stop_at_a_time_limit():
    params = {
        "num_envs": 2,
        "n_step": 3,
        "gamma": 0.5,
        "normalize_rewards": False,
        "buffer_size": 30,
        "rollout_steps": 5,
    }
    with trainer_of("tests.games:Shifts", "maddpg", params=params) as trainer:
        trainer.train_until(100)
        batch = trainer.learner.updaters[0].draw()
    times = batch.inputs[1].features[:, 0].tolist()
    found = dict(zip(times, np.c_[batch.rewards, batch.discounts].tolist(), strict=True))
    assert found == {
        0: [1 + 1, 10 + 10 + 7.5, 0, 1 / 8],
        1: [2, 20 + 15 + 10, 100, 1 / 8],
        2: [0, 30 + 20 + 12.5, 200 + 125, 1 / 8],
        3: [0, 40 + 25, 400 + 250, 1 / 4],
        4: [0, 50, 500, 1 / 2],
    }


def test_mappo_learns_the_same_on_both_engines_and_only_its_critic_sees_the_state():
    def network(engine):
        params = {"engine": engine, "num_envs": 3, "rollout_steps": 7, "epochs": 2}
        with contextlib.ExitStack() as stack:
            trainer = stack.enter_context(trainer_of("tests.games:Repeat", "mappo", params=params))
            trainer.train_until(42)
            return trainer.learner.networks[0]

    reference, compiled = network("torch"), network("compiled")
    assert torch.allclose(reference.weights, compiled.weights, atol=2e-4)
    assert [each.linears[0].in_features for each in (compiled.actor, compiled.critic)] == [
        3 + 2,
        5 + 6,
    ]
