"""The params, defaults and capabilities of the algorithms that keep a table."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rollyard.algorithms.tabular.params import PlanningParams, TabularParams
from rollyard.config.params import GAMMAS, Params
from rollyard.config.schema import Experiment
from rollyard.core.interfaces import Trainer
from rollyard.tasks.env.settings import ENV_SETTINGS
from rollyard.tasks.env.single.spec import ONE_CHOICE, EnvAlgorithmSpec

if TYPE_CHECKING:
    from rollyard.environment.batch.base import EnvBatch

MAX_TABLE = 2**22  # states times actions


@dataclass(frozen=True, kw_only=True)
class LearningSpec(EnvAlgorithmSpec):
    params: type[Params] = TabularParams
    uses: frozenset[str] = ENV_SETTINGS | {"info_metrics", "curriculum"}
    live_params: tuple[str, ...] = ("lr", "gamma", "epsilon")
    can_sample: bool = False
    actions: tuple[str, ...] = (ONE_CHOICE,)

    largest_lr = 1.0

    def build_trainer(self, experiment: Experiment, tune_storage: Any) -> Trainer:
        from rollyard.algorithms.tabular.trainers import LearningTrainer

        return LearningTrainer(experiment)

    def why_it_cannot_learn(self, experiment: Experiment, envs: "EnvBatch") -> str | None:
        from rollyard.environment.spaces.states import count_states

        if reason := super().why_it_cannot_learn(experiment, envs):
            return reason
        if count_states(envs.encoder) * envs.decoder.num_options > MAX_TABLE:
            return (
                f"needs whole-numbered observations, and at most {MAX_TABLE:,} states times actions"
            )
        return None


@dataclass(frozen=True, kw_only=True)
class PlanningSpec(EnvAlgorithmSpec):
    params: type[Params] = PlanningParams
    uses: frozenset[str] = ENV_SETTINGS
    live_params: tuple[str, ...] = ("gamma",)
    can_sample: bool = False
    actions: tuple[str, ...] = (ONE_CHOICE,)
    collects_experience: bool = False

    def build_trainer(self, experiment: Experiment, tune_storage: Any) -> Trainer:
        from rollyard.algorithms.tabular.trainers import PlanningTrainer

        return PlanningTrainer(experiment)

    def why_it_cannot_learn(self, experiment: Experiment, envs: "EnvBatch") -> str | None:
        from rollyard.algorithms.tabular.transition_table import publishes_table  # imports SciPy

        if reason := super().why_it_cannot_learn(experiment, envs):
            return reason
        if not publishes_table(envs.env) or experiment.wrappers:
            return "needs an env with Discrete spaces, a transition table `P` and no wrappers"
        return None

    def check_on(self, experiment: Experiment, envs: "EnvBatch") -> list[str]:
        from rollyard.algorithms.tabular.transition_table import read_model

        read_model(envs.env)
        return []


_EXPLORATION = {**GAMMAS, "epsilon": (0.01, 0.05, 0.2), "exploration_share": (0.1, 0.5, 0.9)}

SPECS = [
    LearningSpec(name="q_learning", search=_EXPLORATION),
    LearningSpec(name="sarsa", search=_EXPLORATION),
    PlanningSpec(name="value_iteration", search=GAMMAS, defaults={"steps": 5000}),
    PlanningSpec(name="policy_iteration", search=GAMMAS, defaults={"steps": 100}),
]
