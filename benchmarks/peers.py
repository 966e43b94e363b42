"""Times one peer on one workload, and prints its steps a second. Started by speed.py.

Each peer is imported by its own function, since no environment has them all.
"""

import functools
import importlib
import itertools
import math
import runpy
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import wrappers

from benchmarks import workloads
from benchmarks.workloads import (
    BARE,
    DEFAULT_SAC,
    INVENTORY,
    REJAX,
    RLLIB,
    RSL,
    SB3,
    SBX,
    SPREAD,
    WORKLOADS,
    ReplayWorkload,
    TrustRegionWorkload,
    Workload,
)

SECONDS = 6
# Steps in one call of rejax, so that it spends its time in compiled code.
_REJAX_STEPS = 32_768
# Steps in one call of `learn`, so that its own start counts for little.
_REPLAY_STEPS = {"dqn": 2048, "sac": 128}


def steady_speed(one_round: Callable[[], object], steps: int) -> float:
    """Whole rounds of sampling and learning, after one that is not timed."""
    one_round()
    started, rounds = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS:
        one_round()
        rounds += 1
    return rounds * steps / (time.perf_counter() - started)


def make_env(name: str) -> Any:
    if name == SPREAD:
        return importlib.import_module(name).parallel_env()
    if ".py:" in name:
        file, _, member = name.rpartition(":")
        return runpy.run_path(file)[member]()
    if name.startswith("ALE/"):
        game = wrappers.AtariPreprocessing(gymnasium.make(f"ale_py:{name}", frameskip=1))
        return wrappers.FrameStackObservation(game, 4)
    if name.startswith("MinAtar/"):
        if name not in gymnasium.registry:
            importlib.import_module("minatar.gym").register_envs()
        return wrappers.FlattenObservation(gymnasium.make(name, disable_env_checker=True))
    if name.startswith("dm_control/"):
        return wrappers.FlattenObservation(gymnasium.make(f"shimmy:{name}"))
    return gymnasium.make(name, disable_env_checker=True)


def rllib_config(workload: Workload) -> Any:
    from ray import tune
    from ray.rllib.algorithms.ppo import PPOConfig

    if (env := workload.env) == INVENTORY:  # RLlib's default network takes no Dict
        tune.register_env(env := "flat", lambda _: wrappers.FlattenObservation(make_env(INVENTORY)))
    config = PPOConfig()
    if env == SPREAD:
        from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

        tune.register_env(env := "spread", lambda _: ParallelPettingZooEnv(make_env(SPREAD)))
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    return (
        config.environment(env)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=workload.num_envs,
            rollout_fragment_length=workload.rollout_steps,
        )
        .training(
            train_batch_size_per_learner=workload.batch_size,
            minibatch_size=workload.minibatch_size,
            num_epochs=workload.epochs,
            lr=workloads.LR,
            gamma=workloads.GAMMA,
            lambda_=workloads.GAE_LAMBDA,
            clip_param=workloads.CLIP,
            vf_loss_coeff=workloads.VALUE_COEF,
            grad_clip=workloads.MAX_GRAD_NORM,
            vf_clip_param=math.inf,
            use_kl_loss=False,
        )
        .rl_module(
            model_config={
                "fcnet_hiddens": [64, 64],
                "fcnet_activation": "tanh",
                "vf_share_layers": False,
            }
        )
        .debugging(log_sys_usage=False)
    )


def stock_rllib(workload: Workload) -> float:
    from rollyard.cluster.local import local_ray

    with local_ray(1, {}):
        return steady_speed(rllib_config(workload).build_algo().train, workload.batch_size)


def baselines_model(algorithm: Any, policy: str, workload: Workload, **settings: Any) -> Any:
    """For Stable-Baselines3 and the libraries that share its interface."""
    from stable_baselines3.common.env_util import make_vec_env

    if isinstance(workload, TrustRegionWorkload):
        settings["n_critic_updates"] = workload.epochs
    else:
        settings |= {"n_epochs": workload.epochs, "clip_range": workloads.CLIP}
        settings |= {"vf_coef": workloads.VALUE_COEF, "max_grad_norm": workloads.MAX_GRAD_NORM}
    return algorithm(
        policy,
        make_vec_env(functools.partial(make_env, workload.env), workload.num_envs),
        n_steps=workload.rollout_steps,
        batch_size=workload.minibatch_size,
        learning_rate=workloads.LR,
        gamma=workloads.GAMMA,
        gae_lambda=workloads.GAE_LAMBDA,
        device="cpu",
        **settings,
    )


def learning_speed(model: Any, workload: Workload) -> float:
    steps = workload.batch_size
    return steady_speed(lambda: model.learn(steps, reset_num_timesteps=False), steps)


def replay_speed(library: str, workload: ReplayWorkload) -> float:
    from stable_baselines3.common.env_util import make_vec_env

    network = {"net_arch": workload.hidden}
    model = getattr(importlib.import_module(library), workload.algorithm.upper())(
        "MlpPolicy",
        make_vec_env(functools.partial(make_env, workload.env), workload.num_envs),
        train_freq=workload.rollout_steps,
        gradient_steps=round(workload.updates_per_step * workload.batch_size),
        batch_size=workload.minibatch_size,
        buffer_size=workloads.BUFFER_SIZE,
        learning_starts=workloads.LEARNING_STARTS,
        learning_rate=workloads.LR,
        gamma=workloads.GAMMA,
        policy_kwargs=network,
        device="cpu",
    )
    steps = _REPLAY_STEPS[workload.algorithm]
    return steady_speed(lambda: model.learn(steps, reset_num_timesteps=False), steps)


