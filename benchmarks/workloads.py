"""The settings that every contender is given. PPO has a separate 64x64 tanh actor and critic."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

LR, GAMMA, GAE_LAMBDA, CLIP, VALUE_COEF, MAX_GRAD_NORM = 3e-4, 0.99, 0.95, 0.2, 0.5, 0.5
MEMORY_SIZE = 64
# Learning starts at once, so that hardly a step is timed without its update.
BUFFER_SIZE, LEARNING_STARTS = 100_000, 1
_OF_PPO = "epochs", "gae_lambda", "clip", "value_coef", "max_grad_norm"

RLLIB, SB3, SBX, REJAX = "stock RLlib", "Stable-Baselines3", "SBX", "rejax"
RSL, BARE = "rsl_rl", "the envs alone"
INVENTORY = f"{Path(__file__).parents[1]}/envs/inventory.py:Inventory"
_HEATERS = f"{Path(__file__).with_name('torch_heaters.py')}:Heaters"
JOBS = Path(__file__).with_name("jobs.py")
_SENSORS = Path(__file__).with_name("sensors.py")


@dataclass(frozen=True)
class Workload:
    env: str
    num_envs: int
    rollout_steps: int
    minibatch_size: int
    epochs: int
    rollyard_steps: int  # the peers are timed for a fixed number of seconds instead
    peers: tuple[str, ...] = ()
    extra: dict[str, Any] = field(default_factory=dict)  # further settings of Rollyard's

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def settings(self) -> dict[str, Any]:
        """For `rollyard train`."""
        return {
            "preset": "none",
            "steps": self.rollyard_steps,
            # Training waits for a store that is named, so MLflow's start-up is not timed.
            "tracking_uri": "sqlite:///named.db",
            "evaluation.episodes": 2,  # the final score, which comes after the timed span
            "params.num_envs": self.num_envs,
            "params.rollout_steps": self.rollout_steps,
            "params.minibatch_size": self.minibatch_size,
            "params.epochs": self.epochs,
            "params.lr": LR,
            "params.lr_schedule": "constant",
            "params.gamma": GAMMA,
            "params.gae_lambda": GAE_LAMBDA,
            "params.clip": CLIP,
            "params.value_coef": VALUE_COEF,
            "params.max_grad_norm": MAX_GRAD_NORM,
            "params.exploration": "none",
            "policy.activation": "tanh",
            "policy.log_std_init": 0,
        } | self.extra


class TrustRegionWorkload(Workload):
    """Both contenders have the same default KL, damping and steps of conjugate gradient."""

    @property
    def settings(self) -> dict[str, Any]:
        unused = "params.clip", "params.value_coef"
        shared = {key: value for key, value in super().settings.items() if key not in unused}
        return shared | {"algorithm": "trpo"}


@dataclass(frozen=True, kw_only=True)
class ReplayWorkload(Workload):
    """Stable-Baselines3's defaults, apart from these. Its `epochs` are unused."""

    algorithm: str
    updates_per_step: float
    hidden: list[int]

    @property
    def settings(self) -> dict[str, Any]:
        shared = {
            key: value
            for key, value in super().settings.items()
            if key.removeprefix("params.") not in _OF_PPO
        }
        own = {
            "algorithm": self.algorithm,
            "policy.hidden": self.hidden,
            "policy.activation": "relu",
            "params.updates_per_step": self.updates_per_step,
            "params.buffer_size": BUFFER_SIZE,
            "params.learning_starts": LEARNING_STARTS,
            "params.n_step": 1,
        }
        if self.algorithm == "dqn":
            return shared | own | {"params.double_q": False, "params.dueling": False}
        textbook = {"atoms": 1, "critic_norm": False, "unit_weights": False, "policy_delay": 1}
        textbook |= {"tau": 0.005, "pessimism": "always"}
        return shared | own | {f"params.{name}": value for name, value in textbook.items()}


# With any wrapper, Rollyard steps Gymnasium's own env and not its compiled twin.
PLAIN = {"wrappers": "[OrderEnforcing]"}
_CLASSIC = Workload("CartPole-v1", 4, 128, 128, 4, 4_096_000, (RLLIB, SB3, SBX, REJAX))
_WIDE = Workload("CartPole-v1", 256, 32, 2048, 4, 5_120_000, (RLLIB, SB3, SBX, REJAX))
_ON_TORCH = replace(_CLASSIC, rollyard_steps=153_600, peers=(SB3,))
_ATARI = {
    "env_config.frameskip": 1,
    "wrappers": "[AtariPreprocessing]",
    "policy.frames": 4,
    "policy.hidden": "[]",
    # The preset evaluates once in a million steps, so none falls into a span this short.
    "evaluation.every": 1_000_000,
    "evaluation.periodic_episodes": 1,
    "evaluation.max_steps": 100,
}

