"""The settings that every contender is given: PPO with a separate 64x64 tanh actor and critic."""

from dataclasses import dataclass

LR, GAMMA, GAE_LAMBDA, CLIP, VALUE_COEF, MAX_GRAD_NORM = 3e-4, 0.99, 0.95, 0.2, 0.5, 0.5


@dataclass(frozen=True)
class Workload:
    env: str
    num_envs: int
    rollout_steps: int
    minibatch_size: int
    epochs: int
    rollyard_steps: int  # the peers are timed for a fixed number of seconds instead

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_steps


WORKLOADS = {
    "classic": Workload("CartPole-v1", 4, 128, 128, 4, rollyard_steps=512_000),
    "wide": Workload("CartPole-v1", 256, 32, 2048, 4, rollyard_steps=819_200),
    "mujoco": Workload("HalfCheetah-v5", 8, 256, 64, 10, rollyard_steps=102_400),
}

# Each trial of the timed sweep. None of the searched settings changes a trial's cost.
SWEEP_STEPS = 100_000
SWEEP = Workload("CartPole-v1", 16, 64, 128, 4, rollyard_steps=SWEEP_STEPS)
SWEEP_SPACE = {
    "params.lr": {"log_uniform": [1e-4, 1e-2]},
    "params.gae_lambda": {"uniform": [0.8, 1.0]},
    "params.clip": {"uniform": [0.1, 0.3]},
}
