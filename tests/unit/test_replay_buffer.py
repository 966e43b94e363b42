"""The replay buffer gives back what the envs did, however it is filled."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rollyard.algorithms.off_policy.logged_steps import rollouts_of
from rollyard.algorithms.off_policy.params import DQNParams
from rollyard.algorithms.off_policy.replay import ReplayBuffer, Returns
from rollyard.algorithms.on_policy.params import PPOParams
from rollyard.algorithms.on_policy.torch_engine import TorchActor
from rollyard.config.schema import PolicySettings
from rollyard.data.reading import read_dataset
from rollyard.environment.source import EnvSource
from rollyard.nn.building import build_network
from rollyard.sampling.collector import Collector
from rollyard.training.checkpoint import read_state, write_state
from tests.datasets import logged
from tests.trials import trainer_of

GAMMA = 0.5
EVENLY = (np.arange(4000) + 0.5) / 4000


class Numbered(gymnasium.Env):
    """It shows which episode it is in, the time, when the episode will end, and whether for good.

    A transition can therefore be checked against its own observation.
    """

    observation_space, action_space = spaces.Box(0, 1e6, (4,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        name, length, terminates = self.np_random.integers([1, 1, 0], [10**6, 9, 2])
        self.shown = np.float32([name, 0, length, terminates])
        return self.shown.copy(), self._info()

    def step(self, action):
        self.shown[1] += 1
        _, time, length, terminates = self.shown
        flags = (time == length and bool(flag) for flag in (terminates, not terminates))
        return self.shown.copy(), float(time), *flags, self._info()

    def _info(self):
        return {"action_mask": np.arange(3) != self.shown[1] % 3}


def vector_of(mode):
    return lambda num_envs: gymnasium.vector.SyncVectorEnv(
        [Numbered] * num_envs, autoreset_mode=mode
    )


def filled(env, size, envs, frames, steps, rollouts, for_hindsight=False, lost=None):
    batch = EnvSource(env).with_final_masks().training_batch(envs)
    network = build_network(
        batch.encoder.space, batch.decoder.space, PolicySettings(frames=frames), 0
    )
    collector = Collector(batch, TorchActor(network, envs), 0, for_hindsight=for_hindsight)
    buffer, stored = ReplayBuffer(size, envs, batch.inputs, 1, frames), 0
    for index in range(rollouts):
        rollout = collector.collect(steps, PPOParams(), index)
        if index != lost:
            buffer.add(rollout, np.zeros(rollout.is_transition.shape), 0, math.inf)
            stored += rollout.env_steps
    return buffer, stored


def drawn(buffer, n_step=1):
    batch = buffer.blank(len(EVENLY))
    buffer.draw(EVENLY.copy(), Returns(n_step, GAMMA, 1.0, 0.0), batch)
    return batch


def check_transitions(batch, frames, n_step, has_masks=True):
    """Returns how many steps each return covers, and how many it could have."""
    before, after = (each.features.reshape(-1, frames, 4) for each in (batch[0], batch[4]))
    name, time, length, terminates = before[:, -1].T
    # Each step pays its time, so the sum says how many steps it covers.
    sums = np.cumsum(GAMMA ** np.arange(n_step) * (time[:, None] + 1 + np.arange(n_step)), axis=1)
    covered = 1 + np.isclose(sums, batch.rewards[:, None]).argmax(axis=1)
    np.testing.assert_allclose(sums[np.arange(len(sums)), covered - 1], batch.rewards, rtol=1e-6)
    assert (time + covered <= length).all()
    goes_on = (time + covered < length) | (terminates == 0)
    np.testing.assert_allclose(batch.discounts, GAMMA**covered * goes_on)
    for stacks, now, rows in ((before, time, time >= 0), (after, time + covered, goes_on)):
        assert (stacks[rows, :, 0] == name[rows, None]).all()
        assert (stacks[:, :, 1] == np.maximum(now[:, None] - np.arange(frames)[::-1], 0))[
            rows
        ].all()
    if has_masks:
        assert (batch.raw_actions[:, 0] != time % 3).all()
        assert (batch.inputs.masks.argmin(axis=1) == time % 3).all()
        assert (batch.next_inputs.masks.argmin(axis=1) == (time + covered) % 3)[goes_on].all()
    return covered, np.minimum(n_step, length - time)


@given(
    env=st.sampled_from([Numbered, *map(vector_of, gymnasium.vector.AutoresetMode)]),
    size=st.sampled_from([7, 40, 1000]),
    envs=st.integers(1, 3),
    frames=st.sampled_from([1, 3]),
    steps=st.sampled_from([1, 5]),
    n_step=st.sampled_from([1, 4]),
    for_hindsight=st.booleans(),
    lost=st.sampled_from([None, 20]),
)
def test_every_draw_is_a_true_n_step_transition(
    env, size, envs, frames, steps, n_step, for_hindsight, lost
):
    buffer, stored = filled(env, size, envs, frames, steps, 30, for_hindsight, lost)
    batch = drawn(buffer, n_step)
    covered, possible = check_transitions(batch, frames, n_step)
    # Only the newest steps of each env, and those before a lost rollout, lack what follows them.
    assert len(set(batch.rows[covered < possible])) <= (n_step - 1) * envs * (2 if lost else 1)
    _, counts = np.unique(batch.rows, return_counts=True)
    assert np.ptp(counts) <= 1
    if size == 1000 and not lost:
        assert len(counts) == stored


def test_a_goal_in_hindsight_is_any_later_observation_of_the_same_episode():
    buffer, _ = filled(Numbered, 60, 2, 1, 5, 30, for_hindsight=True)
    rows, features = drawn(buffer).rows, buffer.rings.columns.features
    later = buffer.later_rows(rows, np.random.default_rng(0).random(len(rows)))
    assert (features[later, 0] == features[rows, 0]).all()
    in_flight = [
        features[(count - 1) * 2 % 62 + env, 0] for env, count in enumerate(buffer.rings.written)
    ]
    for row in set(rows):
        name, time, length, _ = features[row]
        reached = set(features[later[rows == row], 1].tolist())
        assert reached == set(range(int(time) + 1, int(max(reached)) + 1))
        assert max(reached) == length or name in in_flight


def test_draws_follow_the_priorities_and_the_weights_undo_them():
    buffer, _ = filled(Numbered, 100, 1, 1, 4, 1)
    rows = np.unique(drawn(buffer).rows)
    buffer.prioritize(rows, np.float32([1, 2, 3, 4]) ** (1 / 0.6))
    batch = drawn(buffer)
    assert [np.mean(batch.rows == row) for row in rows] == pytest.approx([0.1, 0.2, 0.3, 0.4], 0.01)
    buffer.weigh(batch, 1.0)
    assert [batch.weights[batch.rows == row].sum() for row in rows] == pytest.approx(
        [400] * 4, 0.01
    )


def test_a_saved_buffer_is_the_same_to_the_last_bit(tmp_path):
    buffer, _ = filled(Numbered, 50, 3, 2, 5, 7)
    rows = np.unique(drawn(buffer).rows)
    buffer.prioritize(rows, np.random.default_rng(0).random(len(rows), np.float32) * 9)
    write_state(tmp_path, buffer.get_state())
    restored, _ = filled(Numbered, 50, 3, 2, 5, 0)
    restored.set_state(read_state(tmp_path))
    np.testing.assert_equal(restored.rings, buffer.rings)


def test_each_frame_is_stored_once_and_as_bytes(tmp_path):
    settings = {"policy.frames": 4, "params": {"buffer_size": 512, "learning_starts": 10**6}}
    with trainer_of("tests.known_envs:Sprites", "dqn", **settings) as trainer:
        trainer.train_until(1000)
        write_state(tmp_path, trainer.learner.updater.buffer.get_state())
        newest = trainer.sampler.collector.inputs.pixels
    assert 512 * 32 * 32 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 600 * 32 * 32
    stacks = drawn(trainer.learner.updater.buffer).next_inputs.pixels
    assert all((stacks == each).all(axis=1).any() for each in newest)


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize(("frames", "her"), [(1, False), (3, True)])
def test_a_dataset_gives_the_transitions_that_it_logged(has_next, frames, her, tmp_path):
    log, envs = logged(Numbered(), 30), EnvSource(Numbered).plain_batch(1)
    log.filter(regex="^(?!next)" if not has_next else ".").to_parquet(tmp_path / "log.parquet")
    dataset = read_dataset(str(tmp_path), envs.encoder, envs.decoder)
    buffer = ReplayBuffer(1000, 4, envs.inputs, 1, frames)
    for env, part in enumerate(
        rollouts_of(dataset, DQNParams(num_envs=4, her=her), 3, frames, True)
    ):
        buffer.add(part, np.zeros(part.is_transition.shape), env, math.inf)
    batch = drawn(buffer, n_step=3)
    if has_next:
        check_transitions(batch, frames, 3, has_masks=False)
    assert (batch.inputs.masks == (np.arange(3) == batch.raw_actions)).all()
    # Each step is there once, with its reward and all its frames.
    batch = drawn(buffer)
    _, once = np.unique(batch.rows, return_index=True)
    stacks = batch.inputs.features[once].reshape(-1, frames, 4)
    assert sorted(stacks[:, -1].tolist()) == sorted(log.filter(regex="^obs").to_numpy().tolist())
    assert (batch.rewards[once] == (time := stacks[:, -1, 1]) + 1).all()
    assert (stacks[:, :, 1] == np.maximum(time[:, None] - np.arange(frames)[::-1], 0)).all()
