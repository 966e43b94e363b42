"""The defaults and capabilities of the algorithms for language models."""

import pkgutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from rollyard.algorithms.language import params
from rollyard.config.fields import ConflictError
from rollyard.config.params import FULL_WEIGHT_LR
from rollyard.config.schema import Experiment, dotted
from rollyard.core.interfaces import Trainer
from rollyard.tasks.language.settings import EPISODE_SETTINGS
from rollyard.tasks.language.spec import (
    ACCURACY,
    MINUS_LOSS,
    REWARD,
    LanguageAlgorithmSpec,
    ModelCall,
    params_of,
)

_LIVE = "lr", "weight_decay", "max_grad_norm"
_DEFAULTS = {"steps": 2000, "evaluation": {"episodes": 200, "periodic_episodes": 32}}


@dataclass(frozen=True, kw_only=True)
class ModelSpec(LanguageAlgorithmSpec):
    """`trainer` names its class, whose module imports Transformers."""

    trainer: str
    defaults: dict[str, Any] = field(default_factory=lambda: _DEFAULTS)

    def build_trainer(self, experiment: Experiment, tune_storage: Any) -> Trainer:
        trainer: Trainer = pkgutil.resolve_name(f"{__package__}.{self.trainer}")(experiment)
        return trainer

    def on_learners(
        self, experiment: Experiment, weights: dict[str, Any]
    ) -> AbstractContextManager[tuple[ModelCall, ModelCall]]:
        from rollyard.algorithms.language.remote import on_learners  # imports Ray

        return on_learners(experiment, weights)

    def needs_ray(self, experiment: Experiment) -> bool:
        return bool(experiment.resources.env_runners or experiment.resources.learners)

    def check_settings(self, experiment: Experiment) -> None:
        resources, is_sharded = experiment.resources, params_of(experiment).shard
        if experiment.dataset is None and experiment.env is None:
            other = ", or a text `env`" if "env" in self.uses else ""
            raise ConflictError(["dataset"], f"{self.name} needs one. Add `dataset: FILE`{other}.")
        if self.measure == REWARD and not (experiment.reward or experiment.env):
            why = " to score its completions by" if self.form != "prompts" else ""
            raise ConflictError(
                ["reward"],
                f"{self.name} needs one{why}. Add a line such as `reward: file.py:name`.",
            )
        if experiment.reward and not any(reward.weight for reward in experiment.reward):
            raise ConflictError(["reward"], "every weight is 0. Give one of them a weight.")
        if (resources.env_processes or 1) > 1:
            raise ConflictError(
                ["resources.env_processes"],
                "a language model has no use for this. Set resources.cpus.",
            )
        space = (experiment.search or {}).get("space") or {}
        if self.form != "prompts" and "params.epochs" in dotted(space, ["params"]):
            raise ConflictError(
                ["search.space"],
                "params.epochs is the budget, which all trials share. Leave it out.",
            )
        if is_sharded and resources.learners < 2:
            raise ConflictError(
                ["params.shard", "resources.learners"],
                "a model is sharded among the learners. Ask for two or more.",
            )
        if is_sharded and self.name == "ilql":
            raise ConflictError(
                ["params.shard"], "ilql needs the output layer whole. Leave it out."
            )

    def notices(self, experiment: Experiment) -> list[str]:
        own, notices = params_of(experiment), []
        if not own.lora_rank and own.lr > 10 * FULL_WEIGHT_LR:
            notices.append(
                f"params.lr {own.lr:g} is high for training the weights themselves, where "
                f"{FULL_WEIGHT_LR:g} is usual."
            )
        if experiment.resources.gpus and experiment.resources.env_runners:
            notices.append(
                "Env runners generate on CPUs. Without them the GPUs do, which is usually faster."
            )
        return notices


_ONLINE: dict[str, Any] = {
    "form": "prompts",
    "measure": REWARD,
    "uses": ModelSpec.uses | EPISODE_SETTINGS | {"resources.env_runners"},
    "live_params": (*_LIVE, "kl_coef", "clip", "epochs"),
    "search": {"kl_coef": (0.01, 0.04, 0.1)},
}
_PREFERENCES: dict[str, Any] = {
    "form": "pairs",
    "measure": ACCURACY,
    "trainer": "offline:PreferenceTrainer",
}
_DIRECT: dict[str, Any] = _PREFERENCES | {
    "params": params.DPOParams,
    "live_params": (*_LIVE, "beta"),
    "search": {"beta": (0.03, 0.1, 0.3)},
}

SPECS = [
    ModelSpec(
        name="sft",
        params=params.SFTParams,
        trainer="offline:SFTTrainer",
        form="demonstrations",
        measure=MINUS_LOSS,
        takes_encoder_decoder=True,
        live_params=_LIVE,
    ),
    ModelSpec(
        name="reward_model",
        params=params.RewardModelParams,
        is_reward_model=True,
        can_sample=False,
        live_params=_LIVE,
        **_PREFERENCES,
    ),
    ModelSpec(name="dpo", **_DIRECT),
    ModelSpec(name="ipo", averages_over_tokens=True, **_DIRECT),
    ModelSpec(name="grpo", params=params.GRPOParams, trainer="online:GRPOTrainer", **_ONLINE),
    ModelSpec(name="rloo", params=params.RLOOParams, trainer="online:RLOOTrainer", **_ONLINE),
    ModelSpec(
        name="ilql",
        params=params.ILQLParams,
        trainer="offline:ILQLTrainer",
        form="rewarded",
        measure=REWARD,
        live_params=(*_LIVE, "beta", "expectile", "cql_coef"),
        search={"beta": (1, 2, 4, 8), "expectile": (0.6, 0.7, 0.9)},
    ),
    ModelSpec(
        name="ppo",
        params=params.ModelPPOParams,
        trainer="online:PPOTrainer",
        takes_encoder_decoder=True,
        **_ONLINE,
    ),
]
