"""The params of MAPPO, VDN, QMIX and MADDPG. Independent PPO and DQN keep their own."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from rollyard.algorithms.off_policy.params import (
    BufferParams,
    BufferSize,
    SomeShare,
    StepsAhead,
    UpdatesPerStep,
)
from rollyard.algorithms.off_policy.variant import ACTION_VALUES, DETERMINISTIC, LOGITS, Variant
from rollyard.algorithms.on_policy.params import PPOParams
from rollyard.config.fields import Count, NotNegative, Share, Switch
from rollyard.config.params import Engine, EnvCount

if TYPE_CHECKING:
    from rollyard.environment.spaces.actions import ActionDecoder


class MAPPOParams(PPOParams):
    entropy_coef: NotNegative = 0.01


class JointParams(BufferParams):
    num_envs: EnvCount = 16
    rollout_steps: Count = 8
    gamma: Share = 0.99
    normalize_observations: Switch = True
    normalize_rewards: Switch = True
    updates_per_step: UpdatesPerStep = 0.1
    buffer_size: BufferSize = 200_000
    n_step: StepsAhead = 1
    tau: SomeShare = 0.01
    epsilon: Share = 0.05
    engine: Engine = "auto"

    def epsilon_at(self, env_steps: int, budget: int, has_policy: bool, has_dataset: bool) -> float:
        return 1.0 if env_steps < self.learning_starts and not has_policy else self.epsilon


class VDNParams(JointParams):
    exploration_share: SomeShare = 0.3

    def variant(self, decoder: "ActionDecoder") -> Variant:
        return Variant(ACTION_VALUES)

    def epsilon_at(self, env_steps: int, budget: int, has_policy: bool, has_dataset: bool) -> float:
        left = 0.0 if has_policy else max(1 - env_steps / (self.exploration_share * budget), 0.0)
        falling = self.epsilon + (1 - self.epsilon) * left
        return max(falling, super().epsilon_at(env_steps, budget, has_policy, has_dataset))


class QMIXParams(VDNParams):
    mixer_size: Annotated[Count, Field(le=1024)] = 32


class MADDPGParams(JointParams):
    epsilon: Annotated[Share, Field(lt=1)] = 0.05
    noise_std: Annotated[NotNegative, Field(le=10)] = 0.2

    def variant(self, decoder: "ActionDecoder") -> Variant:
        return Variant(LOGITS if decoder.num_options else DETERMINISTIC, noise_std=self.noise_std)
