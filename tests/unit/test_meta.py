"""`meta`: several episodes of one task as one, and a score that shows the adaptation."""

import random

import gymnasium
import pytest
from gymnasium import spaces

import rollyard
from rollyard import InputError
from rollyard.core.scores import as_json
from rollyard.environment.meta import SameTask
from rollyard.environment.source import EnvSource
from rollyard.reports.groups import gather
from rollyard.reports.report import Report
from rollyard.seeds import Episodes, episode_seeds
from tests.trials import checked, experiment_of, train


class Guess(gymnasium.Env):
    """One guess at a hidden side. `info` has the side, and a number that the step draws."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.draw()
        return 0, {}

    def draw(self):
        return self.np_random.random()

    def step(self, action):
        info = {"side": self.side, "luck": self.np_random.random()}
        return 0, float(action == round(self.side)), True, False, info


class GuessGlobally(Guess):
    def draw(self):
        return random.random()


class GuessWithItsOwnGenerator(Guess):
    """It ignores the seed of `reset`."""

    def __init__(self):
        self.rng = random.Random()

    def draw(self):
        return self.rng.random()

    def step(self, action):
        *step, info = super().step(action)
        return *step, info | {"luck": self.rng.random()}


class GuessWithTasks(Guess):
    def reset_task(self, seed):
        self.task = random.Random(seed).random()

    def draw(self):
        return self.task


def win_stay(observation):
    return (
        observation["last_action"]
        if observation["last_reward"][0]
        else 1 - observation["last_action"]
    )


@pytest.mark.parametrize("make", [Guess, GuessGlobally, GuessWithItsOwnGenerator, GuessWithTasks])
def test_the_task_stays_for_its_episodes_and_the_luck_does_not(make):
    env, tasks = SameTask(make(), episodes=3), []
    for seed in (5, None, 5):
        env.reset(seed=seed)
        observations, rewards, ends, _, infos = zip(*(env.step(1) for _ in range(3)), strict=True)
        assert all(each in env.observation_space for each in observations)
        assert [each["episodes_done"][0] for each in observations] == [1, 2, 3]
        assert [each["last_reward"][0] for each in observations] == list(rewards)
        assert [info[f"episode_{n}_return"] for n, info in enumerate(infos, 1)] == list(rewards)
        assert ends == (False, False, True)
        assert len({info["side"] for info in infos}) == 1
        assert len({info["luck"] for info in infos}) == 3
        tasks.append(infos)
    assert tasks[0] == tasks[2]
    assert tasks[0][0]["side"] != tasks[1][0]["side"]


def test_training_never_reaches_the_seed_of_a_scored_task():
    env = SameTask(Guess(), episodes=2)
    env.reset(seed=episode_seeds(0, Episodes.TRAINING, range(1))[0])
    for _ in range(200):
        env.reset()
        assert env._task >> 29 == Episodes.TRAINING


def test_a_time_limit_and_a_mask_hold_for_each_episode():
    experiment = experiment_of("Taxi-v3", meta={"episodes": 3}, max_episode_steps=4)
    envs = EnvSource.of(experiment).plain_batch(1)
    envs.reset([0])
    first = envs.inputs.masks.copy()
    for step in range(1, 13):
        envs.step(envs.inputs.masks.argmax(axis=1)[:, None].astype(float))
        assert envs.terminated[0] == (step == 12)
        if step in (4, 8):
            assert (envs.inputs.masks == first).all()
    assert envs.time_limit == 12


def test_it_learns_to_adapt_and_the_score_shows_that_by_episode():
    params = {"rollout_steps": 12, "num_envs": 32, "epochs": 4, "lr": 1e-2, "minibatch_size": 192}
    settings = {"meta": {"episodes": 3}, "params": params, "policy.memory_size": 8}
    evaluation = {"episodes": 100, "baseline": f"{__name__}:win_stay"}
    result, _ = train(f"{__name__}:Guess", steps=6000, evaluation=evaluation, **settings)
    score = result.score
    first, *later = score.adaptation
    assert first.return_ci95[0] < 0.5 < first.return_ci95[1]
    assert [(each.return_mean, each.baseline_return_mean) for each in later] == [(1, 1)] * 2
    assert score.return_mean == pytest.approx(first.return_mean + 2)
    assert rollyard.evaluate(result.run_dir).adaptation == score.adaptation
    elsewhere = rollyard.evaluate(result.run_dir, env=f"{__name__}:GuessWithTasks", episodes=10)
    assert [each.return_mean for each in elsewhere.adaptation[1:]] == [1, 1]
    assert len(rollyard.evaluate(result.run_dir, meta={"episodes": 5}).adaptation) == 5
    stored = {key: value for key, value in as_json(score).items() if key != "warnings"}
    assert rollyard.Score.from_json(stored).adaptation == score.adaptation
    (report := Report("", [])).show_parts(score)
    assert [row["return"] for row in report.task_tables[0].rows[1:]] == ["1", "1"]
    assert "Adapting to a new task" in report.as_html()

    policy, env = rollyard.load_policy(result.run_dir), rollyard.make_env(result.run_dir)
    observation, _ = env.reset(seed=1)
    for _ in range(3):
        observation, reward, *_ = env.step(policy.act(observation))
    assert reward == 1


def test_runs_with_other_numbers_of_episodes_are_other_tasks():
    def run(episodes, lr):
        params = {"num_envs": 2, "rollout_steps": 8, "epochs": 1, "lr": lr}
        result, _ = train(f"{__name__}:Guess", steps=16, meta={"episodes": episodes}, params=params)
        return result.run_dir

    groups, _ = gather([run(2, 0.1), run(2, 0.2), run(3, 0.1)])
    assert groups[0].task == groups[1].task != groups[2].task


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"policy.memory": "none"}, "adapts to its task by remembering"),
        ("CartPole-v1", {"algorithm": "dqn"}, "dqn has no use for meta.*ppo, a2c"),
        ("CartPole-v1", {"meta": {"episodes": 1}}, "meta.episodes"),
        ("CartPole-v1", {"meta": {"episode": 2}}, "Did you mean meta.episodes"),
        ("envpool:CartPole-v1", {}, "meta: this takes a single env"),
    ],
)
def test_what_cannot_adapt_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        checked(experiment_of(env, **{"meta": {"episodes": 2}} | settings))
