"""RLlib's own algorithms: what they learn from our envs, and that the export is their policy."""

import contextlib

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from ray.rllib.core import DEFAULT_MODULE_ID, Columns

from rollyard import InputError, RunError
from rollyard.experiment.layers import keyword_layer
from rollyard.experiment.loading import resolve
from rollyard.policy.onnx_export import export_onnx
from rollyard.policy.player import Player
from rollyard.stock import buffers, learners
from rollyard.sweep.learning import agent_for
from rollyard.sweep.preflight import Plan, checked
from tests.contract.stock_parts import Diary
from tests.contract.test_algorithms import DREAMS, REPLAY, ROLLOUTS
from tests.datasets import logged
from tests.known_envs import Endless, Mixer, Throttle

MIXER, PARTS = "tests.known_envs:Mixer", "tests.contract.stock_parts"


@pytest.fixture
def agent_of():
    with contextlib.ExitStack() as agents:

        def agent_of(env, name, steps=256, **settings):
            settings |= {"algorithm": name, "steps": steps}
            agent = agent_for(resolve(env, keyword_layer(settings)).experiment, None)
            agents.callback(agent.close)
            return agent

        yield agent_of


def trained(agent):
    while (latest := agent.iterate())[0] < agent._experiment.steps:
        pass
    return latest[1]


def module_of(agent):
    return agent.learner.module[DEFAULT_MODULE_ID]


def batch_of(agent, observations):
    return {Columns.OBS: torch.from_numpy(agent._scales.standardize(np.float32(observations)))}


def exported_outputs(policy, observations):
    inputs = policy._encoder.blank(len(observations), policy._decoder.num_options)
    inputs.features[:] = observations
    return Player(policy._network, policy._decoder, inputs).outputs(True)


@pytest.mark.parametrize(
    ("name", "kind", "hidden"),
    [
        ("rllib_ppo", "both", [8, 4]),
        ("rllib_ppo", "amounts", [8]),
        ("appo", "levers", [8]),
        ("impala", "amounts", [8, 4]),
        ("sac", "amounts", [8, 4]),
        ("sac", "lever", [8]),
        ("bc", "both", [8, 4]),
        ("bc", "amounts", [8]),
        ("marwil", "levers", [8, 4]),
        ("cql", "amounts", [8]),
        ("iql", "amounts", [8, 4]),
    ],
    ids=str,
)
def test_an_exported_policy_has_the_distribution_of_rllibs(name, kind, hidden, agent_of, tmp_path):
    settings = {"params": (REPLAY if name == "sac" else ROLLOUTS) | {"lr": 0.01}}
    if name in ("bc", "marwil", "cql", "iql"):
        logged(Mixer(kind), 5).to_csv(tmp_path / "log.csv")
        settings = {"dataset": tmp_path, "params": {"minibatch_size": 16, "lr": 0.01}}
    agent = agent_of(MIXER, name, env_config={"kind": kind}, policy={"hidden": hidden}, **settings)
    trained(agent)
    policy, module = agent.to_policy(), module_of(agent)
    observations = np.float32([[999], [1000.2], [1001]])
    theirs = module.forward_exploration(batch_of(agent, observations))
    logits = theirs[Columns.ACTION_DIST_INPUTS].detach()
    outputs, log_std = exported_outputs(policy, observations)
    ours = np.hstack([outputs, np.broadcast_to(log_std, (3, log_std.shape[-1]))])
    np.testing.assert_allclose(ours, logits, atol=1e-5)
    assert np.ptp(outputs, axis=0).min() > 1e-4
    if kind == "amounts":  # the same draws, after squashing, clipping and scaling
        torch.manual_seed(0)
        policy.reset(seed=0)
        spread = module.get_exploration_action_dist_cls().from_logits(logits[:1].repeat(2000, 1))
        expected = 1 + 4 * spread.sample().clip(-1, 1).numpy()
        drawn = np.array([policy.act(observations[0], sample=True) for _ in range(2000)])
        np.testing.assert_allclose(drawn.mean(0), expected.mean(0), atol=0.3)
        np.testing.assert_allclose(drawn.std(0), expected.std(0), atol=0.2)


