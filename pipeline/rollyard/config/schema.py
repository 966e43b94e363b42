"""Every setting, with its type, range and default. docs/settings.md explains them."""

import math
import re
from collections.abc import Container, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from rollyard.config.agents import AgentSettings, is_rule, is_run
from rollyard.config.fields import (
    AnyCase,
    ConflictError,
    Convolution,
    Count,
    Keywords,
    MissingEnvError,
    Number,
    OrEmpty,
    OrNoKeys,
    OrNone,
    Positive,
    Section,
    Share,
    Switch,
    Text,
    Whole,
    Width,
)
from rollyard.config.goals import Objective, Stage, StopSettings
from rollyard.config.layers import overlay
from rollyard.config.params import EnvParams, Params
from rollyard.config.rewards import Rewards, is_folder
from rollyard.config.secrets import secrets_in
from rollyard.config.tags import Tags
from rollyard.core.interfaces import AlgorithmSpec, Task
from rollyard.core.registry import (
    ALGORITHMS,
    algorithms_for_agents,
    algorithms_for_models,
    algorithms_using,
    spec_for,
)

MAX_TRIALS, MAX_SEEDS = 10_000, 1000

# Which copies of an env can be open together, from the least demanding env to the most.
Copies = Literal["any", "distinct_indices", "one_per_process", "one_at_a_time"]


def _algorithm(name: Any) -> str:
    if not (isinstance(name, str) and name.lower() in ALGORITHMS):
        raise PydanticKnownError("literal_error", {"expected": ", ".join(map(repr, ALGORITHMS))})
    return name.lower()


AlgorithmName = Annotated[str, BeforeValidator(_algorithm)]


# "Name", or {"Name": its keyword arguments}.
Wrapper = str | dict[str, dict[str, Any] | None]


def wrapper_parts(wrapper: Wrapper) -> tuple[str, dict[str, Any]]:
    """A wrapper's reference and its keywords. A bare name is one of Gymnasium's own."""
    ((name, settings),) = ({wrapper: None} if isinstance(wrapper, str) else wrapper).items()
    if ":" not in name and not name.endswith(".py"):
        module, _, member = name.rpartition(".")
        name = f"{module or 'gymnasium.wrappers'}:{member}"
    return name, settings or {}


def _wrapper(value: Any) -> Any:
    entries = list(value.items()) if isinstance(value, dict) else [(value, None)]
    name, settings = entries[0] if len(entries) == 1 else (None, None)
    if not (name and isinstance(name, str) and isinstance(settings, dict | None)):
        raise ValueError(
            "expected a wrapper's name, or one name with its arguments indented under it, as in "
            "`- ClipReward: {max_reward: 1}`"
        )
    return value


def dotted(values: dict[Any, Any], sections: Container[Any]) -> dict[Any, Any]:
    """`{params: {lr: 1}}` as `{params.lr: 1}`, for each of `sections`."""
    flat = {}
    for key, value in values.items():
        if key in sections and isinstance(value, dict):
            flat.update({f"{key}.{name}": item for name, item in value.items()})
        else:
            flat[key] = value
    return flat


def _changes(value: Any) -> Any:
    """The command line gives a schedule's changes nested, and a file gives them dotted."""
    return dotted(value, ("params", "env_config")) if isinstance(value, dict) else value


def _scenario_name(name: Any) -> str:
    """It becomes part of a metric's name. A year is a good one, and YAML reads that as a number."""
    if not re.fullmatch(r"\w[\w -]{0,59}", str(name)):
        raise ValueError("expected a name of up to 60 letters, digits, spaces and dashes")
    return str(name)


Scenarios = dict[Annotated[str, BeforeValidator(_scenario_name)], Keywords]


class PolicySettings(Section):
    hidden: Annotated[list[Width], Field(max_length=16)] = [64, 64]
    activation: Annotated[Literal["tanh", "relu"], AnyCase] = "tanh"
    log_std_init: Annotated[Number, Field(ge=-10, le=5)] = 0.0
    frames: Annotated[Count, Field(le=64)] = 1
    memory: Annotated[Literal["none", "lstm", "gru", "transformer"], AnyCase, OrNone] = "none"
    memory_size: Width = 64
    memory_steps: Annotated[Count, Field(le=1024)] = 32
    convolutions: Annotated[list[Convolution], Field(max_length=16)] | None = None
    custom: Text | None = None
    custom_config: dict[str, Any] = {}

    @property
    def needs_torch(self) -> bool:
        return self.memory != "none" or self.custom is not None


