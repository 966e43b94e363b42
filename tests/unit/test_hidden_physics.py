"""`randomize`, `policy.critic_only` and `evaluation.grid`."""

import contextlib
import re

import numpy as np
import pytest

import rollyard
from rollyard import InputError
from rollyard.cli.summary import run_text
from rollyard.core.scores import as_json
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.structure import describe
from rollyard.reports.report import Report
from rollyard.storage.journal import series
from rollyard.training.trial import Trial
from tests.plants import Crib
from tests.trials import checked, experiment_of, finish, scratch_run, train, trained

SPRING, THROTTLE = "tests.plants:Spring", "tests.plants:Throttle"
DRAWN = {"stiffness": {"log_uniform": [1, 100]}, "coils": {"choice": [2, 7]}}
BRIEF = {"steps": 128, "params": {"num_envs": 4, "rollout_steps": 16}}


def test_each_episode_has_a_draw_that_its_seed_decides_and_the_table_shows():
    result, _ = train(SPRING, randomize=DRAWN, evaluation={"episodes": 200}, **BRIEF)
    table = result.score.table
    assert table["return"].tolist() == table["reset.stiffness"].tolist()
    assert (table["reset.length"] == 2 * table["reset.coils"]).all()
    assert (set(table["reset.coils"]), table["return"].nunique() > 150) == ({2, 7}, True)
    assert np.log10(table["return"]).quantile([0, 0.5, 1]).tolist() == pytest.approx(
        [0, 1, 2], abs=0.2
    )
    assert rollyard.evaluate(result.run_dir).return_mean == result.score.return_mean
    assert rollyard.load_policy(result.run_dir).observation_space.shape == (1,)
    assert rollyard.evaluate(result.run_dir, env_config={"stiffness": 3}).return_mean == 3


def test_configure_gets_a_drawn_key_with_its_fixed_siblings():
    settings = {"randomize.motor.gain.choice": [2, 3], "env_config.motor.lag": 10}
    env = EnvSource.of(experiment_of("tests.plants:Motor", **settings)).make()
    assert {(env.reset(seed=seed), env.step(0))[1][1] for seed in range(20)} == {20, 30}


def test_a_run_with_fields_for_the_critic_fits_its_own_policy_and_its_own_env():
    result, _ = train("tests.plants:Crib", **{"policy.critic_only": ["prize"]}, **BRIEF)
    policy, env = rollyard.load_policy(result.run_dir), Crib()
    for holder in (policy, env):
        spaces = [describe(holder.observation_space), describe(holder.action_space)]
        assert checked(result._folder.experiment(), spaces=spaces, has_trained=True).notices == {}


