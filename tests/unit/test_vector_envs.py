import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rollyard import InputError, RunError
from rollyard.config.loading import resolve
from rollyard.environment.batch.base import Reading
from rollyard.environment.checks.survey import survey
from rollyard.environment.source import EnvSource
from rollyard.tasks.env.single.score import ScoreSettings, score
from tests.known_envs import Counter, Endless, Faulty
from tests.tasks import Recall, Shelves
from tests.trials import checked
from tests.unit.test_learning_tasks import QUICK
from tests.workbench import Workbench

modes = pytest.mark.parametrize("mode", AutoresetMode)


def vector(make, mode):
    return lambda num_envs: SyncVectorEnv([make] * num_envs, autoreset_mode=mode)


@modes
def test_every_mode_gives_the_same_transitions(mode):
    makers = [lambda: Counter(3), lambda: Counter(5, terminates=False, truncates=True)]
    bench = Workbench(
        lambda: SyncVectorEnv(makers, copy=False, autoreset_mode=mode), num_envs=2, rollout_steps=12
    )
    rollout = bench.collect()
    seen = [
        rollout.inputs.features[:-1, env, 0][rollout.is_transition[:, env]].tolist()
        for env in (0, 1)
    ]
    assert seen[0][:9] == [0, 1, 2] * 3
    assert seen[1][:10] == [0, 1, 2, 3, 4] * 2
    assert rollout.final_inputs.features.tolist() == [[5], [5]]
    assert rollout.env_steps == rollout.rewards.sum() == (19 if mode.name == "NEXT_STEP" else 24)
    assert set(rollout.finished_episodes()[0]) == {(3, 3), (5, 5)}


@modes
def test_a_reset_is_never_learned_from_as_if_it_were_a_step(mode):
    make = vector(lambda: gymnasium.wrappers.TimeLimit(Endless(), 5), mode)
    bench = Workbench(make, gamma=0.9, num_envs=4, rollout_steps=20, epochs=4, lr=2e-2)
    bench.train(12_000)
    assert bench.values(np.ones((1, 1), np.float32)) == pytest.approx([10], abs=0.05)


@modes
@pytest.mark.parametrize("convention", ["observation", "info", "method"])
def test_masks_and_info_are_read_in_every_mode(mode, convention):
    make = vector(lambda: Shelves(convention), mode)
    bench = Workbench(EnvSource(make, reading=Reading(info_keys=["paid.now"])), **QUICK)
    rollout = bench.collect()
    tallies = bench.envs.take_report().tallies
    assert tallies["paid.now/mean"] == pytest.approx((5 * rollout.rewards.sum(), rollout.env_steps))
    assert tallies["paid.now/at_end"][1] == rollout.terminated.sum()
    result = score(
        bench.policy(), bench.source, ScoreSettings(20, 0, baseline="tests.tasks:highest_open")
    )
    assert (result.baseline_return_mean, result.episode_length_mean) == pytest.approx((1, 5))


@modes
def test_memory_starts_afresh_in_every_mode(mode):
    policy = {"memory": "gru", "frames": 2}
    rollout = Workbench(vector(Recall, mode), policy=policy, **QUICK).collect()
    starts = rollout.inputs.at(slice(-1)).at(rollout.lengths == 1)
    assert len(starts.memory) > 30
    assert not starts.memory.any()
    assert np.abs(starts.features).tolist() == [[1, 0, 1, 0]] * len(starts.memory)


@pytest.mark.filterwarnings("ignore:.*precision")
@pytest.mark.parametrize(
    "env", ["gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv", "envpool:CartPole-v1"]
)
def test_a_native_vector_env_is_learned_and_its_score_repeats(env):
    bench = Workbench(env, limit=200, rollout_steps=64, minibatch_size=128, epochs=4)
    bench.train(40_000)
    first, again, other = (
        score(bench.policy(), bench.source, ScoreSettings(20, seed)) for seed in (0, 0, 1)
    )
    assert bench.envs.kind == "vector"
    assert 190 <= first.return_mean <= 200
    assert first == again != other


def test_an_id_trains_on_its_vector_version_and_is_scored_on_the_single_one():
    make = vector(Recall, AutoresetMode.SAME_STEP)
    spec = gymnasium.envs.registration.EnvSpec("Both-v0", Recall, vector_entry_point=make)
    source = EnvSource(spec)
    assert (source.fastest_batch(3).kind, source.plain_batch(3).kind) == ("vector", "python")


def test_a_vector_env_of_a_fixed_size_sets_the_number_of_envs():
    found = checked(resolve("Any-v0").experiment, lambda: SyncVectorEnv([Counter] * 3))
    assert found.experiment.params.num_envs == 3
    assert "params.num_envs is 3" in found.notices["vector size"]


def test_a_time_limit_that_a_vector_env_cannot_take_is_refused():
    with pytest.raises(InputError, match="max_episode_steps: a vector env"):
        EnvSource(vector(Counter, AutoresetMode.NEXT_STEP), {}, 5).make()


def test_a_wrongly_declared_mode_is_an_error_and_not_bad_data():
    bench = Workbench(vector(Counter, AutoresetMode.SAME_STEP))
    bench.envs.mode = AutoresetMode.NEXT_STEP
    with pytest.raises(RunError, match="autoreset_mode"):
        bench.collect()


def test_an_undeclared_mode_gets_a_notice_and_is_refused_where_it_is_not_next_step():
    class Hasty(gymnasium.vector.VectorEnv):
        num_envs, metadata = 1, {}
        single_observation_space = observation_space = Endless.observation_space
        single_action_space = Endless.action_space

        def reset(self, **options):
            return np.ones((1, 1)), {}

        def step(self, actions):
            return np.ones((1, 1)), [1.0], [True], [False], {}

    bench = Workbench(Hasty, num_envs=1)
    bench.envs.reset([0])
    assert "taken to be NEXT_STEP" in bench.envs.take_report().notices["autoreset"]
    with pytest.raises(RunError, match=r"step 2, .*declare SAME_STEP"):
        bench.collect()


def test_an_id_whose_vector_version_cannot_be_made_trains_on_the_single_one():
    make = vector(Recall, AutoresetMode.SAME_STEP)
    spec = gymnasium.envs.registration.EnvSpec("Both-v0", Recall, vector_entry_point=make)
    assert EnvSource(spec, {"delay": 2}).fastest_batch(3).kind == "python"


@pytest.mark.filterwarnings("ignore")
def test_a_fault_in_a_worker_process_is_shown_once_with_its_own_traceback():
    def make():
        return gymnasium.vector.AsyncVectorEnv(
            [functools.partial(Faulty, "boom", 4)], context="spawn"
        )

    (breach,) = survey(EnvSource(make)).breaches
    assert "known_envs.py" in breach.text
    assert (breach.step, breach.count) == (4, 1)
