"""Every setting, with its type, range and default. docs/settings.md explains them."""

import math
import operator
import re
from collections.abc import Callable, Container
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from rollyard.config.agents import AgentSettings, is_rule, is_run
from rollyard.config.columns import Columns
from rollyard.config.conflicts import require_use_for_each_setting
from rollyard.config.distributions import read_distribution
from rollyard.config.fields import (
    AnyCase,
    ConflictError,
    Convolution,
    Count,
    Keywords,
    Number,
    OrEmpty,
    OrNoKeys,
    OrNone,
    Positive,
    Section,
    Share,
    Switch,
    Text,
    Texts,
    Whole,
    Width,
)
from rollyard.config.goals import Bound, Objective, Stage, StopSettings
from rollyard.config.grid import MAX_CELLS, cells_of
from rollyard.config.layers import overlay
from rollyard.config.params import EnvParams, Params
from rollyard.config.registry import ALGORITHMS, spec_for, task_for
from rollyard.config.rewards import Rewards, is_folder
from rollyard.config.spec import AlgorithmSpec
from rollyard.config.tags import Tags
from rollyard.core.interfaces import Task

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


def _name(name: Any) -> str:
    """It becomes part of a metric's name. A year is a good one, and YAML reads that as a number."""
    if not re.fullmatch(r"\w[\w -]{0,59}", str(name)):
        raise ValueError("expected a name of up to 60 letters, digits, spaces and dashes")
    return str(name)


def _datasets(value: Any) -> Any:
    names = value if isinstance(value, list) else [value]
    if not (names and all(isinstance(name, str) and name for name in names)):
        raise ValueError("expected a path as text, or for a language model a list of them")
    return value


def _by_dotted_key(value: Any, is_entry: Callable[[dict[Any, Any]], bool]) -> Any:
    """The command line gives `randomize.motor.gain` nested, and a file may give it dotted."""
    if not isinstance(value, dict):
        return {} if value is None else value
    flat: dict[Any, Any] = {}
    for key, item in value.items():
        if isinstance(item, dict) and item and not is_entry(item):
            inner = _by_dotted_key(item, is_entry)
            flat |= {f"{key}.{name}": each for name, each in inner.items()}
        elif item is not None:
            flat[key] = item
    return flat


def _pick(value: Any) -> Any:
    """A Tuple's part is named by its position."""
    if isinstance(value, dict) and len(value) == 1:
        return {str(part): str(name) for part, name in value.items()}
    if isinstance(value, dict | list):
        raise ValueError("expected one field's name, or one part of the action as in {job: jobs}")
    return value if value is None else str(value)


def _draws(value: Any) -> Any:
    return _by_dotted_key(value, lambda item: not any(isinstance(v, dict) for v in item.values()))


def _grid(value: Any) -> Any:
    return _by_dotted_key(value, lambda item: False)