_DQN = ReplayWorkload(
    *("CartPole-v1", 8, 8, 64, 1, 2_000_000, (SB3, SBX)),
    algorithm="dqn",
    updates_per_step=0.25,
    hidden=[64, 64],
)

SPREAD = "mpe2.simple_spread_v4"
_SPREAD = Workload(SPREAD, 16, 128, 256, 4, 614_400, (RLLIB,))

WORKLOADS = {
    "classic": _CLASSIC,
    "classic-plain": replace(_CLASSIC, rollyard_steps=819_200, peers=(RLLIB, SB3), extra=PLAIN),
    "wide": _WIDE,
    "wide-plain": replace(_WIDE, rollyard_steps=1_638_400, peers=(RLLIB, SB3, BARE), extra=PLAIN),
    "mujoco": Workload("HalfCheetah-v5", 8, 256, 64, 10, 307_200, (RLLIB, SB3, SBX, BARE)),
    "dict": Workload(INVENTORY, 16, 128, 256, 4, 614_400, (RLLIB, SB3)),
    "torch-mlp": replace(_ON_TORCH, extra=PLAIN | {"params.engine": "torch"}),
    "torch-lstm": replace(
        _ON_TORCH, extra=PLAIN | {"policy.memory": "lstm", "policy.memory_size": MEMORY_SIZE}
    ),
    "torch-transformer": replace(
        _ON_TORCH,
        rollyard_steps=20_480,
        extra=PLAIN | {"policy.memory": "transformer", "policy.memory_size": MEMORY_SIZE},
    ),
    "trpo": TrustRegionWorkload("CartPole-v1", 4, 512, 128, 10, 81_920, (SB3,), PLAIN),
    "trpo-mujoco": TrustRegionWorkload("HalfCheetah-v5", 16, 512, 256, 10, 65_536, (SB3,)),
    "512-numbers": Workload(f"{_SENSORS}:Sensors", 16, 128, 256, 4, 204_800, (SB3,)),
    "8192-numbers": Workload(f"{_SENSORS}:ManySensors", 16, 128, 256, 4, 61_440, (SB3,)),
    "torch-atari": Workload("ALE/Pong-v5", 8, 128, 256, 4, 10_240, (SB3,), _ATARI),
    # Its background scrolls, so far fewer of its patches are alike.
    "torch-atari-busy": Workload("ALE/Zaxxon-v5", 8, 128, 256, 4, 5120, (SB3,), _ATARI),
    "simulator": Workload(_HEATERS, 64, 24, 384, 5, 614_400, (RSL,)),
    "simulator-wide": Workload(_HEATERS, 4096, 24, 24_576, 5, 2_949_120, (RSL,)),
    "sets": Workload(
        f"{JOBS}:PaddedJobs", 16, 128, 256, 4, 204_800, (SB3,), {"policy.picks": "observation"}
    ),
    "spread": _SPREAD,
    # With a setting that the twin does not take, and that changes nothing, it steps mpe2's own.
    "spread-plain": replace(
        _SPREAD, rollyard_steps=61_440, peers=(RLLIB, BARE), extra={"env_config.curriculum": False}
    ),
    "dqn": _DQN,
    "dqn-wide": replace(_DQN, num_envs=16, rollout_steps=16),
    "dqn-one-env": replace(_DQN, num_envs=1, rollout_steps=4, rollyard_steps=400_000),
    "sac": ReplayWorkload(
        *("Pendulum-v1", 1, 1, 256, 1, 6000, (SB3, SBX)),
        algorithm="sac",
        updates_per_step=1,
        hidden=[256, 256],
    ),
}
# Stable-Baselines3's default SAC, on the envs that Rollyard's default is scored on.
DEFAULT_SAC = {
    env: replace(WORKLOADS["sac"], env=env)
    for env in (
        *("Hopper-v4", "Walker2d-v4", "Ant-v4", "Ant-v5", "HalfCheetah-v4", "Humanoid-v4"),
        "dm_control/walker-run-v0",
    )
}
ON_TWO_CORES = {"Humanoid-v5": Workload("Humanoid-v5", 16, 128, 256, 4, 61_440), "wide": _WIDE}

# Each trial of the timed sweep. None of the searched settings changes a trial's cost.
SWEEP_STEPS = 100_000
SWEEP = Workload("CartPole-v1", 16, 64, 128, 4, rollyard_steps=SWEEP_STEPS)
SWEEP_SPACE = {
    "params.lr": {"log_uniform": [1e-4, 1e-2]},
    "params.gae_lambda": {"uniform": [0.8, 1.0]},
    "params.clip": {"uniform": [0.1, 0.3]},
}
