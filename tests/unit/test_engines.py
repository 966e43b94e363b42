import math
import threading
import time

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rollyard.algorithms.on_policy.compiled.actor import CompiledActor
from rollyard.algorithms.on_policy.compiled.engine import CompiledEngine
from rollyard.algorithms.on_policy.engine import Batch, Coefficients
from rollyard.algorithms.on_policy.minibatches import minibatch_bounds
from rollyard.algorithms.on_policy.torch_engine import TorchActor, TorchEngine, ppo_loss
from rollyard.config.schema import PolicySettings
from rollyard.nn.adam import ADAM_EPSILON, AdamState
from rollyard.nn.building import build_network
from rollyard.nn.compiled.second_core import (
    SecondCore,
    cancel_or_await_job,
    claim_job,
    finish_job,
    post_job,
)
from rollyard.nn.network import InputTensors
from rollyard.nn.placement import choose_engine
from rollyard.sampling.noise import draw_noise
from tests.random_spaces import nested_spaces

PLAIN = Coefficients(1e-3, 0.2, 0.01, 0.5, 0.5, math.inf)

policies = st.builds(
    PolicySettings,
    hidden=st.lists(st.sampled_from([1, 7, 32, 73]), max_size=3),
    activation=st.sampled_from(["tanh", "relu"]),
    log_std_init=st.sampled_from([-1.0, 0.0]),
)
coefficients = st.builds(
    Coefficients,
    lr=st.sampled_from([1e-4, 1e-3]),
    clip=st.sampled_from([0.1, 0.3]),
    entropy_coef=st.sampled_from([0.0, 0.05]),
    value_coef=st.sampled_from([0.0, 0.5]),
    max_grad_norm=st.sampled_from([0.1, math.inf]),
    target_kl=st.just(math.inf),
)
# Either side of the compiled engine's block of 64.
row_counts = st.sampled_from([1, 5, 64, 257, 600])


def make_network(action_space, policy, seed):
    """Away from its starting point, with a normaliser that shifts, scales and clips."""
    network = build_network(spaces.Box(-1, 1, (3 + seed % 3,)), action_space, policy, seed)
    noise = np.random.default_rng(seed).normal(0, 0.1, len(network.weights))
    network.weights += torch.tensor(noise, dtype=torch.float32)
    network.observation_mean += 0.3
    network.observation_std[0] = 0.1
    return network


def act(actor, network, rows, seed):
    rng = np.random.default_rng(seed)
    decoder = network.decoder
    inputs = network.encoder.blank(rows, decoder.num_options)
    inputs.features[:] = rng.standard_normal(inputs.features.shape)
    # About half of the options are allowed, and at least one of each choice.
    inputs.masks[:] = rng.random(inputs.masks.shape) < 0.5
    allowed = decoder.option_starts[:-1] + rng.integers(
        decoder.choices, size=(rows, len(decoder.choices))
    )
    np.put_along_axis(inputs.masks, allowed, True, axis=1)
    noise = draw_noise(rng, network.decoder, rows)
    raw_actions, log_probs = np.empty_like(noise), np.empty(rows, np.float32)
    return inputs, raw_actions, log_probs, actor.act(inputs, noise, raw_actions, log_probs)


def make_batch(network, rows, seed):
    inputs, raw_actions, log_probs, _ = act(TorchActor(network, rows), network, rows, seed)
    staleness, advantages, targets = np.random.default_rng(seed).standard_normal(
        (3, rows), np.float32
    )
    starts = np.ones(rows, bool)
    return Batch(inputs, starts, raw_actions, log_probs + 0.3 * staleness, advantages, targets)


def update(engine_class, network, batch, minibatch_size, epochs, coefficients):
    adam, rows = AdamState.fresh(network.weights), len(batch.log_probs)
    order = np.stack([np.random.default_rng(epoch).permutation(rows) for epoch in range(epochs)])
    engine = engine_class(network, adam)
    batch = batch._replace(inputs=engine.hold(batch.inputs))
    return adam, engine.update(batch, order, minibatch_bounds(rows, minibatch_size), coefficients)


def assert_close(ours, theirs, share):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=share * np.abs(theirs).max() + 1e-6)


@given(nested_spaces, policies, coefficients, row_counts, st.integers(0, 1000))
def test_the_engines_find_the_same_gradient(space, policy, coefficients, rows, seed):
    results = []
    for engine in (CompiledEngine, TorchEngine):
        network = make_network(space, policy, seed)
        results.append(
            update(engine, network, make_batch(network, rows, seed), rows, 1, coefficients)
        )
    (ours, our_diagnostics), (theirs, their_diagnostics) = results
    assert_close(ours.gradient, theirs.gradient, 1e-4)
    assert our_diagnostics == pytest.approx(their_diagnostics, rel=1e-4, abs=1e-5)


@given(nested_spaces, policies, coefficients, row_counts, st.integers(0, 1000))
def test_the_engines_make_the_same_update(space, policy, coefficients, rows, seed):
    results = []
    for engine in (CompiledEngine, TorchEngine):
        network = make_network(space, policy, seed)
        before, batch = network.weights.clone(), make_batch(network, rows, seed)
        adam, _ = update(engine, network, batch, rows // 2 + 1, 3, coefficients)
        critic = engine(network, adam)
        values = critic.values(critic.hold(batch.inputs))
        moments = adam.first_moment, adam.second_moment
        results.append((network.weights - before, *moments, values, adam.steps))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, 2e-3)