Distribution = Annotated[
    dict[str, list[Any]], BeforeValidator(lambda entry: dict([read_distribution(entry)]))
]
Draws = Annotated[dict[Text, Distribution], Field(max_length=100), BeforeValidator(_draws)]
Grid = Annotated[dict[Text, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_grid)]
Name = Annotated[str, BeforeValidator(_name)]
Scenarios = dict[Name, Keywords]
Datasets = Annotated[str | list[str], BeforeValidator(_datasets)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class PolicySettings(Section):
    hidden: Annotated[list[Width], Field(max_length=16)] = [64, 64]
    activation: Annotated[Literal["tanh", "relu"], AnyCase] = "tanh"
    log_std_init: Annotated[Number, Field(ge=-10, le=5)] = 0.0
    huge_bound: Annotated[Number, Field(ge=1000, le=1e300)] | None = None
    frames: Annotated[Count, Field(le=64)] = 1
    memory: Annotated[Literal["none", "lstm", "gru", "transformer"], AnyCase, OrNone] = "none"
    memory_size: Width = 64
    memory_steps: Annotated[Count, Field(le=1024)] = 32
    convolutions: Annotated[list[Convolution], Field(max_length=16)] | None = None
    custom: Text | None = None
    custom_config: dict[str, Any] = {}
    critic_only: Annotated[Texts, Field(max_length=100)] = []
    picks: Annotated[str | dict[str, str] | None, BeforeValidator(_pick)] = None
    sets: Annotated[dict[Text, Text | None], Field(max_length=100), OrNoKeys] = {}
    set_encoder: Annotated[Literal["pool", "attention"], AnyCase] = "pool"
    set_layers: Annotated[Count, Field(le=16)] = 2

    @property
    def needs_torch(self) -> bool:
        return self.memory != "none" or self.custom is not None or self.set_encoder != "pool"


class EvaluationSettings(Section):
    episodes: Annotated[Count, Field(ge=2, le=1_000_000)] = 100
    periodic_episodes: Annotated[Count, Field(le=10_000)] = 10
    every: Count | None = None
    max_steps: Count | None = None
    dataset: Datasets | None = None
    baseline: Text | None = None
    opponent: Text | None = None
    env_config: dict[str, Any] | None = None
    actions: Annotated[Literal["auto", "greedy", "sampled"], AnyCase] = "auto"
    scenarios: Annotated[Scenarios, Field(max_length=50), OrNoKeys] = {}
    grid: Grid = {}

    @property
    def all_scenarios(self) -> dict[str, dict[str, Any]]:
        """The named ones, and then one for each cell of the grid."""
        return self.scenarios | {cell.name: cell.changes for cell in cells_of(self.grid)}

    @field_validator("grid")
    @classmethod
    def _is_small(cls, grid: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if (cells := math.prod(map(len, grid.values()))) > MAX_CELLS:
            raise ValueError(f"that makes {cells:,} scenarios, past the limit of {MAX_CELLS}")
        return grid


class MetaSettings(Section):
    episodes: Annotated[Count, Field(ge=2, le=1000)]


class Resources(Section):
    env_runners: Annotated[Whole, Field(ge=0)] = 0
    env_processes: Annotated[Count, Field(le=1024)] | None = None
    env_copies: Annotated[Copies, AnyCase] | None = None
    env_has_cycle: Switch = False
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


class Experiment(Section):
    name: Annotated[Text, Field(max_length=200)] | None = None
    env: Text | None = None
    env_config: dict[str, Any] = {}
    randomize: Draws = {}
    max_episode_steps: Count | None = None
    wrappers: Annotated[list[Annotated[Wrapper, BeforeValidator(_wrapper)]], OrEmpty] = []
    keep_normalizers: Switch = False
    action_masks: Switch = True
    info_metrics: Annotated[list[Text], Field(max_length=100), OrEmpty] = []
    model: Text | None = None
    model_revision: Text | None = None
    trust_remote_code: Switch = False
    chat_template: Text | None = None
    chat_template_kwargs: Annotated[dict[Variable, JsonValue], OrNoKeys] = {}
    tools: Annotated[Texts, Field(max_length=128)] = []
    reward: Rewards = []
    algorithm: AlgorithmName = "ppo"
    agents: AgentSettings | None = None  # None until the env is known to have several
    dataset: Datasets | None = None
    columns: Columns | None = None
    init_from: Text | None = None
    reward_from: Text | None = None
    meta: MetaSettings | None = None
    options: Annotated[dict[Name, Text], Field(max_length=100), OrNoKeys] = {}
    option_steps: Count = 10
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
    # The dotted keys that nobody has set, and whose defaults the check of the env will choose.
    undecided: Annotated[list[Text], Field(exclude_if=operator.not_)] = []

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
    def taught_bounds(self) -> list[Bound]:
        """Those that get a price in training. The others only choose among policies."""
        if not self.objective.teach or self.spec.why_bounds_only_choose(self):
            return []
        return [bound for bound in self.objective.bounds if bound.is_known_at_each_step]

    def episodes_to_judge_bounds(self, length: float) -> int:
        """As many of that length as take half the steps between two evaluations, within limits."""
        usual = self.evaluation.periodic_episodes
        return min(max(int(self.milestone_spacing / 2 / length), usual), 20 * usual)

    @property
    def own_code(self) -> list[str]:
        """The references to code of the user's, apart from the env and its wrappers."""
        rule = None if self.model else self.evaluation.baseline
        named = [self.policy.custom, rule, *self.callbacks, *self.tools]
        named += [reward.function for reward in self.reward]
        return [*filter(None, named), *self.objective.functions, *filter(is_rule, self._players)]

    @property
    def other_policies(self) -> list[str]:
        """The folders of the players and of a recovered reward."""
        return [*filter(is_run, self._players), *filter(None, [self.reward_from])]

    @property
    def other_runs(self) -> list[str]:
        """Those, and the folders of models that are not on the Hub."""
        named = [self.model, self.model and self.evaluation.baseline]
        models = filter(None, [*named, *(reward.model_name for reward in self.reward)])
        return [*self.other_policies, *filter(is_folder, models)]

    @property
    def datasets(self) -> list[str]:
        given = filter(None, [self.dataset, self.evaluation.dataset])
        return [name for each in given for name in ([each] if isinstance(each, str) else each)]

    @property
    def _players(self) -> list[str]:
        fixed = self.agents.fixed.values() if self.agents else ()
        return [*fixed, *self.options.values(), *filter(None, [self.evaluation.opponent])]

    @property
    def point_spacing(self) -> int:
        """Env steps between two points of the learning curve."""
        return min(math.ceil(self.steps / 100), self.milestone_spacing, 50_000)

    @property
    def spec(self) -> AlgorithmSpec:
        return spec_for(self.algorithm, vars(self))

    @property
    def num_envs(self) -> int:
        """How many copies of the env train, if there is one."""
        return self.params.num_envs if isinstance(self.params, EnvParams) else 1

    def task(self, factory: Any = None) -> "Task[Experiment]":
        """`factory` stands in for an env that the experiment cannot name."""
        return self.spec.build_task(self, factory)

    @field_validator("params", mode="before")
    @classmethod
    def _params_of_the_algorithm(cls, given: Any, info: ValidationInfo) -> Params:
        if "algorithm" not in info.data:  # that is then the one thing to report
            return Params()
        spec = spec_for(info.data["algorithm"], info.data)
        return spec.params.model_validate(given)

    @model_validator(mode="after")
    def _has_no_conflicts(self) -> Self:
        spec = self.spec
        task_for(self.algorithm, vars(self)).check_choice(self)
        if self.evaluation.actions == "sampled" and not spec.can_sample:
            raise ConflictError(
                ["algorithm", "evaluation.actions"],
                f"{self.algorithm} learns no distribution to sample. Use auto.",
            )
        require_use_for_each_setting(self, spec)
        spec.check_settings(self)
        spec.task.check_settings(self)
        if self.resources.learners > 1 and 0 < self.resources.gpus < 1:
            raise ConflictError(
                ["resources.gpus", "resources.learners"],
                "each of several learners needs a card of its own. Set gpus to 1 or 0.",
            )
        if "://" in self.storage and not self.storage.startswith(("s3://", "gs://")):
            raise ConflictError(["storage"], "this must be a folder, or start with s3:// or gs://.")
        return self
