"""The params of DQN, Rainbow, DDPG, TD3 and SAC, with their defaults."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from rollyard.algorithms.off_policy.variant import (
    ACTION_VALUES,
    DETERMINISTIC,
    GAUSSIAN,
    LOGITS,
    Variant,
)
from rollyard.config.fields import (
    AnyCase,
    Count,
    NotNegative,
    Number,
    Positive,
    Schedule,
    Share,
    Switch,
    Whole,
)
from rollyard.config.params import ActionNoise, EnvCount, RolloutParams, SamplingParams

if TYPE_CHECKING:
    from rollyard.environment.spaces.actions import ActionDecoder

MinibatchSize = Annotated[Count, Field(le=2**20)]
UpdatesPerStep = Annotated[Positive, Field(le=100)]
BufferSize = Annotated[Count, Field(le=10**8)]
StepsAhead = Annotated[Count, Field(le=100)]
Atoms = Annotated[Count, Field(le=1001)]
SomeShare = Annotated[Share, Field(gt=0)]
Pessimism = Annotated[Literal["auto", "always"], AnyCase]
_RANDOM_STEPS = 10_000
_ATOMS = 48  # a whole number of the compiled engine's tiles


class BufferParams(RolloutParams):
    """The params of every `ReplayUpdater`, for one agent or for a team."""

    minibatch_size: MinibatchSize = 128
    updates_per_step: UpdatesPerStep = 0.5
    lr: Positive = 1e-3
    lr_schedule: Schedule = "linear"
    max_grad_norm: Positive | None = 10.0
    buffer_size: BufferSize = 100_000
    learning_starts: Count = 1000
    n_step: StepsAhead = 3

    def variant(self, decoder: "ActionDecoder") -> Variant:
        raise NotImplementedError

    def epsilon_at(self, env_steps: int, budget: int, has_policy: bool, has_dataset: bool) -> float:
        """The share of random actions, in a run that may start from a policy or a dataset."""
        raise NotImplementedError


class ReplayParams(BufferParams, SamplingParams):
    num_envs: EnvCount = 4
    rollout_steps: Count = 16
    prioritized: Switch = False
    her: Switch = False
    level_critic: Switch = True
    logged_share: Annotated[Share, Field(lt=1)] = 0.5

    @property
    def keeps_infos(self) -> bool:
        return self.her


class DQNParams(ReplayParams):
    dependencies = (*SamplingParams.dependencies, ("params.value_limit", "params.atoms", 1))

    minibatch_size: MinibatchSize = 64
    updates_per_step: UpdatesPerStep = 0.25
    lr: Positive = 3e-3
    target_update_steps: Count = 100
    epsilon: Share = 0.05
    exploration_share: SomeShare = 0.2
    double_q: Switch = True
    dueling: Switch = True
    noisy: Switch = False
    atoms: Atoms = 1
    value_limit: Positive = 10.0

    def variant(self, decoder: "ActionDecoder") -> Variant:
        parts = self.model_dump(include={"double_q", "dueling", "noisy", "atoms", "value_limit"})
        return Variant(ACTION_VALUES, **parts)

    def epsilon_at(self, env_steps: int, budget: int, has_policy: bool, has_dataset: bool) -> float:
        if has_policy:
            return self.epsilon
        if env_steps < self.learning_starts and not has_dataset:
            return 1.0
        left = max(1 - env_steps / (self.exploration_share * budget), 0.0)
        return self.epsilon + (1 - self.epsilon) * left


class RainbowParams(DQNParams):
    prioritized: Switch = True
    epsilon: Share = 0.0
    noisy: Switch = True
    atoms: Atoms = 51
    value_limit: Positive = 5.0


class ActorCriticParams(ReplayParams):
    action_noise: ActionNoise = "pink"
    random_steps: Annotated[Whole, Field(ge=0, le=10**15)] | None = None
    lr: Positive = 2e-3
    n_step: StepsAhead = 2
    tau: SomeShare = 0.04
    policy_delay: Annotated[Count, Field(le=1000)] = 2
    atoms: Atoms | None = None
    value_limit: Positive = 3.0
    critic_norm: Switch = True
    unit_weights: Switch = True

    def _variant(self, kind: int, critics: int, **own: Any) -> Variant:
        shared = self.model_dump(
            include={"policy_delay", "value_limit", "critic_norm", "unit_weights"}
        )
        atoms = self.atoms or (1 if kind == LOGITS else _ATOMS)
        return Variant(kind, critics, atoms=atoms, **shared, **own)

    def epsilon_at(self, env_steps: int, budget: int, has_policy: bool, has_dataset: bool) -> float:
        random_steps = self.random_steps
        if random_steps is None:
            usual = max(self.learning_starts, min(_RANDOM_STEPS, budget // 5))
            random_steps = 0 if has_policy or has_dataset else usual
        return 1.0 if env_steps < random_steps else 0.0


class DDPGParams(ActorCriticParams):
    noise_std: Annotated[NotNegative, Field(le=10)] = 0.2
    saturation_cost: NotNegative = 5e-4

    def variant(self, decoder: "ActionDecoder") -> Variant:
        parts = self.model_dump(include={"noise_std", "saturation_cost"})
        return self._variant(DETERMINISTIC, critics=1, **parts)


class TD3Params(DDPGParams):
    pessimism: Pessimism = "auto"
    target_noise: Annotated[NotNegative, Field(le=10)] = 0.2
    target_noise_clip: NotNegative = 0.5

    def variant(self, decoder: "ActionDecoder") -> Variant:
        parts = self.model_dump(include={"target_noise", "target_noise_clip"})
        return super().variant(decoder)._replace(critics=2, **parts)


class SACParams(ActorCriticParams):
    pessimism: Pessimism = "auto"
    initial_alpha: Positive = 0.01
    target_entropy: Number | None = None

    def variant(self, decoder: "ActionDecoder") -> Variant:
        target = self.target_entropy
        if decoder.num_continuous:
            kind, target = GAUSSIAN, -decoder.num_continuous if target is None else target
        else:
            kind, target = LOGITS, 0.5 if target is None else target / math.log(decoder.num_options)
        return self._variant(
            kind, 2, initial_alpha=self.initial_alpha, target_entropy=float(target)
        )
