"""A shared policy is told which agent it plays, and still takes the env's own observation."""

import numpy as np
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

import rollyard
from rollyard import InputError
from rollyard.cli.app import app
from rollyard.config.loading import from_yaml, to_yaml
from rollyard.environment.spaces.inputs import History
from rollyard.nn.network import InputTensors
from rollyard.policy.team import Team
from tests.trials import checked, experiment_of, trainer_of
from tests.unit.test_sides import roster_of
from tests.unit.test_teams import PARAMS, REPEAT, trained

DOCKS, TRUCKS = "tests.games:Docks", ["truck_1", "truck_2", "truck_3"]
ONE_TEAM = {"sides": ["*"]}


@pytest.mark.parametrize("algorithm", PARAMS)
def test_like_agents_learn_different_roles(algorithm):
    # With three trucks MADDPG can settle for two docks, even if each has a policy of its own.
    count = 2 if algorithm == "maddpg" else 3
    settings = {"agents": ONE_TEAM, "params": PARAMS[algorithm], "env_config.count": count}
    with trainer_of(DOCKS, algorithm, steps=2048, **settings) as trainer:
        trainer.train_until(2048)
        team = trainer.export_policy()
    assert list(team.policies) == ["truck"]
    assert len(set(team.act(dict.fromkeys(TRUCKS[:count], (0,))).values())) == count


@pytest.mark.slow
def test_rivals_that_share_a_policy_start_alike_and_learn_apart():
    with trainer_of("tests.games:Tug", "ppo", agents={"sides": []}, steps=30_000) as trainer:
        team = trainer.export_policy()
        one, other = (team.for_agent(each)._network.tensors for each in team.agents)
        assert np.array_equal(one["layers.0.bias"], other["layers.0.bias"])
        trainer.train_until(30_000)
        actions = trainer.export_policy().act({"puller_0": [0], "puller_1": [0]})
    assert actions == {"puller_0": 0, "puller_1": 1}


@pytest.mark.slow
def test_a_role_is_saved_exported_and_taken_by_a_further_agent(tmp_path):
    result = trained(DOCKS, **{"evaluation.scenarios": {"busy": {"count": 5}}})
    assert (result.score.return_mean, result.score.scenarios["busy"].return_mean) == (1, 1)
    steps = rollyard.trajectories(result, episodes=1, **{"env_config.count": 5})
    assert steps["action"].tolist()[3:] == steps["action"].tolist()[:2]
    rollyard.load_policy(result).for_agent("truck_2").save(tmp_path / "one")
    assert rollyard.load_policy(tmp_path / "one").act([0]) == steps["action"][1]
    arguments = ["export", str(result.run_dir), "--onnx", str(tmp_path / "truck.onnx")]
    assert "Choose one with --agent" in str(CliRunner().invoke(app, arguments).exception)
    assert CliRunner().invoke(app, [*arguments, "--agent", "truck_3"]).exit_code == 0
    session = onnxruntime.InferenceSession(tmp_path / "truck.onnx")
    assert session.run(None, {"observation": np.zeros((1, 1), np.float32)})[0] == steps["action"][2]


def outputs_in_training(trainer, shown):
    """[steps, agents, outputs], where every agent is shown the same."""
    (network,), (identities,) = trainer.learner.networks, trainer.learner.layout.identities
    agents, found = np.arange(len(identities.codes)), []
    latest = trainer.sampler._envs.groups[0].encoder.blank(len(agents), 3)
    history = History(latest, network.settings.frames, network.memory_width)
    for step, value in enumerate(shown):
        latest.features[:] = np.eye(3)[value]
        history.advance(np.full(len(agents), step == 0))
        with torch.no_grad():
            inputs = InputTensors.of(identities.added_to(history.inputs, agents))
            embedding, history.inputs.memory[:] = network.embed(inputs)
            found.append(network.outputs(embedding)[0].numpy())
    return np.stack(found)


@pytest.mark.parametrize(
    ("algorithm", "count", "policy", "params"),
    [
        ("ppo", 12, {"frames": 2}, {}),
        ("mappo", 2, {"memory": "lstm"}, {}),
        ("ppo", 3, {"memory": "transformer", "custom": "tests.networks:Lookup"}, {}),
        ("dqn", 3, {"hidden": []}, {"dueling": True, "noisy": True}),
    ],
)
def test_an_exported_team_and_a_run_that_starts_from_it_equal_the_trained_network(
    algorithm, count, policy, params, tmp_path
):
    settings = {"agents": ONE_TEAM, "policy": policy, "env_config.count": count}
    settings["params"], shown = PARAMS[algorithm] | params, [0, 2, 1]
    with trainer_of(REPEAT, algorithm, **settings) as trainer:
        trainer.train_until(1)
        trainer.export_policy().save(tmp_path)
        expected, team = outputs_in_training(trainer, shown), Team.load(tmp_path)
    assert np.ptp(expected, axis=1).max() > 0.01
    for index in range(count):
        own = team.for_agent(f"echo_{index}")
        for step, value in enumerate(shown):
            own._read(value, [1, 1, 0])
            outputs, _ = own._player.outputs(step == 0)
            assert outputs[0] == pytest.approx(expected[step, index], abs=1e-5)
    with trainer_of(REPEAT, algorithm, seed=1, **settings) as later:
        later.start_from(team)
        assert outputs_in_training(later, shown) == pytest.approx(expected, abs=1e-5)


def test_in_self_play_the_sides_have_the_same_roles_and_a_code_stays_short():
    roster = roster_of("a_0 a_1 b_0 b_1", sides=["a*", "b*"], self_play="latest")
    assert roster.roles == {"a_0": 0, "a_1": 1, "b_0": 0, "b_1": 1}
    for settings in ({"sides": [], "self_play": "league"}, {"identity": False}):
        assert roster_of("a_0 a_1", **settings).codes_of(["a_0", "a_1"]).shape == (2, 0)
    agents = [f"a_{index}" for index in range(1000)]
    codes = roster_of(" ".join(agents)).codes_of(agents)
    assert np.unique(codes, axis=0).shape == (1000, 10)


def test_a_checkpoint_needs_the_identity_that_it_was_trained_with(tmp_path):
    with trainer_of(DOCKS, "ppo", agents={"identity": False}) as trainer:
        trainer.save(tmp_path)
    with (
        trainer_of(DOCKS, "ppo", agents={}) as trainer,
        pytest.raises(InputError, match="identity: this run was trained with false"),
    ):
        trainer.load(tmp_path)


def test_a_run_that_was_stored_without_the_newer_keys_goes_on_as_it_was_trained():
    def stored_without(key, **settings):
        lines = to_yaml(experiment_of("classic/tictactoe-v3", **settings)).splitlines(True)
        return from_yaml("".join(line for line in lines if f" {key}:" not in line), "stored")

    assert stored_without("nothing").agents.identity
    assert not stored_without("identity").agents.identity
    assert not stored_without("nothing", algorithm="alphazero").params.play_with_env
    assert stored_without("play_with_env", algorithm="alphazero").params.play_with_env


def test_an_rl_module_takes_no_identity():
    policy = {"custom": "tests.contract.rl_modules:Table", "custom_config": {"outputs": 3}}
    with pytest.raises(InputError, match=r"set agents\.identity=false"):
        checked(experiment_of(REPEAT, agents={}, policy=policy))
    with trainer_of(REPEAT, "ppo", agents={"identity": False}, policy=policy) as trainer:
        assert trainer.export_policy().act({"echo_1": 2}) == {"echo_1": 0}
