import gymnasium
import numpy as np
import pytest

from rollyard import RunError
from rollyard.environment.batch.python import PythonBatch
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Episodes, episode_seeds
from tests.known_envs import Counter, Faulty
from tests.workbench import Workbench


def counters(*envs, steps):
    return Workbench(PythonBatch(envs), num_envs=len(envs), rollout_steps=steps, gamma=0.5)


def test_episodes_of_3_and_5_steps_are_counted_exactly_across_rollouts():
    bench = counters(Counter(3), Counter(5), steps=4)
    episodes = [each for _ in range(4) for each in bench.collect().finished_episodes()[0]]
    assert episodes == [(steps, steps) for steps in (3, 5, 3, 3, 5, 3, 3, 5)]


def test_no_transition_joins_an_ending_to_the_next_reset():
    rollout = counters(Counter(3), Counter(5, terminates=False, truncates=True), steps=6).collect()
    assert rollout.inputs.features[..., 0].T.tolist() == [
        [0, 1, 2, 0, 1, 2, 0],
        [0, 1, 2, 3, 4, 0, 1],
    ]
    assert rollout.terminated.T.tolist() == [[0, 0, 1, 0, 0, 1], [0] * 6]
    assert rollout.truncated.T.tolist() == [[0] * 6, [0, 0, 0, 0, 1, 0]]
    assert rollout.final_inputs.features.tolist() == [[5]]
    assert rollout.discounted_returns[:, 0].tolist() == [1, 1.5, 1.75] * 2
    assert rollout.rewards.sum() == rollout.env_steps == 12


def test_termination_wins_when_both_flags_are_set():
    rollout = counters(Counter(2, terminates=True, truncates=True), steps=4).collect()
    assert (rollout.terminated.sum(), rollout.truncated.sum()) == (2, 0)


def test_the_rollouts_of_several_runners_join_as_if_one_had_made_them():
    def collect(*lengths):
        return counters(*(Counter(n, False, True) for n in lengths), steps=12).collect()

    joined, whole = Rollout.side_by_side([collect(4, 3), collect(2)]), collect(4, 3, 2)
    for name in ("inputs", "truncated", "returns", "final_inputs"):
        np.testing.assert_equal(getattr(joined, name), getattr(whole, name))
        np.testing.assert_equal(
            getattr(whole.only_envs(range(1, 3)), name), getattr(collect(3, 2), name)
        )


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "LunarLander-v3"])
@pytest.mark.parametrize("frames", [1, 3])
def test_both_engines_sample_the_same_rollout(env, frames):
    settings = {"limit": 15, "policy": {"frames": frames}, "num_envs": 3, "rollout_steps": 40}
    compiled, reference = (
        Workbench(env, engine=engine, **settings).collect() for engine in ("compiled", "torch")
    )
    assert compiled.truncated.any()
    arrays = ([*each.inputs, *each[1:-1], *each.final_inputs] for each in (compiled, reference))
    for ours, theirs in zip(*arrays, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_no_two_envs_share_a_seed_within_a_run_or_with_the_next():
    seeds = [
        seed
        for run in range(5)
        for purpose in Episodes
        for seed in episode_seeds(run, purpose, range(1000))
    ]
    assert len(set(seeds)) == len(seeds)
    assert 0 <= min(seeds) <= max(seeds) < 2**31


def test_compiled_envs_start_apart_from_each_other_and_from_the_next_seed():
    starts = [
        Workbench("CartPole-v1", seed=seed).collect().inputs.features[0] for seed in (0, 1, 0)
    ]
    assert len(np.unique(np.concatenate(starts[:2]), axis=0)) == 32
    np.testing.assert_array_equal(starts[0], starts[2])


@pytest.mark.parametrize(
    ("fault", "at", "message"),
    [
        ("observation", 25, r"nan for observation\[0\] at its step 25"),
        ("observation", 20, r"nan for observation\[0\] at its step 20"),  # an episode's last
        ("reward", 25, "inf for the reward at its step 25"),
        ("shape", 25, r"step 25, observation has shape \(3,\)"),
        ("boom", 25, r"(?s)step 25.*known_envs.py.*ZeroDivisionError: boom"),
    ],
)
def test_a_fault_stops_sampling_at_its_step(fault, at, message):
    with pytest.raises(RunError, match=message):
        Workbench(Faulty, {"fault": fault, "at": at}, num_envs=2).collect()


def test_a_batch_keeps_gymnasiums_time_limit_and_a_step_that_was_put_on_its_wrapper():
    plain, shaped = (
        gymnasium.make("CartPole-v1", max_episode_steps=3, disable_env_checker=True)
        for _ in range(2)
    )
    step = shaped.step
    shaped.step = lambda action: (lambda first, _, *rest: (first, -7.0, *rest))(*step(action))
    rollout = counters(plain, shaped, steps=7).collect()
    assert rollout.finished_episodes()[0] == [(3, 3), (-21, 3)] * 2
    assert rollout.truncated.sum() == 4