@given(nested_spaces, policies, row_counts, st.integers(0, 1000))
def test_the_engines_take_the_same_actions(space, policy, rows, seed):
    network = make_network(space, policy, seed)
    inputs, *compiled = act(CompiledActor(network, rows), network, rows, seed)
    _, *reference = act(TorchActor(network, rows), network, rows, seed)
    for ours, theirs in zip(compiled, reference, strict=True):
        assert_close(ours, theirs, 1e-4)
    raw_actions, log_probs, values = compiled
    tensors = InputTensors.of(inputs)
    distribution = network.distribution(network.embed(tensors)[0], tensors.masks)
    assert_close(log_probs, distribution.log_prob(torch.from_numpy(raw_actions)).detach(), 1e-4)
    np.testing.assert_allclose(
        values, network.decoder.to_values(raw_actions), rtol=1e-12, atol=1e-12
    )
    starts = network.decoder.option_starts[:-1]
    picked = starts + raw_actions[:, : len(starts)].astype(int)
    assert np.take_along_axis(inputs.masks, picked, axis=1).all()


@pytest.mark.parametrize("noise", [0, np.nextafter(np.float32(1), np.float32(0))])
def test_the_most_extreme_draw_is_still_an_allowed_action(noise):
    network = make_network(spaces.Discrete(40), PolicySettings(), 0)
    inputs = network.encoder.blank(200, 40)
    inputs.features[:] = np.random.default_rng(0).standard_normal(inputs.features.shape)
    inputs.masks[:, [0, -1]] = False
    draws, log_probs = np.full((200, 1), noise, np.float32), np.empty(200, np.float32)
    for actor in (CompiledActor(network, 200), TorchActor(network, 200)):
        values = actor.act(inputs, draws, np.empty_like(draws), log_probs)
        assert set(values.ravel()) == {38 if noise else 1}


def test_the_optimiser_on_flat_tensors_is_torchs_adam_with_clipping():
    ours, theirs = (make_network(spaces.Box(-1, 1, (2,)), PolicySettings(), 0) for _ in range(2))
    batch = make_batch(ours, 50, 0)
    update(TorchEngine, ours, batch, 50, 5, PLAIN)
    optimizer = torch.optim.Adam(theirs.parameters(), PLAIN.lr, eps=ADAM_EPSILON)
    inputs, others = InputTensors.of(batch.inputs), list(map(torch.from_numpy, batch[2:]))
    for _ in range(5):
        optimizer.zero_grad()
        ppo_loss(theirs, inputs, batch.sequence_starts, *others, PLAIN)[0].backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), PLAIN.max_grad_norm)
        optimizer.step()
    torch.testing.assert_close(ours.weights, theirs.weights, atol=2e-6, rtol=0)


@pytest.mark.parametrize("engine", [CompiledEngine, TorchEngine])
@pytest.mark.parametrize(("target_kl", "epochs"), [(1e-3, 1), (math.inf, 4)])
def test_the_kl_target_ends_an_update_after_the_epoch_that_passes_it(engine, target_kl, epochs):
    network = make_network(spaces.Discrete(3), PolicySettings(), 0)
    coefficients = PLAIN._replace(target_kl=target_kl)
    adam, diagnostics = update(engine, network, make_batch(network, 60, 0), 20, 4, coefficients)
    assert (diagnostics.epochs, adam.steps) == (epochs, 3 * epochs)


def test_a_second_thread_changes_nothing_in_an_update():
    def trained(has_second_core):
        network = make_network(spaces.Box(-1, 1, (2,)), PolicySettings(), 0)
        engine = CompiledEngine(network, AdamState.fresh(network.weights), has_second_core)
        batch, order = make_batch(network, 600, 0), np.tile(np.arange(600), (20, 1))
        reports = [engine.update(batch, order, minibatch_bounds(600, 70), PLAIN) for _ in range(8)]
        return reports, network.weights.tolist()

    assert trained(True) == trained(False)


def test_a_job_that_the_helper_has_claimed_is_waited_for_and_done_once():
    done, is_claimed, second_core = [], threading.Event(), SecondCore(is_allowed=True)

    def work(job_slot, is_helper):
        if is_helper:
            job = claim_job(job_slot)
            is_claimed.set()
            time.sleep(0.05)
            done.append(job)
            finish_job(job_slot)
            return claim_job(job_slot)
        post_job(job_slot, 7)
        assert is_claimed.wait(60)
        return cancel_or_await_job(job_slot, 7), list(done)

    assert second_core.run(
        lambda job_slot, _: (post_job(job_slot, 3), cancel_or_await_job(job_slot, 3))[1]
    )  # alone
    assert second_core.run(work) == (False, [7])


@pytest.mark.parametrize(
    ("hidden", "asked", "engine"),
    [([512], "auto", "compiled"), ([513], "auto", "torch"), ([513], "compiled", "compiled")],
)
def test_a_very_wide_network_is_left_to_torch(hidden, asked, engine):
    network = make_network(spaces.Discrete(2), PolicySettings(hidden=hidden), 0)
    assert choose_engine(asked, network) == engine


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_makes_the_update_that_a_cpu_does():
    on_cpu, on_gpu = (make_network(spaces.Box(-1, 1, (2,)), PolicySettings(), 0) for _ in range(2))
    batch = make_batch(on_cpu, 64, 0)
    on_gpu.move_to(torch.device("cuda"))
    for network in (on_cpu, on_gpu):
        update(TorchEngine, network, batch, 16, 2, PLAIN)
    np.testing.assert_allclose(on_gpu.snapshot().weights, on_cpu.snapshot().weights, atol=1e-4)
