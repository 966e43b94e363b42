"""Whole searches, on the Ray that the contract tests share."""

import os

import pytest
import ray

from rollyard import RunError, load_policy
from rollyard.cluster.variables import driver_variables
from rollyard.config.loading import resolve
from rollyard.storage.journal import series
from rollyard.storage.trials import ranked
from tests.e2e.command import curve
from tests.sweep_envs import read_diary
from tests.sweeps import new_sweep, run_here, run_with_tune
from tests.trials import finish, trial_of

pytestmark = pytest.mark.slow


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs one, and gives its folder, its ranked trials and its winner."""
    for name, value in driver_variables().items():
        monkeypatch.setenv(name, value)

    def sweep(env, search, runner=run_with_tune, **settings):
        winner = runner(run := new_sweep(tmp_path, env, search, **settings))
        return run, ranked(run.trial_records()), winner

    return sweep


def test_a_population_copies_weights_changes_the_next_update_and_can_be_replayed(sweep):
    space = {
        "params.lr": {"log_uniform": [1e-3, 1e-2]},
        "params.clip": {"uniform": [0.1, 0.3]},
        "params.epochs": {"int_uniform": [2, 5]},
        "policy.hidden": {"choice": [[16], [32]]},
    }
    settings = {"steps": 12_288, "evaluation.every": 4096, "params.lr_schedule": "constant"}
    search = {"method": "pbt", "trials": 2, "space": space}
    run, records, _ = sweep("CartPole-v1", search, **settings, **{"params.lr": 1e-9})

    # The start cannot learn, so it is replaced at the end of the first round.
    start, donor = run.trial("000").path, run.trial("001").path
    after = 4096 + 128
    assert [value for at, value in curve(start, "pbt/weights_from") if at <= after][-2:] == [0, 1]
    for name, (low, high) in {"lr": (1e-3, 1e-2), "clip": (0.1, 0.3), "epochs": (2, 5)}.items():
        used = curve(start, f"update/{name}")
        assert used == curve(start, f"pbt/params.{name}")
        assert dict(used)[after] != dict(curve(donor, f"update/{name}"))[after]
        assert all(low <= value <= high for at, value in used if at >= after)
    # The first rollout after the copy is played by the donor's weights in the donor's envs.
    assert dict(curve(start))[after] == dict(curve(donor))[after]
    assert [at for at, _ in curve(start, "update/lr")] == list(range(128, 12_289, 128))
    assert {type(record.settings["params.epochs"]) for record in records} == {int}

    best = resolve(run.best_file).experiment
    assert best.schedule
    events, _ = finish(trial_of(run.best_file))
    replayed = series(events, "update/policy_loss")[-1]
    assert replayed == curve(run.trial(records[0].name).path, "update/policy_loss")[-1]


@pytest.mark.parametrize("method", ["pbt", "pb2"])
def test_a_population_keeps_its_actors_and_goes_on_when_a_member_dies(sweep, method, tmp_path):
    space = {"params.lr": {"log_uniform": [1e-4, 1e-2]}, "env_config.at": {"uniform": [1e3, 1e4]}}
    settings = {
        "env_config": {
            "fate": {"pbt": "dies", "pb2": "raises"}[method],
            "at": 20,
            "diary": str(tmp_path / "diary"),
        },
        "evaluation.env_config": {},
        "resources.restarts": 0,
        "resources.cpus": 4,  # so that one actor fits at a time, and has to serve every round
        "evaluation.every": {"pbt": 64, "pb2": 256}[method],  # a batch is 128
    }
    search = {"method": method, "trials": 3, "space": space}
    _, records, _ = sweep("tests.sweep_envs:Risky", search, **settings)
    assert [(record.status, record.trial == 0) for record in records] == [
        ("finished", False),
        ("finished", False),
        ("failed", True),
    ]
    actors = {entry["pid"] for entry in read_diary(tmp_path / "diary")}
    assert len(actors) == {"pbt": 2, "pb2": 1}[method]  # only a death costs one
    assert all(1e-4 <= record.settings["params.lr"] <= 1e-2 for record in records)


def test_poor_trials_are_pruned_by_env_steps_but_never_the_start(sweep, tmp_path):
    space = {"params.lr": {"choice": [1e-8, 2e-8, 3e-8, 4e-8, 3e-3, 4e-3, 5e-3, 6e-3, 7e-3]}}
    search = {"method": "grid", "parallel": 1, "space": space}
    settings = {"params.lr": 1e-9, "steps": 2560, "env_config": {"diary": str(tmp_path / "diary")}}
    run, records, winner = sweep("tests.sweep_envs:Risky", search, **settings)
    pruned = [record for record in records if record.status == "pruned"]
    assert pruned == records[-len(pruned) :] != []
    assert all(record.trial >= 5 and record.env_steps in (768, 1536) for record in pruned)
    assert winner.settings["params.lr"] > 1e-3
    assert load_policy(run.path).env_steps > 0
    diary = read_diary(tmp_path / "diary")
    assert len({entry["pid"] for entry in diary}) == 1  # ten trials, and one actor
    # Only the best few keep a checkpoint, and no temporary one is left.
    kept = sorted({file.parts[-3] for file in run.path.rglob("checkpoint_*")})
    assert kept == sorted(record.name for record in records[:3])


@pytest.mark.parametrize("prune", [False, True])
def test_an_actor_that_is_slow_to_start_keeps_its_trial_while_others_wait(sweep, tmp_path, prune):
    space = {"env_config.number": {"choice": [1, 2]}}
    search = {"method": "grid", "parallel": 2, "prune": prune, "space": space}
    settings = {"env_config": {"diary": str(tmp_path / "diary")}, "evaluation.env_config": {}}
    sweep("tests.sweep_envs:Staggered", search, lambda run: run_with_tune(run, room=2), **settings)
    diary = read_diary(tmp_path / "diary")
    begun = list(dict.fromkeys((entry["number"], entry["pid"]) for entry in diary))
    assert sorted(number for number, _ in begun[:3]) == [0, 1, 2]
    assert len({pid for _, pid in begun}) == 2


def test_a_crash_or_an_impossible_combination_ranks_last_and_the_search_goes_on(sweep):
    space = {
        "env_config.fate": {"choice": ["lives", "dies"]},
        "policy.memory": {"choice": ["none", "gru"]},
    }
    search = {"method": "grid", "parallel": 1, "space": space}
    settings = {
        "env_config": {"fate": "lives"},
        "params.engine": "compiled",
        "resources.restarts": 0,
    }
    _, records, _ = sweep("tests.sweep_envs:Risky", search, **settings)
    assert [record.status for record in records] == ["finished", "failed", "failed", "failed"]
    causes = sorted(record.cause for record in records[1:])
    assert causes[0].startswith("The trial's process died")
    assert all("params.engine and policy.memory" in cause for cause in causes[1:])


def test_a_trial_that_dies_while_taking_over_an_actor_is_restarted_too(sweep, tmp_path):
    space = {"env_config.fate": {"choice": [f"dies at birth unless {tmp_path}/mark"]}}
    search = {"method": "grid", "parallel": 1, "space": space}
    run, records, _ = sweep("tests.sweep_envs:Risky", search, env_config={"at": 0})
    assert [record.status for record in records] == ["finished", "finished"]
    assert run.journal_file.read_text().count("001 lost a process") == 1


def test_a_choice_that_fails_on_new_seeds_gives_way_to_the_start(sweep):
    space = {"env_config.fate": {"choice": ["needs seed 0"]}, "params.lr": {"choice": [1e-2]}}
    search = {"method": "grid", "parallel": 1, "space": space, "confirm_seeds": 1}
    run, records, winner = sweep("tests.sweep_envs:Risky", search, run_here, **{"params.lr": 1e-9})
    assert (records[0].trial, winner.confirmation.best.iqm) == (1, None)
    assert "1 run failed" in winner.warnings[0]
    assert resolve(run.best_file).experiment.params.lr == 1e-9


def test_a_budget_in_minutes_ends_the_search(sweep):
    search = {"method": "random", "minutes": 1e-6, "prune": False, "confirm_seeds": 2}
    run, records, winner = sweep("tests.known_envs:Dial", search, run_here)
    assert "search.minutes: the later stages" in run.journal_file.read_text()
    assert [(record.trial, record.status) for record in records] == [(0, "finished")]
    assert (winner.settings, winner.confirmation.verdict) == (winner.start, None)
    assert "both sides are the same runs" in winner.warnings[-1]


def test_when_every_trial_fails_there_is_no_best(sweep, tmp_path):
    with pytest.raises(RunError, match=r"no best trial: every run failed(.|\n)*nan for the reward"):
        sweep("tests.sweep_envs:Risky", {"trials": 2}, run_here, env_config={"fate": "diverges"})
    assert [len(list(tmp_path.rglob(name))) for name in ("policy.json", "best.yaml")] == [3, 0]


def test_ray_places_shares_of_a_card_as_they_are_counted():
    groups = [ray.util.placement_group([{"GPU": 0.4}]) for _ in range(3)]
    try:
        ready, _ = ray.wait([group.ready() for group in groups], num_returns=2, timeout=60)
        states = [ray.util.placement_group_table(group)["state"] for group in groups]
        assert (len(ready), sorted(states)) == (2, ["CREATED", "CREATED", "PENDING"])
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def test_the_algorithm_itself_is_searched(sweep):
    search = {
        "method": "grid",
        "prune": False,
        "space": {"algorithm": {"choice": ["ppo", "dqn", "sarsa", "value_iteration"]}},
        "per_algorithm": {"dqn": {"params": {"learning_starts": 10**6}}},
    }
    settings = {"steps": 600, "params.lr": 1e-8, "evaluation.episodes": 50}
    run, records, winner = sweep("FrozenLake-v1", search, run_here, **settings)
    assert [record.status for record in records] == ["finished"] * 4
    assert winner.settings == {"algorithm": "value_iteration"}
    policies = [load_policy(run.trial(record.name).path) for record in records]
    assert {each.algorithm for each in policies} == {"ppo", "dqn", "sarsa", "value_iteration"}
    again = trial_of(run.best_file, evaluation={"episodes": 50})
    assert finish(again)[1].return_mean > 0.5
    assert again.best._files() == load_policy(run.path)._files()


def test_rays_workers_have_the_priority_of_the_command():
    assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)