class EvaluationSettings(Section):
    episodes: Annotated[Count, Field(ge=2, le=1_000_000)] = 100
    periodic_episodes: Annotated[Count, Field(le=10_000)] = 10
    every: Count | None = None
    max_steps: Count | None = None
    dataset: Text | None = None
    baseline: Text | None = None
    opponent: Text | None = None
    env_config: dict[str, Any] | None = None
    actions: Annotated[Literal["auto", "greedy", "sampled"], AnyCase] = "auto"
    scenarios: Annotated[Scenarios, Field(max_length=50), OrNoKeys] = {}


class Resources(Section):
    env_runners: Annotated[Whole, Field(ge=0)] = 0
    env_processes: Annotated[Count, Field(le=1024)] | None = None
    env_copies: Annotated[Copies, AnyCase] | None = None
    learners: Annotated[Whole, Field(ge=0, le=1024)] = 0
    gpus: Share = 0.0
    cpus: Count = 1
    restarts: Annotated[Whole, Field(ge=0, le=10_000)] = 3
    step_timeout: Annotated[Number, Field(ge=1, le=10**8)] | None = None


class RuntimeEnv(Section):
    pip: list[Text] = []
    env_vars: dict[Text, str] = {}


class Search(Section):
    method: Annotated[Literal["optuna", "random", "grid", "pbt", "pb2"], AnyCase] = "optuna"
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = None
    minutes: Positive | None = None
    parallel: Count | None = None
    prune: Switch = True
    finalists: Annotated[Count, Field(le=100)] = 3
    finalist_seeds: Annotated[Whole, Field(ge=0, le=MAX_SEEDS)] = 5
    confirm_seeds: Annotated[Whole, Field(ge=0, le=MAX_SEEDS)] = 10
    space: dict[str, dict[str, list[Any]]] = {}
    per_algorithm: dict[AlgorithmName, dict[Literal["params", "policy"], dict[str, Any]]] = {}

    @property
    def is_population(self) -> bool:
        return self.method in ("pbt", "pb2")


# An algorithm reads only those of these that its spec `uses`.
ENV_SETTINGS = frozenset(
    {"env", "env_config", "max_episode_steps", "wrappers", "action_masks", "objective"}
    | {"evaluation.baseline", "evaluation.scenarios"}
)
POLICY_SETTINGS = frozenset(f"policy.{key}" for key in PolicySettings.model_fields)
MODEL_SETTINGS = frozenset(
    {"model", "model_revision", "trust_remote_code", "reward", "evaluation.dataset"}
)
OPTIONAL_SETTINGS = (
    *sorted(ENV_SETTINGS | POLICY_SETTINGS),
    *("dataset", "init_from", "info_metrics", "curriculum"),
    *("resources.env_runners", "resources.learners", "resources.gpus"),
)
_FOR_ENVS = (
    *OPTIONAL_SETTINGS,
    *("agents", "keep_normalizers", "evaluation.max_steps", "evaluation.env_config"),
    *("resources.env_copies", "resources.step_timeout"),
)


