"""Which algorithm takes which settings and which envs."""

import pytest

from rollyard import InputError
from rollyard.config.changes import searched
from rollyard.config.layers import command_line_layer
from rollyard.config.loading import from_yaml, resolve, to_yaml
from rollyard.config.registry import ALGORITHMS
from rollyard.config.search import search_of, with_search
from tests.trials import checked


def resolved(line):
    env, *overrides = line.split()
    return resolve(env, command_line_layer(overrides))


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("method", ["optuna", "grid"])
def test_its_settings_survive_a_file_and_its_default_search_is_valid_throughout(name, method):
    spec = ALGORITHMS[name]
    dataset = "dataset=logs" if getattr(spec, "needs_dataset", False) else ""
    if spec.task.subject == "model":
        dataset = "dataset=rows.jsonl reward=json"
    line = f"A algorithm={name.upper()} search.method={method} {dataset}"
    experiment = with_search(resolved(line)).experiment
    assert from_yaml(to_yaml(experiment), "") == experiment
    space = search_of(experiment)[1]
    assert space.holds_start
    for corner in (0.0, 1.0):
        trial = searched(experiment, space.settings_at(dict.fromkeys(space.axes, corner)), "")
        assert type(trial.params) is spec.params


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("A algorithm=td4", "algorithm"),
        ("A algorithm=dqn params.clip=0.1", r"params\.clip.*ppo, rllib_ppo, appo"),
        ("A algorithm=reinforce params.value_coef=1", r"params\.value_coef"),
        ("A algorithm=bc", "dataset=DIR"),
        ("A dataset=logs", "ppo has no use for dataset.*sac, bc, marwil, cql, iql"),
        ("A algorithm=sac policy.memory=gru", r"no use for policy\.memory.*ppo, a2c, reinforce"),
        ("A algorithm=impala policy.hidden=[]", "needs a hidden layer"),
        ("A algorithm=impala init_from=run", "impala has no use for init_"),
        ("A algorithm=dqn params.rllib.a=1", "RLlib's dqn has been removed, so leave this out"),
        ("A algorithm=td3 params.engine=rllib", "must be 'auto', 'torch' or 'compiled'"),
        ("A algorithm=trpo resources.learners=2", r"no use for resources\.learners"),
        ("A params.exploration=rnd resources.learners=2", "needs a single learner"),
        ("A policy.memory=lstm policy.memory_steps=8", "only a transformer"),
        ("A algorithm=sarsa resources.gpus=1", r"no use for resources\.gpus"),
    ],
)
def test_a_setting_that_the_algorithm_would_ignore_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        resolved(line)


@pytest.mark.parametrize(
    ("line", "reason", "fitting"),
    [
        (
            "Pendulum-v1 algorithm=dqn",
            "dqn takes one discrete action, and this env has continuous actions",
            "ppo, a2c, reinforce, trpo, ddpg, td3, sac, rllib_ppo, appo, impala, dreamerv3; and "
            "with a dataset, bc, marwil, cql, iql, gail, airl.",
        ),
        ("CartPole-v1 algorithm=sarsa", "needs whole-numbered observations", "ppo, a2c"),
        (
            "Blackjack-v1 algorithm=value_iteration",
            "transition table",
            ".*q_learning, sarsa, muzero;",
        ),
        ("Taxi-v3 algorithm=appo", "action_masks=false", ".*trpo, dqn, rainbow, sac, q_learning"),
        (
            "tests.tasks:Spot algorithm=appo",
            "takes no images",
            "ppo, .*trpo, dqn, rainbow, sac, dreamerv3.$",
        ),
        (
            "CartPole-v1 algorithm=td3",
            "td3 takes continuous actions",
            ".*trpo, dqn, rainbow, sac, ",
        ),
        ("Pendulum-v1 search.space.algorithm.choice=[ppo,dqn]", "dqn takes one", "ppo"),
    ],
)
def test_an_algorithm_that_does_not_fit_names_the_algorithms_that_fit(line, reason, fitting):
    kind = "tune" if "search" in line else "train"
    experiment = (with_search(resolved(line)) if kind == "tune" else resolved(line)).experiment
    with pytest.raises(InputError, match=f"{reason}.*These fit this env: {fitting}"):
        checked(experiment, kind=kind)


def test_a_searched_algorithm_starts_from_its_own_defaults_and_takes_the_keys_that_it_has():
    line = (
        "CartPole-v1 params.lr=0.5 params.num_envs=4 search.space.algorithm.choice=[ppo,dqn,a2c] "
        "search.space.params.n_step.choice=[1,5] search.space.params.clip.choice=[0.3] "
        "search.per_algorithm.a2c.params.lr=0.25"
    )
    experiment = with_search(resolved(line)).experiment
    space = search_of(experiment)[1]
    assert searched(experiment, space.settings_at(space.start), "").params == experiment.params
    ppo, dqn, a2c = (
        searched(experiment, {"algorithm": name, "params.n_step": 5, "params.clip": 0.3}, "")
        for name in ("ppo", "dqn", "a2c")
    )
    assert [each.params.lr for each in (ppo, dqn, a2c)] == [0.5, 3e-3, 0.25]
    assert (ppo.params.clip, dqn.params.n_step, dqn.policy.activation) == (0.3, 5, "relu")
    assert {(each.steps, each.params.num_envs) for each in (ppo, dqn, a2c)} == {(100_000, 4)}