@pytest.mark.parametrize(
    "rainbow",
    [{}, {"dueling": False, "double_q": False}, {"atoms": 11, "prioritized": True}],
    ids=str,
)
def test_an_exported_q_network_has_rllibs_values(rainbow, agent_of):
    agent = agent_of(MIXER, "dqn", env_config={"kind": "lever"}, params=REPLAY | rainbow)
    trained(agent)
    observations = np.float32([[999], [1000.2], [1001]])
    theirs = module_of(agent).compute_q_values(batch_of(agent, observations))["qf_preds"].detach()
    np.testing.assert_allclose(
        exported_outputs(agent.to_policy(), observations)[0], theirs, atol=1e-5
    )
    assert agent.to_policy().act(observations[0]) == 4 + theirs[0].argmax()


@pytest.mark.parametrize("kind", ["lever", "amounts"])
def test_an_exported_dreamer_acts_as_rllibs_with_its_most_likely_latent(kind, agent_of):
    agent = agent_of(MIXER, "dreamerv3", 8, env_config={"kind": kind}, params=DREAMS)
    module, noise = module_of(agent), torch.manual_seed(0)
    with torch.no_grad():
        for weights in module.parameters():  # large biases would settle the action alone
            weights += (0.5 if weights.ndim > 1 else 0.05) * torch.randn(
                weights.shape, generator=noise
            )
    layer = module.world_model.posterior_representation_layer

    def most_likely(layer, inputs, drawn):
        scores = layer.z_generating_layer(*inputs).reshape(drawn.shape)
        return torch.nn.functional.one_hot(scores.argmax(-1), drawn.shape[-1]).float()

    layer.register_forward_hook(most_likely)
    policy, seen = agent.to_policy(), set()
    state = {name: value[None] for name, value in module.get_initial_state().items()}
    for step, observation in enumerate(np.random.default_rng(0).normal(1000, 2, (20, 1))):
        with torch.no_grad():
            action, state = module.dreamer_model.forward_inference(
                batch_of(agent, [[observation]])[Columns.OBS],
                state,
                torch.tensor([float(step == 0)]),
            )
        expected = 4 + action.argmax() if kind == "lever" else 1 + 4 * action[0]
        np.testing.assert_allclose(policy.act(observation), expected, atol=1e-3)
        seen.add(str(expected))
    assert len(seen) > 1


@pytest.mark.parametrize(("name", "kind"), [("sac", "amounts"), ("dqn", "lever")])
def test_it_acts_the_same_as_onnx(name, kind, agent_of, tmp_path):
    agent = agent_of(MIXER, name, env_config={"kind": kind}, params=REPLAY | {"lr": 0.01})
    trained(agent)
    export_onnx(policy := agent.to_policy(), file := tmp_path / "policy.onnx")
    observations = np.float32([[950], [999.5], [1001]])
    (actions,) = onnxruntime.InferenceSession(file).run(["action"], {"observation": observations})
    np.testing.assert_allclose(actions, list(map(policy.act, observations)), atol=1e-3)