def stable_baselines3(workload: Workload) -> float:
    from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
    from stable_baselines3 import PPO

    if isinstance(workload, ReplayWorkload):
        return replay_speed("stable_baselines3", workload)
    if isinstance(workload, TrustRegionWorkload):
        model = baselines_model(TRPO, "MlpPolicy", workload)
    elif "policy.picks" in workload.extra:
        from benchmarks.pooling_peer import PoolingPolicy

        model = baselines_model(MaskablePPO, PoolingPolicy, workload)
    elif "policy.memory" in workload.extra:  # the peer's LSTM also stands in for a transformer
        one_lstm = {"shared_lstm": True, "enable_critic_lstm": False}
        network = one_lstm | {"lstm_hidden_size": workloads.MEMORY_SIZE}
        model = baselines_model(RecurrentPPO, "MlpLstmPolicy", workload, policy_kwargs=network)
    else:
        policy = "CnnPolicy" if workload.env.startswith("ALE/") else "MlpPolicy"
        if workload.env == INVENTORY:
            policy = "MultiInputPolicy"
        model = baselines_model(PPO, policy, workload)
    return learning_speed(model, workload)


def sbx(workload: Workload) -> float:
    from sbx import PPO

    if isinstance(workload, ReplayWorkload):
        return replay_speed("sbx", workload)
    return learning_speed(baselines_model(PPO, "MlpPolicy", workload), workload)


def rejax(workload: Workload) -> float:
    import jax
    from rejax import PPO

    algorithm = PPO.create(
        env=workload.env,
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
        num_envs=workload.num_envs,
        num_steps=workload.rollout_steps,
        num_minibatches=workload.batch_size // workload.minibatch_size,
        num_epochs=workload.epochs,
        learning_rate=workloads.LR,
        gamma=workloads.GAMMA,
        gae_lambda=workloads.GAE_LAMBDA,
        clip_eps=workloads.CLIP,
        ent_coef=0.0,
        vf_coef=workloads.VALUE_COEF,
        max_grad_norm=workloads.MAX_GRAD_NORM,
    )
    updates = _REJAX_STEPS // workload.batch_size

    @jax.jit
    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, updates, lambda _, now: algorithm.train_iteration(now), state)

    state = train(algorithm.init_state(jax.random.key(0)))  # its types settle in the first call

    def one_round() -> None:
        nonlocal state
        state = jax.block_until_ready(train(state))

    return steady_speed(one_round, updates * workload.batch_size)


def rsl_rl(workload: Workload) -> float:
    from benchmarks.commands import import_peers_from
    from benchmarks.torch_heaters import Heaters

    import_peers_from("rsl-peers")
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class Adapted(Heaters):
        num_actions, cfg = 1, None

        def get_observations(self) -> Any:
            return TensorDict(self._measured(), [self.num_envs])

        def step(self, action: Any) -> Any:
            groups, rewards, _, truncated, _ = super().step(action)
            return TensorDict(groups, [self.num_envs]), rewards, truncated, {"time_outs": truncated}

    model = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "tanh"}
    model["obs_normalization"] = True
    settings = {
        "num_steps_per_env": workload.rollout_steps,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": workload.epochs,
            "num_mini_batches": workload.batch_size // workload.minibatch_size,
            "learning_rate": workloads.LR,
            "schedule": "fixed",
            "use_clipped_value_loss": False,
            "entropy_coef": 0.0,
            "value_loss_coef": workloads.VALUE_COEF,
            "max_grad_norm": workloads.MAX_GRAD_NORM,
        },
    }
    (env := Adapted(workload.num_envs)).reset(seed=0)
    runner = OnPolicyRunner(env, settings)
    return steady_speed(lambda: runner.learn(1), workload.batch_size)


def bare_loop(workload: Workload) -> float:
    """Only stepping and resetting the same envs, with actions that were sampled beforehand."""
    envs = [make_env(workload.env) for _ in range(workload.num_envs)]
    if workload.env == SPREAD:
        return bare_games(envs, workload)
    if "wrappers" in workload.extra:
        envs = list(map(wrappers.OrderEnforcing, envs))
    sampled = [envs[0].action_space.sample() for _ in range(workload.batch_size)]
    actions = [each.item() if each.ndim == 0 else each for each in sampled]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def one_round() -> None:
        for env, action in zip(itertools.cycle(envs), actions):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return steady_speed(one_round, workload.batch_size)


def bare_games(envs: list[Any], workload: Workload) -> float:
    spaces = {agent: envs[0].action_space(agent) for agent in envs[0].possible_agents}
    actions = [
        {agent: int(space.sample()) for agent, space in spaces.items()}
        for _ in range(workload.batch_size)
    ]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def one_round() -> None:
        for env, action in zip(itertools.cycle(envs), actions):
            env.step(action)
            if not env.agents:
                env.reset()

    return steady_speed(one_round, workload.batch_size)


PEERS = {RLLIB: stock_rllib, SB3: stable_baselines3, SBX: sbx, REJAX: rejax}
PEERS |= {RSL: rsl_rl, BARE: bare_loop}

if __name__ == "__main__":
    print(PEERS[sys.argv[1]]((WORKLOADS | DEFAULT_SAC)[sys.argv[2]]))