class Experiment(Section):
    name: Annotated[Text, Field(max_length=200)] | None = None
    env: Text | None = None
    env_config: dict[str, Any] = {}
    max_episode_steps: Count | None = None
    wrappers: Annotated[list[Annotated[Wrapper, BeforeValidator(_wrapper)]], OrEmpty] = []
    keep_normalizers: Switch = False
    action_masks: Switch = True
    info_metrics: Annotated[list[Text], Field(max_length=100), OrEmpty] = []
    model: Text | None = None
    model_revision: Text | None = None
    trust_remote_code: Switch = False
    reward: Rewards = []
    algorithm: AlgorithmName = "ppo"
    agents: AgentSettings | None = None  # None until the env is known to have several
    dataset: Text | None = None
    init_from: Text | None = None
    preset: Annotated[Literal["auto", "none"], AnyCase] = "auto"
    steps: Count = 1_000_000
    target_return: Number | None = None
    stop: StopSettings = StopSettings()
    objective: Objective = Objective()
    seed: Annotated[Whole, Field(ge=0, lt=2**31)] = 0
    params: SerializeAsAny[Params] = Field({}, validate_default=True)
    schedule: dict[Count, Annotated[dict[str, Any], BeforeValidator(_changes)]] = {}
    curriculum: Annotated[list[Stage], Field(max_length=100), OrEmpty] = []
    callbacks: Annotated[list[Text], Field(max_length=100), OrEmpty] = []
    policy: PolicySettings = PolicySettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    resources: Resources = Resources()
    runtime_env: RuntimeEnv = RuntimeEnv()
    storage: Text = "runs"
    tracking_uri: Text | None = None
    tags: Tags = {}
    tensorboard: Switch = False
    search: dict[str, Any] | None = None  # a `Search`, which only a sweep reads

    @property
    def milestone_spacing(self) -> int:
        """Env steps between checkpoints, and between possible evaluations."""
        return self.evaluation.every or min(math.ceil(self.steps / 10), 1_000_000)

    @property
    def scored_env_config(self) -> dict[str, Any]:
        """The `env_config` that chooses the policy and gives the score."""
        if self.evaluation.env_config is not None:
            return self.evaluation.env_config
        return self.with_env_changes(self.curriculum[-1].env_config if self.curriculum else {})

    def with_env_changes(self, changes: dict[str, Any]) -> dict[str, Any]:
        config: dict[str, Any] = overlay(self.env_config, changes)
        return config

    @property
    def own_code(self) -> list[str]:
        """The references to code of the user's, apart from the env and its wrappers."""
        named = [self.policy.custom, self.evaluation.baseline, *self.callbacks]
        named += [reward.function for reward in self.reward]
        return [*filter(None, named), *self.objective.functions, *filter(is_rule, self._players)]

    @property
    def other_runs(self) -> list[str]:
        """The folders of the fixed agents, the opponent, and any model that is not on the Hub."""
        models = filter(None, [self.model, *(reward.model_name for reward in self.reward)])
        return [*filter(is_run, self._players), *filter(is_folder, models)]

    @property
    def datasets(self) -> list[str]:
        return list(filter(None, [self.dataset, self.evaluation.dataset]))

    @property
    def _players(self) -> list[str]:
        fixed = self.agents.fixed.values() if self.agents else ()
        return [*fixed, *filter(None, [self.evaluation.opponent])]

    @property
    def point_spacing(self) -> int:
        """Env steps between two points of the learning curve."""
        return min(math.ceil(self.steps / 100), self.milestone_spacing, 50_000)

    @property
    def spec(self) -> AlgorithmSpec:
        has_agents, has_model = self.agents is not None, self.model is not None
        return spec_for(self.algorithm, vars(self.params), has_agents, has_model)

    @property
    def num_envs(self) -> int:
        """How many copies of the env train, if there is one."""
        return self.params.num_envs if isinstance(self.params, EnvParams) else 1

    def task(self, factory: Any = None) -> Task:
        """`factory` stands in for an env that the experiment cannot name."""
        return self.spec.build_task(self, factory)

    @field_validator("params", mode="before")
    @classmethod
    def _params_of_the_algorithm(cls, given: Any, info: ValidationInfo) -> Params:
        if "algorithm" not in info.data:  # that is then the one thing to report
            return Params()
        values = vars(given) if isinstance(given, Params) else given
        has_agents, has_model = (info.data.get(key) is not None for key in ("agents", "model"))
        spec = spec_for(info.data["algorithm"], values, has_agents, has_model)
        return spec.params.model_validate(given)

    @model_validator(mode="after")
    def _has_an_env_or_a_model(self) -> Self:
        if self.model is not None and self.env is not None:
            raise ConflictError(["env", "model"], "an experiment has one of these, never both.")
        if self.model is not None and not self.spec.takes_model:
            raise ConflictError(
                ["algorithm", "model"],
                f"{self.algorithm} does not train a language model. These do: "
                f"{', '.join(algorithms_for_models())}.",
            )
        if self.model is None and self.spec.takes_model:
            raise ConflictError(
                ["algorithm"],
                f"{self.algorithm} trains a language model. In place of an env, add a line such as "
                "`model: HuggingFaceTB/SmolLM2-135M-Instruct`.",
            )
        if self.model is None and (given := self._given_among(sorted(MODEL_SETTINGS))):
            raise ConflictError(
                given[:1], "this is for a language model. Name one as `model`, or leave this out."
            )
        return self

    def _given_among(self, keys: Iterable[str]) -> list[str]:
        """Those of the dotted keys that are not at their default."""
        given = []
        for key in keys:
            section, _, setting = key.rpartition(".")
            holder = getattr(self, section) if section else self
            if getattr(holder, setting) != type(holder).model_fields[setting].default:
                given.append(key)
        return given

    @model_validator(mode="after")
    def _algorithm_can_use_it(self) -> Self:
        """A setting that would have no effect is refused."""
        name, spec = self.algorithm, self.spec
        if self.env is None and "env" in spec.uses:
            raise MissingEnvError
        if spec.takes_model and (unused := set(self._given_among(_FOR_ENVS)) - spec.uses):
            raise ConflictError(
                [min(unused)], "a language model has no use for this. Leave it out."
            )
        if self.agents is not None and not spec.takes_agents:
            who = f"RLlib's {name}" if name in algorithms_for_agents() else name
            raise ConflictError(
                ["algorithm"],
                f"{who} trains one agent, and this env has several. These take several: "
                f"{', '.join(algorithms_for_agents())}.",
            )
        if self.evaluation.opponent is not None and not spec.takes_agents:
            raise ConflictError(
                ["evaluation.opponent"], "this is for an env with several agents. Leave it out."
            )
        if self.evaluation.actions == "sampled" and not spec.can_sample:
            raise ConflictError(
                ["algorithm", "evaluation.actions"],
                f"{name} learns no distribution to sample. Use auto.",
            )
        for key in self._given_among(OPTIONAL_SETTINGS):
            if key not in spec.uses:
                if spec.takes_agents:
                    raise ConflictError(
                        [key], f"with several agents, {name} has no use for this. Leave it out."
                    )
                if key in ALGORITHMS[name].uses:
                    raise ConflictError(
                        ["params.engine", key],
                        f"RLlib's {name} has no use for {key}. Leave it out, or set params.engine "
                        "to auto and leave params.rllib out.",
                    )
                raise ConflictError(
                    ["algorithm", key],
                    f"{name} has no use for {key}. Leave it out, or choose from "
                    f"{', '.join(algorithms_using(key))}.",
                )
        spec.check_settings(self)
        return self

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.resources.env_copies == "one_at_a_time" and self.num_envs > 1:
            raise ConflictError(
                ["params.num_envs", "resources.env_copies"],
                "only one copy of the env can be open at a time. Set params.num_envs to 1.",
            )
        if self.model is None and self.num_envs < self.resources.env_runners:
            raise ConflictError(
                ["params.num_envs", "resources.env_runners"],
                f"{self.num_envs} envs cannot be shared among "
                f"{self.resources.env_runners} env runners. Give each runner at least one.",
            )
        if self.model is None and self.num_envs < self.resources.learners:
            raise ConflictError(
                ["params.num_envs", "resources.learners"],
                f"{self.num_envs} envs cannot be shared among {self.resources.learners} "
                "learners. Give each learner at least one.",
            )
        if self.resources.learners > 1 and 0 < self.resources.gpus < 1:
            raise ConflictError(
                ["resources.gpus", "resources.learners"],
                "each of several learners needs a card of its own. Set gpus to 1 or 0.",
            )
        if any(stage.until_return is None for stage in self.curriculum[:-1]):
            raise ConflictError(
                ["curriculum"], "each stage but the last needs an until_return, or it never ends."
            )
        has_window = self.policy.memory_steps != PolicySettings().memory_steps
        if has_window and self.policy.memory != "transformer":
            raise ConflictError(
                ["policy.memory_steps", "policy.memory"],
                "only a transformer attends to a number of steps. Leave the first out.",
            )
        if self.policy.custom_config and not self.policy.custom:
            raise ConflictError(["policy.custom_config"], "this is for a policy.custom; name one.")
        if secrets_in(self.policy.custom_config):
            raise ConflictError(
                ["policy.custom_config"],
                "this is saved with the policy, so it must hold no secret. Pass that through "
                "runtime_env.env_vars.",
            )
        if "://" in self.storage and not self.storage.startswith(("s3://", "gs://")):
            raise ConflictError(["storage"], "this must be a folder, or start with s3:// or gs://.")
        return self