@pytest.mark.parametrize("kind", ["amounts", "both"])
def test_ppo_starts_as_the_clone_that_it_is_given(kind, agent_of, tmp_path):
    logged(Mixer(kind), 5).to_csv(tmp_path / "log.csv")
    cloning = agent_of(MIXER, "bc", 2000, env_config={"kind": kind}, dataset=tmp_path)
    trained(cloning)
    agent = agent_of(MIXER, "ppo", env_config={"kind": kind}, params={"lr": 1e-9})
    agent.start_from(cloning.to_policy())
    trained(agent)
    observations = np.float32([[999], [1000.2], [1001]])
    theirs, ours = (
        exported_outputs(each.to_policy(), observations)[0] for each in (cloning, agent)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("name", ["rllib_ppo", "appo", "impala", "dqn", "marwil", "iql"])
def test_a_time_limit_or_a_rollouts_end_is_no_end_of_the_task(name, agent_of, tmp_path):
    """One a step for ever is worth 5 here. If episodes of three steps ended it, at most 2.44."""
    params = {"gamma": 0.8, "normalize_rewards": False, "lr": 0.01}
    env, steps, settings = Throttle if name == "iql" else Endless, 3000, {}
    if name in ("marwil", "iql"):
        logged(gymnasium.wrappers.TimeLimit(env(), 3), 20).to_csv(tmp_path / "log.csv")
        params, steps, settings = params | {"minibatch_size": 8}, 2000, {"dataset": tmp_path}
        params |= {"tau": 0.5} if name == "iql" else {}
    else:
        params |= {"num_envs": 4, "rollout_steps": 8}
        params |= {"learning_starts": 1, "target_update_steps": 32} if name == "dqn" else {}
    env = f"tests.known_envs:{env.__name__}"
    agent = agent_of(env, name, steps, max_episode_steps=3, params=params, **settings)
    metrics, module, batch = trained(agent), module_of(agent), batch_of(agent, [[1.0]])
    value = metrics["value/q_mean"] if name == "dqn" else module.compute_values(batch).item()
    assert value == pytest.approx(5, abs=0.3)
    assert (metrics["train/return_mean"], metrics["train/episode_length_mean"]) == (3, 3)


def test_discrete_sac_keeps_half_of_the_entropy(agent_of):
    params = REPLAY | {"lr": 0.01, "updates_per_step": 0.5, "gamma": 0, "initial_alpha": 0.1}
    agent = agent_of(MIXER, "sac", 512, env_config={"kind": "lever"}, params=params)
    trained(agent)
    logits = torch.tensor(exported_outputs(agent.to_policy(), [[1000]])[0])
    entropy = torch.distributions.Categorical(logits=logits).entropy().item()
    assert (logits.argmax(), entropy) == (2, pytest.approx(np.log(3) / 2, abs=0.1))


def test_a_resume_keeps_the_buffer_and_the_temperature_and_takes_new_rates(agent_of, tmp_path):
    settings = {"env_config": {"kind": "amounts"}, "params": REPLAY | {"lr_schedule": "constant"}}
    first = agent_of(MIXER, "sac", **settings)
    trained(first)
    first.save(tmp_path)
    second = agent_of(MIXER, "sac", 512, **settings, **{"params.lr": 0.25e-3})
    second.load(tmp_path)
    for saved, loaded in zip(
        *(each.algorithm.replay.newest(10**9) for each in (first, second)), strict=True
    ):
        assert len(saved) >= 256
        np.testing.assert_array_equal(saved, loaded)
    temperature = learners.adapted_values(second.learner)
    assert temperature == learners.adapted_values(first.learner)
    assert temperature["curr_log_alpha"] != pytest.approx([np.log(0.01)], abs=1e-4)
    assert second.iterate()[1]["update/lr"] == 0.25e-3
    assert second.found.notices == {}


def test_a_buffer_too_large_to_save_keeps_its_newest_steps_and_says_so(
    agent_of, tmp_path, monkeypatch
):
    monkeypatch.setattr(buffers, "MAX_SAVED_BYTES", 4000)
    first, second = (agent_of("CartPole-v1", "dqn", params=REPLAY) for _ in range(2))
    trained(first)
    first.save(tmp_path)
    second.load(tmp_path)
    kept, held = len(second.algorithm.replay), len(first.algorithm.replay)
    assert 50 < kept < 100
    assert f"the newest {kept} of its {held} steps" in second.found.notices["replay buffer"]


def test_exploration_goes_on_from_where_it_was(agent_of, tmp_path):
    params = REPLAY | {"epsilon": 0, "exploration_share": 0.01, "learning_starts": 10**6}
    first, second = (
        agent_of(MIXER, "dqn", params=params, env_config={"kind": "lever"}) for _ in "ab"
    )
    trained(first)
    first.save(tmp_path)
    second.load(tmp_path)
    second.iterate()
    features, actions = second.algorithm.replay.newest(10**9)[:2]
    greedy = module_of(second).compute_q_values({Columns.OBS: torch.from_numpy(features)})
    assert (actions == greedy["qf_preds"].argmax(1).numpy())[len(first.algorithm.replay) :].all()


def test_further_settings_callbacks_and_a_filter_reach_rllib_and_the_policy(agent_of):
    further = {
        "kl_target": 0.5,
        "callbacks": f"{PARTS}:Diary",
        "env_to_module_connector": f"{PARTS}:filtered",
    }
    params = ROLLOUTS | {"rllib": further, "normalize_observations": False}
    agent = agent_of("tests.known_envs:Dial", "rllib_ppo", params=params)
    episodes = trained(agent)["train/episodes"]
    assert agent.algorithm.config.kl_target == 0.5
    assert Diary.lengths == [10] * episodes != []
    network = agent.to_policy()._network
    assert network.observation_clip == 1.5
    assert network.tensors["observation_mean"] == pytest.approx([1000], abs=0.2)
    assert network.tensors["observation_std"] == pytest.approx([3**-0.5], abs=0.1)


@pytest.mark.parametrize(
    ("further", "message"),
    [
        ({"kl_coef": 1}, "PPOConfig has no such attribute. Did you mean kl_coeff"),
        ({"kl_coeff": "much"}, "kl_coeff: expected a number, got 'much'"),
        ({"clip_param": 0.1}, "Use params.clip"),
        ({"evaluation_interval": 1}, "would not use it"),
        ({"callbacks": "tests.nowhere:Name"}, "params.rllib.callbacks"),
        ({"env_to_module_connector": f"{PARTS}:with_history"}, "changes observations"),
    ],
    ids=str,
)
def test_a_further_setting_that_would_do_nothing_or_harm_is_refused(further, message):
    settings = {"algorithm": "rllib_ppo", "params.rllib": further}
    experiment = resolve("CartPole-v1", keyword_layer(settings)).experiment
    with pytest.raises(InputError, match=message):
        checked(Plan(experiment))


@pytest.mark.parametrize("name", ["impala", "sac"])
def test_divergence_is_named(name, agent_of):
    params = (REPLAY if name == "sac" else ROLLOUTS) | {"lr": 1e30, "max_grad_norm": None}
    agent = agent_of("Pendulum-v1", name, 2000, params=params)
    with pytest.raises(RunError, match=r"diverged.*Lower params\.lr"):
        trained(agent)


def test_an_envs_error_is_not_buried_in_rllibs(agent_of):
    agent = agent_of(
        "tests.known_envs:Faulty",
        "appo",
        400,
        params=ROLLOUTS,
        env_config={"at": 40, "fault": "melted"},
    )
    with pytest.raises(RunError, match=r"(?s)^The env failed at its step 4.*melted"):
        trained(agent)


def test_an_early_error_in_dreamer_is_not_called_divergence(agent_of):
    agent = agent_of("CartPole-v1", "dreamerv3", params=DREAMS)
    with pytest.raises(KeyError), learners.divergence_named(agent.learner):
        raise KeyError


def test_what_a_callback_logs_is_a_metric(agent_of):
    hooks = {"callbacks": f"{PARTS}:Meter", "callbacks_on_train_result": f"{PARTS}:count_iteration"}
    agent = agent_of("tests.known_envs:Dial", "rllib_ppo", params=ROLLOUTS | {"rllib": hooks})
    first, second = (agent.iterate()[1] for _ in range(2))
    assert (first["custom/length"], second["custom/loop/iterations"]) == (10, 1)


def test_returns_of_several_steps_run_on_across_rollouts(agent_of):
    params = REPLAY | {"n_step": 5, "rollout_steps": 2, "learning_starts": 10**6}
    agent = agent_of("tests.simulators:Signal", "dqn", params=params)
    trained(agent)
    replay = agent.algorithm.replay
    first_episodes = np.arange(10 * agent._experiment.params.num_envs)
    _, lengths = replay.spans(first_episodes, 5, 1.0)
    assert (np.bincount(lengths) / agent._experiment.params.num_envs).tolist() == [0, 1, 1, 1, 1, 6]


def test_sampled_onnx_draws_as_a_squashed_policy_does(agent_of, tmp_path):
    agent = agent_of("Pendulum-v1", "sac", params=REPLAY)
    policy, observation = agent.to_policy()._acting(sampled=True), np.float32([1, 0, 3])
    policy._network.tensors["log_std_weight"] -= 0.1
    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    drawn = session.run(["action"], {"observation": np.tile(observation, (20_000, 1))})[0]
    policy.reset(seed=0)
    expected = np.array([policy.act(observation) for _ in range(4000)])
    assert drawn.std() == pytest.approx(expected.std(), rel=0.1)
    assert drawn.mean() == pytest.approx(expected.mean(), abs=0.1 * float(expected.std()))
