"""`options`: a policy that chooses among trained policies and rules."""

import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollyard
from rollyard import InputError
from rollyard.api.serving import Sessions
from rollyard.policy.onnx_export import export_onnx
from rollyard.tasks.env.single.options import WithOptions
from tests.trials import checked, experiment_of, train

LINE = f"{__name__}:Line"
RULES = """
def to_three(observation):
    return 1 if observation[0] < 3 else None

def back(observation, env):
    return 0 if env.place else None

def never(observation):
    return None

def below_five(observation):
    return observation[0] < 5

def wrong(observation):
    return 7

class TwoForward:
    left = 2

    def __call__(self, observation):
        self.left -= 1
        return 1 if self.left >= 0 else None
"""
SHORT = {"params": {"num_envs": 4, "rollout_steps": 32, "minibatch_size": 64, "lr": 5e-3}}


class Line(gymnasium.Env):
    """Each step costs 1, until the place 8."""

    observation_space, action_space = spaces.Box(0, 8, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.time = max(self.place + 2 * action - 1, 0), self.time + 1
        return np.float32([self.place]), -1.0, self.place == 8, self.time == 30, {}


@pytest.fixture
def rule(tmp_path):
    (file := tmp_path / f"rules_{tmp_path.name}.py").write_text(RULES)
    return lambda name: f"{file}:{name}"


def test_an_option_runs_until_it_ends_or_for_its_steps_and_each_step_is_the_envs(rule):
    options = {name: rule(name) for name in ("to_three", "back", "TwoForward")}
    env = WithOptions(Line(), options, option_steps=4)
    masks = [env.reset(seed=0)[0]["action_mask"].tolist()]
    for choice in [0] * 3 + [2] * 2 + [1] * 4:
        observation, reward, *_ = env.step(choice)
        assert reward == -1
        assert observation in env.observation_space
        masks.append(observation["action_mask"].tolist())
    assert masks == [
        [1, 0, 1],  # at the start there is no way back
        *[[1, 0, 0]] * 2,
        [0, 1, 1],  # the first has reached 3, and so ended
        [0, 0, 1],
        [0, 1, 1],  # a class starts anew
        *[[0, 1, 0]] * 3,
        [1, 1, 1],  # four steps are over, at the place 1
    ]


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.slow
def test_it_learns_to_choose_and_its_folder_holds_all_that_it_needs(algorithm, rule, tmp_path):
    walker, _ = train(LINE, steps=2000, **SHORT)
    options = {"back": rule("back"), "walk": str(walker.run_dir)}
    params = SHORT["params"] | ({"learning_starts": 200} if algorithm == "dqn" else {})
    result, _ = train(
        LINE, algorithm=algorithm, options=options, option_steps=2, steps=3000, params=params
    )
    assert result.score.return_mean == -8
    assert result.score.random_return_mean < -20  # of the env's own actions

    shutil.copytree(result.policy_dir, tmp_path / "copy")
    shutil.rmtree(walker.run_dir)
    next(tmp_path.glob("rules_*.py")).unlink()
    policy, env, chosen = rollyard.load_policy(tmp_path / "copy"), Line(), []
    assert policy.action_space == env.action_space
    observation, _ = env.reset()
    for _ in range(8):
        observation, _, has_arrived, *_ = env.step(policy.act(observation, env=env))
        chosen.append(policy.option)
    assert has_arrived
    assert chosen == ["walk"] * 8
    assert rollyard.evaluate(result.run_dir).return_mean == -8
    assert rollyard.record(result.run_dir, episodes=2, output=tmp_path / "log").steps == 16
    with pytest.raises(InputError, match=r"options.back: .* Call act\(observation, env=env\)"):
        policy.act([0.0])
    with pytest.raises(InputError, match="options cannot be written as ONNX"):
        export_onnx(policy, tmp_path / "policy.onnx")


def test_a_rules_action_gets_the_type_of_the_action_space(rule):
    options = {name: rule(name) for name in ("below_five", "never")}
    result, _ = train("CartPole-v1", options=options, steps=128, **SHORT)
    action = rollyard.load_policy(result.run_dir).act([0.0] * 4)
    assert (type(action), action) == (int, 1)


def if_in_a_line(observation, env):
    return 1 if isinstance(env, Line) else None


def test_a_rule_beside_its_env_knows_that_envs_class(rule):
    options = {"never": rule("never"), "forward": f"{__file__}:if_in_a_line"}
    result, _ = train(f"{__file__}:Line", options=options, steps=128, **SHORT)
    assert rollyard.evaluate(result.run_dir).return_mean == result.score.return_mean == -8


def test_each_session_of_a_server_has_its_own_running_option(rule):
    options = {"first": rule("to_three"), "second": rule("TwoForward")}
    result, _ = train(LINE, options=options, steps=128, **SHORT)
    sessions = Sessions(rollyard.load_policy(result.run_dir), most=5, idle_seconds=60)
    assert [sessions.act(name, False, [5.0], None)["action"] for name in "aab"] == [1, 1, 1]
    assert [sessions._open[name][0]._execution._steps for name in "ab"] == [2, 1]


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["never"], {}, "nothing to choose"),
        (["never", "back"], {}, "all of them returned None"),
        (["never", "wrong"], {}, "options.wrong must return an action or None: 7 is not in"),
        (["never", "missing"], {}, "options.missing: .*missing"),
        (["never", "back"], {"init_from": "run"}, "cannot use this"),
        (["to_three", "TwoForward"], {"algorithm": "td3"}, "td3 takes continuous actions"),
        (["to_three", "TwoForward"], {"algorithm": "appo"}, "appo has no use for options"),
        ([], {"option_steps": 3}, "this is for `options`"),
    ],
)
def test_bad_options_are_refused_before_training(names, settings, message, rule):
    with pytest.raises(InputError, match=message):
        checked(experiment_of(LINE, options={name: rule(name) for name in names}, **settings))


def test_a_policy_of_other_spaces_is_no_option(rule):
    other, _ = train("CartPole-v1", steps=128, **SHORT)
    with pytest.raises(InputError, match=r"options.other: .*observation space.*must agree"):
        checked(experiment_of(LINE, options={"other": str(other.run_dir), "back": rule("back")}))