def test_a_compiled_env_stays_compiled_and_shows_each_copys_draw_to_the_critic():
    settings = {"randomize": {"drag": {"uniform": [2, 4]}}, "info_metrics": ["drag"]}
    source = EnvSource.for_training(experiment_of(THROTTLE, **settings))
    with contextlib.closing(source.training_batch(50)) as envs:
        envs.reset(list(range(50)))
        drags = []
        for _ in range(20):
            shown = 2 + 2 * envs.inputs.features[:, 1]
            envs.step(np.ones((50, 1)))
            assert envs.info_values[:, 0] == pytest.approx(shown, abs=0.01)
            drags.append(shown)
    assert (envs.kind, np.mean(drags)) == ("compiled", pytest.approx(3, abs=0.2))
    assert len(np.unique(drags, axis=0)) == 2  # one draw for each episode of ten steps


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_resume_with_multipliers_and_draws_is_exact_on_a_compiled_env(algorithm):
    params = {"num_envs": 4, "rollout_steps": 13, "action_smoothness": 0.1}
    params |= {"learning_starts": 100} if algorithm == "sac" else {}
    experiment = experiment_of(
        THROTTLE,
        algorithm=algorithm,
        steps=1040,
        params=params,
        policy={"hidden": [8]},
        randomize={"drag": {"uniform": [1, 3]}},
        objective={"subject_to": {"info.cost": "<= 2"}},
    )
    original = Trial(experiment, store := scratch_run().checkpoints)
    while not ((report := original.advance()).checkpoint and report.env_steps > 500):
        pass
    store.commit(report.checkpoint)
    (events, whole), (later_events, resumed) = finish(original), finish(Trial(experiment, store))
    for name in ("train/price/info.cost", "train/aim/info.cost", "eval/return_mean"):
        assert series(later_events, name) == series(events, name)
        assert series(events, name)[-1][1] != 0
    assert resumed.score == whole.score


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (SPRING, {"randomize.stiffness.uniform": [2, 1]}, "randomize.stiffness"),
        (SPRING, {"randomize.coils.choice": []}, "randomize.coils"),
        (SPRING, {"randomize.stifness.uniform": [1, 2]}, "randomize.stifness.*stiffness"),
        (SPRING, {"randomize.stiffness.uniform": [0, 2]}, "randomize.stiffness, at 0.*stiff"),
        ("tests.plants:Motor", {"randomize.moter.choice": [1]}, "randomize.moter.*motor"),
        (SPRING, {"randomize.size.choice": [1, 2]}, "randomize"),
        (SPRING, {"randomize": DRAWN, "env_config.coils": 1}, "either drawn or fixed"),
        (SPRING, {"evaluation.grid": {"coil": [1]}}, "evaluation.grid, at coil 1"),
        (SPRING, {"evaluation.grid": {"coils": []}}, "evaluation.grid.coils"),
        (SPRING, {"evaluation.grid": dict.fromkeys(DRAWN, [1] * 15)}, "225 scenarios"),
        (SPRING, {"policy.critic_only": ["a"]}, "the observation is a Box"),
        ("tests.plants:Crib", {"policy.critic_only": ["price"]}, "no field price.*prize"),
        ("tests.plants:Crib", {"policy.critic_only": ["cue", "prize"]}, "nothing to observe"),
        ("benchmarks.torch_heaters:Heaters", {"randomize.device.choice": ["cpu"]}, "batched env"),
    ],
)
def test_what_cannot_work_is_named_before_training(env, settings, cause):
    with pytest.raises(InputError, match=f"(?s){cause}"):
        checked(experiment_of(env, **settings))


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_the_critic_explains_what_only_it_sees(engine):
    params = {"num_envs": 16, "rollout_steps": 16, "lr": 0.01, "epochs": 4, "engine": engine}
    settings = {"policy": {"critic_only": ["prize"], "hidden": [16]}, "params": params}
    trainer, metrics = trained("tests.plants:Lottery", "ppo", 6000, **settings)
    policy = trainer.export_policy()
    assert metrics["value/explained_variance"] > 0.99
    assert list(policy.observation_space) == ["cue"]
    assert [policy.act({"cue": [cue]}) for cue in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {}),
        ("ppo", {"policy.memory": "gru", "policy.frames": 2}),
        ("trpo", {}),
        ("sac", {}),
        ("td3", {"params.engine": "torch"}),
    ],
    ids=str,
)
def test_the_policy_cannot_use_such_a_field_even_in_training(algorithm, settings):
    """Whoever sees the prize scores 0, and whoever does not scores -0.5."""
    own = {"params.rollout_steps": 16, "params.num_envs": 8, "policy.hidden": [16]} | settings
    own |= {"params.lr": 0.01} | ({"params.learning_starts": 128} if algorithm in "sac td3" else {})
    _, metrics = trained(
        "tests.plants:Crib", algorithm, 1536, **own, **{"policy.critic_only": ["prize"]}
    )
    assert metrics["train/return_mean"] == pytest.approx(-0.5, abs=0.12)


def test_a_grid_fixes_its_keys_draws_the_others_and_is_shown_as_a_heat_map():
    evaluation = {"episodes": 20, "grid": {"stiffness": [0.5, 3], "coils": [1, 2, 4]}}
    evaluation["scenarios"] = {"soft": {"stiffness": 0.1}}
    objective = {"subject_to": {"info.load": "<= 3"}, "teach": False}
    result, _ = train(SPRING, randomize=DRAWN, evaluation=evaluation, objective=objective, **BRIEF)
    score, report = result.score, Report("", [])
    report.show_parts(score)
    report.show_episodes(score)
    page = report.as_html()
    assert [cell.return_mean for cell in score.cells.values()] == [0.5] * 3 + [3] * 3
    assert set(score.scenarios["soft"].table["reset.coils"]) == {2, 7}
    assert as_json(score)["scenarios"]["stiffness 3 coils 4"]["objective"]["broken"]
    assert "breaks a constraint in 2 of the grid's 6 cells" in run_text(result)
    assert run_text(result).count("\nScenario ") == 1
    patches = re.findall(r'<td class="(\w+)" style[^>]*><b>([\d.]+)', page)
    assert [tone for tone, _ in patches] == ["plain"] * 6 + ["good", "good", "bad"] * 2
    assert [float(text) for _, text in patches] == [0.5] * 3 + [3] * 3 + [1, 2, 4] * 2
    assert "Worst for info.load, with 7" in page
