"""GAIL and AIRL: they follow the teacher and not the env's reward, and AIRL's reward travels."""

import itertools
import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollyard
from rollyard import InputError
from rollyard.algorithms.imitation.discriminator import absorbed_share, log_odds_of_the_end
from tests.datasets import logged
from tests.trials import checked, experiment_of, train, trained

LEDGE = f"{__name__}:Ledge"
SHORT = {"steps": 8000, "params.rollout_steps": 16, "params.minibatch_size": 64}
SHORT |= {"evaluation.every": 8000, "evaluation.actions": "greedy"}


class Ledge(gymnasium.Env):
    """Seven cells, of which both ends terminate. `info` and the reward tell where it is."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(3)

    def __init__(self, pay=1.0, is_mirrored=False):
        self._pay, self._way = pay, -1 if is_mirrored else 1

    def reset(self, *, seed=None, options=None):
        self._cell, self._time = 3, 0
        return self._cell, {}

    def step(self, action):
        self._cell, self._time = self._cell + self._way * (action - 1), self._time + 1
        has_fallen = self._cell in (0, 6)
        return self._cell, self._pay * (self._cell == 5), has_fallen, self._time == 20, {}


def stay_at_five(cell):
    return 1 + (cell < 5)


def demonstrations(folder, teacher):
    logged(Ledge(), 3, teacher).drop(columns="reward").to_csv(file := folder / "shown.csv")
    return str(file)


def test_the_absorbing_state_counts_for_all_the_time_after_an_end():
    assert absorbed_share(np.array([False, False, True]), gamma=0.9) == pytest.approx(9 / 12)
    assert log_odds_of_the_end(0.5, 0.25) == pytest.approx((math.log(2), math.log(2 / 3)))
    assert log_odds_of_the_end(0, 0.5) == pytest.approx((-5, math.log(2)))
    assert log_odds_of_the_end(0, 0) == (0, 0)


@pytest.mark.parametrize("algorithm", ["gail", "airl"])
@pytest.mark.parametrize(
    ("teacher", "expected"),
    [(stay_at_five, (19, 20)), (lambda cell: 0, (0, 3))],
    ids=["stay", "end"],
)
def test_it_stays_alive_or_ends_the_episode_as_the_teacher_does(
    algorithm, teacher, expected, tmp_path
):
    result, _ = train(
        LEDGE, algorithm=algorithm, dataset=demonstrations(tmp_path, teacher), **SHORT
    )
    assert (result.score.return_mean, result.score.episode_length_mean) == expected
    assert not any("nothing to learn" in warning for warning in result.warnings)


@pytest.mark.parametrize("algorithm", ["gail", "airl"])
def test_the_envs_reward_has_no_part_in_training(algorithm, tmp_path):
    def files(pay):
        settings = {"dataset": demonstrations(tmp_path, stay_at_five), "env_config.pay": pay}
        return trained(LEDGE, algorithm, 2048, **settings)[0].export_policy()._files()

    assert files(0) == files(-7)


@pytest.mark.slow
def test_the_envs_reward_chooses_neither_the_checkpoint_nor_sampling(tmp_path):
    brief = SHORT | {"steps": 2048, "evaluation.every": 256, "evaluation.actions": "auto"}
    brief |= {"evaluation.episodes": 2}
    dataset = demonstrations(tmp_path, stay_at_five)

    def exported(pay, **settings):
        result, _ = train(LEDGE, env_config={"pay": pay}, **brief, **settings)
        assert (result.policy_env_steps, result.score.sampled) == (2048, False)
        assert not any("nothing to learn" in warning for warning in result.warnings)
        return result.policy_dir

    gail = [exported(pay, algorithm="gail", dataset=dataset) for pay in (0, -1)]
    assert len({(folder / "weights.safetensors").read_bytes() for folder in gail}) == 1
    exported(-1, reward_from=str(exported(-1, algorithm="airl", dataset=dataset)))


@pytest.mark.parametrize("algorithm", ["gail", "airl"])
def test_the_policy_learns_with_ppos_clip(algorithm, tmp_path):
    settings = {"dataset": demonstrations(tmp_path, stay_at_five), "params.clip": 0.001}
    _, metrics = trained(LEDGE, algorithm, 1024, **settings)
    assert metrics["update/clip"] == 0.001
    assert metrics["update/clip_fraction"] > 0.5


def test_airls_reward_trains_a_policy_where_the_teachers_actions_would_fall(tmp_path):
    dataset = demonstrations(tmp_path, stay_at_five)
    first, _ = train(LEDGE, algorithm="airl", dataset=dataset, **SHORT)
    policy = rollyard.load_policy(first.run_dir).with_sampling(True)
    assert np.argmax([policy.reward(cell, 1) for cell in range(1, 6)]) == 4
    near, far = (
        policy.reward(5, 2, terminated=True, gamma=g) - policy.reward(5, 2) for g in (0.5, 0.9)
    )
    assert (near, far) == pytest.approx((-5, -45))  # the teacher never falls
    mirrored = {"env_config": {"is_mirrored": True}}
    assert rollyard.evaluate(first.run_dir, **mirrored).return_mean == 0
    second, _ = train(
        LEDGE, reward_from=str(first.run_dir), **SHORT, env_config={"is_mirrored": True, "pay": -1}
    )
    assert second.score.return_mean == -19  # it followed the recovered reward, and not the env's

    with pytest.raises(InputError, match="ppo recovers no reward"):
        rollyard.load_policy(second.run_dir).reward(5, 1)
    with pytest.raises(InputError, match="reward_from: that run of ppo has no reward"):
        checked(experiment_of(LEDGE, reward_from=str(second.run_dir)))
    with pytest.raises(InputError, match="reward_from: s3://runs/a is an address"):
        checked(experiment_of(LEDGE, reward_from="s3://runs/a"))
    with pytest.raises(InputError, match=r"reward_from: .*observation space Discrete\(7\)"):
        checked(experiment_of("CartPole-v1", reward_from=str(first.run_dir)))


def test_airl_does_not_pay_for_a_teachers_one_slip_that_its_first_policy_never_makes(tmp_path):
    good, _ = train(LEDGE, **SHORT | {"params.lr": 0.01, "params.entropy_coef": 0})
    steps = itertools.count()
    shown = logged(Ledge(), 30, lambda cell: 2 if next(steps) == 10 else stay_at_five(cell))
    assert shown["terminated"].sum() == 1
    shown.to_csv(file := tmp_path / "shown.csv")
    settings = SHORT | {"init_from": str(good.run_dir), "params.lr": 1e-6}
    result, _ = train(LEDGE, algorithm="airl", dataset=str(file), **settings)
    policy = rollyard.load_policy(result.run_dir)
    assert result.score.return_mean == 19
    assert policy.reward(5, 2, terminated=True) < policy.reward(5, 2)
