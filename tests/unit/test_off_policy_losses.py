"""Each off-policy loss against numbers worked by hand, and the two engines against each other."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

from rollyard.algorithms.off_policy.acting import CompiledExplorer, TorchExplorer
from rollyard.algorithms.off_policy.learner import OffPolicyLearner
from rollyard.algorithms.off_policy.variant import ENTROPY, POLICY_LOSS, Q_MEAN, VALUE_LOSS
from rollyard.sampling.noise import draw_noise
from rollyard.training.learner import LearnerSettings
from tests.trials import experiment_of
from tests.unit.test_engines import assert_close

ENGINES = ["torch", "compiled"]
LEVER, DIAL = spaces.Discrete(2), spaces.Box(-1, 1, (1,))
ONE_NUMBER = spaces.Box(-9, 9, (1,))


def updater_of(name, action_space, policy, observation_space=ONE_NUMBER, seed=0, **params):
    params = {"minibatch_size": 1, "buffer_size": 8} | params
    experiment = experiment_of("A", algorithm=name, params=params, policy=policy, seed=seed)
    settings = LearnerSettings.of(experiment)
    network = OffPolicyLearner.new_network((observation_space, action_space), settings)
    return OffPolicyLearner(network, settings).updater


def by_hand(name, action_space, online, target, action, noise=(), allowed=True, **params):
    """One step of linear layers, from the observation 1 to 2, with reward 1 and discount 0.5.

    `online` and `target` give each layer's rows as their weights and then their bias. Nothing is
    learned, so the policy's loss meets the same critics.
    """
    plain = {} if name == "rainbow" else {"atoms": 1}
    plain |= {"saturation_cost": 0} if name in ("ddpg", "td3") else {}
    updater = updater_of(name, action_space, {"hidden": []}, **plain | params)
    for network, layers in zip(updater.agent, (online, target), strict=False):
        tables = {key: np.float32(rows) for key, rows in layers.items()}
        network.load_arrays({f"{key}.0.weight": rows[:, :-1] for key, rows in tables.items()})
        network.load_arrays({f"{key}.0.bias": rows[:, -1] for key, rows in tables.items()})
    batch, engine = updater._batch, updater.engine
    batch.inputs.features[:], batch.next_inputs.features[:] = 1, 2
    batch.raw_actions[:], batch.rewards[:], batch.discounts[:] = action, 1, 0.5
    batch.next_inputs.masks[:] = allowed
    noise = np.float32(noise).reshape(2, -1)
    engine.improve_values(batch, noise, 0.0, math.inf)
    if updater.network.variant.critics:
        engine.improve_policy(batch, noise, 0.0, math.inf)
    return updater, engine.diagnostics()


# At the observation 1 the online values are 1 and 3, and at 2 they are 2 and 4. The target's are
# then 10 and 6.
ONLINE, TARGET = {"actor": [[1, 0], [1, 2]]}, {"actor": [[5, 0], [3, 0]]}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("double_q", "allowed", "later"),
    [(False, True, 10), (True, True, 6), (True, [True, False], 10), (False, [False, True], 6)],
)
def test_dqn(engine, double_q, allowed, later):
    parts = {"double_q": double_q, "dueling": False, "engine": engine}
    updater, found = by_hand("dqn", LEVER, ONLINE, TARGET, 1, allowed=allowed, **parts)
    error = 3 - (1 + 0.5 * later)
    assert (found[VALUE_LOSS], found[Q_MEAN]) == (error**2, 3)
    assert updater.engine.errors().tolist() == [abs(error)]
    assert updater.optimizers.values.gradient.tolist() == [0, 2 * error, 0, 2 * error]


@pytest.mark.parametrize("engine", ENGINES)
def test_dueling_adds_the_state_value_to_advantages_with_a_mean_of_zero(engine):
    online, target = {"actor": [[1, 0], [1, 2], [0, 7]]}, {"actor": [[5, 0], [3, 0], [0, 4]]}
    _, found = by_hand("dqn", LEVER, online, target, 1, engine=engine)
    assert (found[Q_MEAN], found[VALUE_LOSS]) == (7 + 3 - 2, (8 - (1 + 0.5 * (4 + 6 - 8))) ** 2)


@pytest.mark.parametrize("engine", ENGINES)
def test_noisy_layers_add_a_product_of_signed_roots(engine):
    # Every scale starts at 0.5. The factors are 1 and 2 for the two outputs, and -3 for the input.
    parts = {"noisy": True, "dueling": False, "engine": engine}
    _, found = by_hand("dqn", LEVER, ONLINE, TARGET, 1, [[0, 0, 0], [1, 4, -9]], **parts)
    assert found[Q_MEAN] == (1 + 0.5 * 2 * -3) + (2 + 0.5 * 2)


@pytest.mark.parametrize("engine", ENGINES)
def test_rainbows_distribution_is_shifted_and_shared_between_atoms(engine):
    def rows(*probabilities):
        return {"actor": [[0, math.log(each)] for each in probabilities]}

    # The atoms are -2, 0 and 2. Action 1 is the better one, and its atoms move to 0, 1 and 2.
    online, target = rows(0.5, 0.3, 0.2, 0.1, 0.1, 0.8), rows(0.1, 0.1, 0.8, 0.2, 0.2, 0.6)
    parts = {"atoms": 3, "value_limit": 2, "dueling": False, "noisy": False, "engine": engine}
    _, found = by_hand("rainbow", LEVER, online, target, 0, **parts)
    assert found[Q_MEAN] == pytest.approx(-0.6, abs=1e-5)
    assert found[VALUE_LOSS] == pytest.approx(-0.3 * math.log(0.3) - 0.7 * math.log(0.2), abs=1e-5)


# The actor gives 0.5, and the target's 0.8. A critic's row is for the observation and the action.
CRITICS = {"critics.0": [[1, 2, 0]], "critics.1": [[0, 4, 1]]}
TARGET_CRITICS = {"critics.0": [[3, 1, 0]], "critics.1": [[1, 2, 0]]}
ACTOR, TARGET_ACTOR = {"actor": [[0, math.atanh(0.5)]]}, {"actor": [[0, math.atanh(0.8)]]}


@pytest.mark.parametrize("engine", ENGINES)
def test_ddpg(engine):
    online, target = CRITICS | ACTOR, TARGET_CRITICS | TARGET_ACTOR
    updater, found = by_hand("ddpg", DIAL, online, target, -1, [[9], [9]], engine=engine)
    assert found[VALUE_LOSS] == pytest.approx((-1 - (1 + 0.5 * 6.8)) ** 2)
    assert found[POLICY_LOSS] == pytest.approx(-2)
    assert updater.optimizers.policy.gradient.tolist() == pytest.approx([-2 * (1 - 0.5**2)] * 2)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_saturated_actor_is_drawn_back(engine):
    online, target = CRITICS | {"actor": [[0, 30]]}, TARGET_CRITICS | TARGET_ACTOR
    parts = {"saturation_cost": 0.01, "engine": engine}
    updater, found = by_hand("ddpg", DIAL, online, target, -1, [[9], [9]], **parts)
    assert found[POLICY_LOSS] == pytest.approx(0.01 * 30**2 - 3)
    assert updater.optimizers.policy.gradient.tolist() == pytest.approx([2 * 0.01 * 30] * 2)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("noise", "action"), [(-1, 0.6), (-9, 0.3), (2, 1.0)])
def test_td3_takes_the_lower_critic_at_a_smoothed_action(engine, noise, action):
    online, target = CRITICS | ACTOR, TARGET_CRITICS | TARGET_ACTOR
    _, found = by_hand("td3", DIAL, online, target, -1, [[noise], [9]], engine=engine)
    wanted = 1 + 0.5 * (2 + 2 * action)
    assert found[VALUE_LOSS] == pytest.approx(((-1 - wanted) ** 2 + (-3 - wanted) ** 2) / 2)
    assert found[POLICY_LOSS] == pytest.approx(-2)


@pytest.mark.parametrize("engine", ENGINES)
def test_without_pessimism_the_critics_take_turns(engine):
    online, target = CRITICS | ACTOR, TARGET_CRITICS | TARGET_ACTOR
    parts = {"engine": engine, "minibatch_size": 2}
    updater, _ = by_hand("td3", DIAL, online, target, -1, np.zeros((2, 2)), **parts)
    updater.agent.is_pessimistic[0] = False
    updater.engine.improve_values(updater._batch, np.zeros((2, 2), np.float32), 0.0, math.inf)
    # The targets' values are 6.8 and 3.6, and the critics' mean is -2.
    assert updater.engine.errors().tolist() == pytest.approx([1 + 3.4 + 2, 1 + 1.8 + 2])


@pytest.mark.parametrize("engine", ENGINES)
def test_sac(engine):
    # The mean is 0 and the standard deviation 2. The noise gives the actions 0.8 and then -0.5.
    online, noise = CRITICS | {"actor": [[0, 0], [0, math.log(2)]]}, np.arctanh([0.8, -0.5]) / 2
    parts = {"initial_alpha": 0.1, "engine": engine}
    updater, found = by_hand("sac", DIAL, online, TARGET_CRITICS, -1, noise, **parts)
    densities = np.exp(-(noise**2) / 2) / (2 * math.sqrt(math.tau)) / [1 - 0.8**2, 1 - 0.5**2]
    log_next, log_now = np.log(densities)
    wanted = 1 + 0.5 * (3.6 - 0.1 * log_next)
    assert found[VALUE_LOSS] == pytest.approx(((-1 - wanted) ** 2 + (-3 - wanted) ** 2) / 2)
    assert (found[POLICY_LOSS], found[ENTROPY]) == pytest.approx((0.1 * log_now + 1, -log_now))
    assert updater.optimizers.alpha.gradient.item() == pytest.approx(-log_now + 1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("is_masked", [False, True])
def test_discrete_sac(engine, is_masked):
    online = {"critics.0": [[1, 0], [3, 0]], "critics.1": [[2, 0], [2, 0]]}
    online["actor"] = [[0, math.log(0.25)], [0, math.log(0.75)]]
    target = {"critics.0": [[1, 0], [4, 0]], "critics.1": [[2, 0], [3, 0]]}
    parts = {"initial_alpha": 0.1, "engine": engine, "allowed": [True, not is_masked]}
    updater, found = by_hand("sac", LEVER, online, target, 1, **parts)
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    wanted = 1 + 0.5 * (2 if is_masked else 0.25 * 2 + 0.75 * 6 + 0.1 * entropy)
    assert found[VALUE_LOSS] == pytest.approx(((3 - wanted) ** 2 + (2 - wanted) ** 2) / 2, 1e-5)
    assert found[POLICY_LOSS] == pytest.approx(-(0.25 * 1 + 0.75 * 2) - 0.1 * entropy)
    assert updater.optimizers.alpha.gradient.item() == pytest.approx(
        entropy - math.log(2) / 2, 1e-5
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_categorical_critics_learn_the_distribution_of_the_one_with_the_lower_mean(engine):
    def rows(*probabilities):
        return [[0, 0, math.log(each)] for each in probabilities]

    # The atoms are -2, 0 and 2, and the step moves them to 0, 1 and 2.
    online = {"critics.0": rows(0.5, 0.3, 0.2), "critics.1": rows(0.1, 0.1, 0.8)} | ACTOR
    target = {"critics.0": rows(0.1, 0.1, 0.8), "critics.1": rows(0.2, 0.2, 0.6)} | TARGET_ACTOR
    parts = {"atoms": 3, "value_limit": 2, "engine": engine}
    _, found = by_hand("td3", DIAL, online, target, 0, [[0], [0]], **parts)
    losses = -np.log([[0.3, 0.2], [0.1, 0.8]]) @ [0.3, 0.7]
    assert found[VALUE_LOSS] == pytest.approx(losses.mean(), abs=1e-5)
    assert (found[Q_MEAN], found[POLICY_LOSS]) == pytest.approx(((-0.6 + 1.4) / 2, 0.6), abs=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_critics_hidden_units_keep_weights_of_length_one(engine):
    policy = {"hidden": [8, 8], "activation": "relu"}
    updater, _ = disturbed(("sac", DIAL, {}), policy, 5, 0, engine)
    updater._step(0.5, 10.0, 0)
    for critic in updater.network.critic_layers:
        *hidden, last = (weight.detach().norm(dim=1) for weight, _ in critic.terms)
        np.testing.assert_allclose(hidden, 1, atol=1e-5)
        assert not np.allclose(last, 1, atol=0.1)


def test_a_normalised_critic_stays_bounded_far_from_its_data():
    critic = updater_of("td3", DIAL, {"hidden": [8], "activation": "relu"}).network.critics[0]
    with torch.no_grad():
        near, far = critic(torch.tensor([[1e3, 1e3], [1e6, 1e6]]))
    np.testing.assert_allclose(near, far, atol=0.01)


levers = st.builds(spaces.Discrete, st.sampled_from([1, 2, 9]))
dials = st.builds(spaces.Box, st.just(-2), st.just(5), st.sampled_from([(1,), (3,), (9,)]))
switches = {name: st.booleans() for name in ("double_q", "dueling", "noisy")}
rainbows = st.fixed_dictionaries(switches | {"atoms": st.sampled_from([1, 2, 11])})
critics = {"critic_norm": st.booleans(), "unit_weights": st.booleans()}
heads = critics | {"atoms": st.sampled_from([1, 2, 48])}
agents = st.one_of(
    st.tuples(st.just("rainbow"), levers, rainbows),
    st.tuples(st.sampled_from(["ddpg", "td3"]), dials, st.fixed_dictionaries(heads)),
    st.tuples(
        st.just("sac"), dials, st.fixed_dictionaries(heads | {"initial_alpha": st.just(0.3)})
    ),
    st.tuples(
        st.just("sac"), levers, st.fixed_dictionaries(critics | {"initial_alpha": st.just(0.3)})
    ),
)
policies = st.fixed_dictionaries(
    {
        "hidden": st.lists(st.sampled_from([3, 32, 73]), max_size=2),
        "activation": st.sampled_from(["tanh", "relu"]),
    }
)
# Either side of the compiled engine's block of 64.
row_counts = st.sampled_from([1, 5, 64, 150])


def disturbed(agent, policy, rows, seed, engine):
    """An updater away from its starting point, whose minibatch is full of random numbers."""
    name, action_space, params = agent
    seen = spaces.Box(-1, 1, (3 + seed % 3,))
    params = params | {"minibatch_size": rows, "engine": engine}
    updater = updater_of(name, action_space, policy, seen, seed, **params)
    rng, batch = np.random.default_rng(seed), updater._batch
    updater.agent.is_pessimistic[0] = seed % 2
    for network in updater.agent[:2]:
        network.weights += torch.tensor(rng.normal(0, 0.1, len(network.weights))).float()
        network.project_weights()
        network.observation_mean += 0.3
        network.observation_std[0] = 0.1
    for inputs in (batch.inputs, batch.next_inputs):
        inputs.features[:] = rng.standard_normal(inputs.features.shape)
        inputs.masks[:] = rng.random(inputs.masks.shape) < 0.5
        inputs.masks[:, -1:] = True
    batch.raw_actions[:] = updater.network.decoder.random_decisions(rng, batch.inputs.masks)
    batch.rewards[:] = 3 * rng.standard_normal(rows)
    batch.discounts[:], batch.weights[:] = rng.choice([0, 0.9], rows), rng.random(rows)
    return updater, rng


@given(agents, policies, row_counts, st.integers(0, 1000))
@example(("sac", DIAL, {}), {"hidden": [128, 256], "activation": "relu"}, 150, 0)  # skips zeros
def test_the_engines_make_the_same_updates(agent, policy, rows, seed):
    results = []
    for engine in ENGINES:
        updater, rng = disturbed(agent, policy, rows, seed, engine)
        before = updater.network.weights.clone()
        for step in range(2):
            updater._noise[:] = rng.standard_normal(updater._noise.shape)
            updater._step(1e-4, 10.0, 1000 * step)
        gradients = [adam.gradient for adam in updater.optimizers if len(adam.gradient)]
        found = updater.engine.errors(), updater.engine.diagnostics(), updater.agent.log_alpha
        results.append((updater.network.weights - before, *found, *gradients))
    (our_change, *ours), (their_change, *theirs) = results
    assert (our_change - their_change).norm() <= 0.02 * their_change.norm()
    for one, other in zip(ours, theirs, strict=True):
        assert_close(one, other, 1e-3)


@pytest.mark.parametrize(("rows", "updates_per_step"), [(32, 0.3), (700, 1)])
def test_q_learning_in_one_call_equals_one_update_at_a_time(rows, updates_per_step):
    params = {"minibatch_size": rows, "updates_per_step": updates_per_step, "learning_starts": 1}
    params |= {"target_update_steps": 50, "engine": "compiled"}
    experiment = experiment_of("CartPole-v1", algorithm="dqn", params=params)
    trainers = [experiment.spec.build_trainer(experiment, None) for _ in range(2)]
    at_once, singly = (trainer.learner.updater for trainer in trainers)
    assert at_once._repeated is not None
    singly._repeated = None
    for trainer in trainers:
        trainer.train_until(192)
        trainer.close()
    for one, other in zip(at_once.agent[:2], singly.agent[:2], strict=True):
        np.testing.assert_allclose(one.weights, other.weights, atol=1e-6)
    assert not torch.equal(at_once.network.weights, at_once.agent.target.weights)
    assert at_once.totals == singly.totals
    assert at_once.optimizers.values.steps == int(192 * updates_per_step)
    assert at_once.metrics() == pytest.approx(singly.metrics())


@given(agents, policies, row_counts, st.integers(0, 1000), st.sampled_from([0.0, 0.3, 1.0]))
def test_the_engines_take_the_same_legal_actions(agent, policy, rows, seed, epsilon):
    updater, rng = disturbed(agent, policy, rows, seed, "torch")
    inputs, noise = updater._batch.inputs, draw_noise(rng, updater.network.decoder, rows)
    results = []
    for kind in (TorchExplorer, CompiledExplorer):
        actor, raw_actions = kind(updater.network, rows, lambda _: epsilon), np.empty_like(noise)
        actor.start_rollout(np.random.default_rng(seed), 0)
        values = actor.act(inputs, noise, raw_actions, None)
        np.testing.assert_allclose(values, updater.network.decoder.to_values(raw_actions))
        results.append(raw_actions)
    np.testing.assert_allclose(*results, atol=1e-3)
    if inputs.masks.size:
        assert np.take_along_axis(inputs.masks, raw_actions.astype(int), axis=1).all()
