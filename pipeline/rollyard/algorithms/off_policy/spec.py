"""The defaults and capabilities of DQN, Rainbow, DDPG, TD3 and SAC."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rollyard.algorithms.off_policy.defaults import DQN_KEYS, SAC_KEYS, TD3_KEYS, replay_defaults
from rollyard.algorithms.off_policy.params import (
    DDPGParams,
    DQNParams,
    RainbowParams,
    ReplayParams,
    SACParams,
    TD3Params,
)
from rollyard.config.fields import ConflictError
from rollyard.config.params import GAMMAS, Params
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, RunError
from rollyard.core.policy import Policy
from rollyard.core.records import Refusal
from rollyard.nn.placement import COMPILED_ENGINE_LIMIT
from rollyard.tasks.env.settings import OPTIONAL_SETTINGS
from rollyard.tasks.env.single.spec import (
    CONTINUOUS,
    ONE_CHOICE,
    network_memory,
    observation_bytes,
    refusals_to_squash,
    rollout_memory,
)
from rollyard.training.spec import SamplingSpec, require_plain_module

if TYPE_CHECKING:
    import torch

    from rollyard.environment.batch.base import EnvBatch
    from rollyard.training.loop import Loop

_PRESETS = Path(__file__).with_name("presets.yaml")
_UNUSED = {"policy.memory", "policy.memory_size", "policy.memory_steps", "resources.learners"}
_USES = frozenset(OPTIONAL_SETTINGS) - _UNUSED - {"meta", "reward_from", "policy.picks"}


@dataclass(frozen=True, kw_only=True)
class ReplaySpec(SamplingSpec):
    learner: str = "rollyard.algorithms.off_policy.learner:OffPolicyLearner"
    uses: frozenset[str] = _USES - {"policy.log_std_init"}
    presets: Path | None = _PRESETS
    live_params: tuple[str, ...] = (
        *("lr", "gamma", "minibatch_size", "max_grad_norm", "updates_per_step", "n_step"),
        *("tau", "epsilon", "noise_std", "exploration_coef"),
    )
    can_sample: bool = False

    def build_loop(self, experiment: Experiment, device: "torch.device") -> "Loop":
        from rollyard.environment.source import EnvSource
        from rollyard.training.building import build_loop, closed_on_failure

        # At a time limit, action values bootstrap from the best action that is allowed there.
        source = EnvSource.for_training(experiment).with_final_masks()
        with closed_on_failure(
            build_loop(experiment, self.learner_class(), device, source)
        ) as loop:
            if _params_of(experiment).her:
                envs: Any = getattr(loop.sampler, "envs", None)  # none with env runners
                beside = EnvSource.of(experiment).beside_training(experiment)
                cast(Any, loop.learner).use_hindsight(envs and envs.env, beside.make)
        return loop

    def check_settings(self, experiment: Experiment) -> None:
        if _params_of(experiment).her and experiment.resources.env_copies == "one_at_a_time":
            raise ConflictError(
                ["params.her", "resources.env_copies"],
                "its rewards are computed by a second copy of the env. Leave one of them out.",
            )
        super().check_settings(experiment)

    def notices(self, experiment: Experiment) -> list[str]:
        starts = dict(experiment.params)["learning_starts"]
        if starts >= experiment.steps and experiment.dataset is None:
            return [
                f"params.learning_starts is {starts:,} and training ends at step "
                f"{experiment.steps:,}, so next to nothing is learned. Lower it, or raise steps."
            ]
        return []

    def defaults_on(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, Any]:
        return replay_defaults(experiment, envs)

    def check_on(self, experiment: Experiment, envs: "EnvBatch") -> list[str]:
        require_plain_module(experiment)
        params, notices = _params_of(experiment), super().check_on(experiment, envs)
        if isinstance(params, SACParams) and params.target_entropy is not None:
            _check_target_entropy(params.target_entropy, envs)
        if isinstance(params, SACParams) and envs.decoder.num_options and (params.atoms or 1) > 1:
            raise InputError(
                "params.atoms: sac has categorical critics only for continuous actions. Leave this "
                "out, or use rainbow."
            )
        if envs.encoder.sets and params.engine == "compiled":
            raise InputError(f"params.engine: {COMPILED_ENGINE_LIMIT}")
        if params.her:
            notices += _check_goals(envs, experiment.dataset is not None)
        if experiment.dataset is not None:
            notices += _check_dataset(experiment, envs)
        return notices + refusals_to_squash(self.name, envs.decoder)

    def memory_needs(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, int]:
        from rollyard.tasks.preflight import memory_limit  # imports Gymnasium

        params, decoder = _params_of(experiment), envs.decoder
        # Beside these, a row has four numbers of its own and two nodes of the sum tree.
        row = observation_bytes(envs) + decoder.num_options + 4 * decoder.size + 29
        # Rows that stay empty take no memory, but no one array can be larger than all there is.
        rows = params.buffer_size
        if (experiment.dataset is None or params.logged_share) and rows * observation_bytes(
            envs
        ) < memory_limit():
            rows = min(rows, experiment.steps)
        stacks = 2 * params.minibatch_size * experiment.policy.frames
        needs = network_memory(experiment, envs, 1 + params.variant(decoder).critics)
        return (
            needs
            | rollout_memory(experiment, envs, params.batch_size)
            | {
                "params.buffer_size": rows * row,
                "params.minibatch_size": stacks * observation_bytes(envs),
            }
        )

    def default_search(self, params: Params) -> Mapping[str, Sequence[float]]:
        assert isinstance(params, ReplayParams)
        rate = params.updates_per_step
        return {**self.search, "updates_per_step": (rate / 2, min(2 * rate, 100.0))}

    def settings_to_start_from(self, policy: Policy, experiment: Experiment) -> dict[str, Any]:
        from rollyard.policy.policy import require_single_agent
        from rollyard.policy.starting import settings_to_start_from

        heads = ["distribution", "squashed", "values"]
        settings = settings_to_start_from(policy, experiment.policy, heads)
        if settings["policy.memory"] != "none":
            raise InputError(f"init_from: that policy has a memory, which {self.name} cannot have.")
        atoms = require_single_agent(policy, "init_from")._network.tensors.get("atoms")
        if not isinstance(experiment.params, DQNParams):
            if atoms is not None:
                raise InputError("init_from: that policy has atoms. Go on with dqn or rainbow.")
        elif "params.atoms" in (experiment.search or {}).get("space", ()):
            raise InputError("search.space.params.atoms: init_from fixes this. Leave it out.")
        elif atoms is None:
            settings["params.atoms"] = 1
        else:
            settings |= {"params.atoms": len(atoms), "params.value_limit": float(atoms[-1])}
        return settings


def _params_of(experiment: Experiment) -> ReplayParams:
    assert isinstance(experiment.params, ReplayParams)
    return experiment.params


def _check_target_entropy(target: float, envs: "EnvBatch") -> None:
    decoder = envs.decoder
    least, most = -math.inf, decoder.num_continuous * math.log(2)
    if decoder.num_options:
        least, most = 0, math.log(decoder.num_options)
    if not least < target < most:
        raise InputError(
            f"params.target_entropy: the entropy of these actions lies between {least:g} and "
            f"{most:.3g}, so {target:g} cannot be reached. Choose a value between them."
        )


def _check_goals(envs: "EnvBatch", has_dataset: bool) -> list[str]:
    from rollyard.environment.goals import why_it_is_no_goal_env, why_rewards_differ

    if reason := why_it_is_no_goal_env(envs.env, envs.encoder):
        raise InputError(f"params.her: this is for a goal env, and {reason}.")
    try:
        reason = why_rewards_differ(envs, has_dataset)
    except RunError as error:
        raise InputError(f"params.her: {error}") from None
    return [] if reason is None else [Refusal(f"params.her: {reason}")]


def _check_dataset(experiment: Experiment, envs: "EnvBatch") -> list[str]:
    # pyarrow is slow to import
    from rollyard.data.reading import check_masks, read_dataset_with_notices

    if envs.encoder.images:
        raise InputError("dataset: a dataset holds no images, and this env has some. Leave it out.")
    dataset, notices = read_dataset_with_notices(
        str(experiment.dataset), envs.encoder, envs.decoder
    )
    rows, size = len(dataset.rewards) + int(dataset.ends.sum()), _params_of(experiment).buffer_size
    if _params_of(experiment).her and not dataset.has_next.all():
        raise InputError(
            "dataset: params.her needs the goal that each episode's last step achieved. Add the "
            "next_obs columns."
        )
    if rows > size and not _params_of(experiment).logged_share:
        raise InputError(
            f"dataset: it takes {rows:,} rows of a replay buffer that has {size:,}. Raise "
            "params.buffer_size, with room for the steps of training too."
        )
    return notices + check_masks(dataset, envs.mask_source is not None, experiment.action_masks)


def _with_relu(steps: int, *hidden: int) -> dict[str, Any]:
    return {"steps": steps, "policy": {"hidden": list(hidden), "activation": "relu"}}


_SEARCH = {**GAMMAS, "n_step": (1, 3, 5)}
_VALUE_SEARCH = {**_SEARCH, "target_update_steps": (100, 500, 2000)}
_ACTOR_SEARCH = {**_SEARCH, "tau": (0.01, 0.04, 0.1)}
_DETERMINISTIC = {**_ACTOR_SEARCH, "noise_std": (0.1, 0.2, 0.3)}
_VALUE_DEFAULTS, _ACTOR_DEFAULTS = _with_relu(120_000, 64, 64), _with_relu(50_000, 64, 64)

SPECS = [
    ReplaySpec(
        name="dqn",
        params=DQNParams,
        uses=ReplaySpec.uses | {"policy.picks"},
        follow_the_env=DQN_KEYS,
        defaults=_VALUE_DEFAULTS,
        search={**_VALUE_SEARCH, "exploration_share": (0.05, 0.2, 0.5)},
        actions=(ONE_CHOICE,),
    ),
    ReplaySpec(
        name="rainbow",
        params=RainbowParams,
        defaults=_VALUE_DEFAULTS,
        search=_VALUE_SEARCH,
        actions=(ONE_CHOICE,),
    ),
    ReplaySpec(
        name="ddpg",
        params=DDPGParams,
        follow_the_env=TD3_KEYS,
        defaults=_ACTOR_DEFAULTS,
        search=_DETERMINISTIC,
        actions=(CONTINUOUS,),
    ),
    ReplaySpec(
        name="td3",
        params=TD3Params,
        follow_the_env=TD3_KEYS,
        defaults=_ACTOR_DEFAULTS,
        search=_DETERMINISTIC,
        actions=(CONTINUOUS,),
    ),
    ReplaySpec(
        name="sac",
        params=SACParams,
        follow_the_env=SAC_KEYS,
        uses=_USES,
        defaults=_ACTOR_DEFAULTS,
        search=_ACTOR_SEARCH,
        actions=(ONE_CHOICE, CONTINUOUS),
        can_sample=True,
    ),
]
