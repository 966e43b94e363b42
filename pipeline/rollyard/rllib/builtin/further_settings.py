"""`params.rllib`: attributes of RLlib's config, which would itself take any name and any value."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, did_you_mean
from rollyard.environment.loading.references import find_callable
from rollyard.rllib.builtin.hooks import with_recorded_metrics
from rollyard.rllib.builtin.params import RllibParams

_CONNECTORS = ("env_to_module_connector", "learner_connector")
_CODE = (*_CONNECTORS, "callbacks", "callbacks_on_", "learner_class")
_OTHER_KEYS = {
    "env": "env",
    "env_config": "env_config",
    "seed": "seed",
    "lr": "params.lr",
    "train_batch_size": "params.rollout_steps or params.minibatch_size",
    "minibatch_size": "params.minibatch_size",
    "replay_buffer_config": "params.buffer_size",
    "num_envs_per_env_runner": "params.num_envs",
    "num_env_runners": "resources.env_runners",
    "model": "policy",
    "model_config": "policy",
    "hiddens": "policy",
    "q_model_config": "policy",
    "policy_model_config": "policy",
}
# Rollyard does these things itself, or they are read only by RLlib's old stack.
_UNUSED = (
    *("evaluation_", "offline_", "input_", "output", "enable_", "framework", "min_", "num_gpus"),
    *("num_cpus", "env_runner_cls", "create_", "gym_env", "polic", "exploration_", "optimiz"),
    *("noisy", "sigma0", "store_buffer", "algo_class", "observation_", "action_", "lr_schedule"),
    *("num_aggregator", "episodes_to_numpy", "dataset_", "materialize_", "map_", "prelearner"),
    *("learner_queue", "simple_queue"),
)


def apply_further_settings(
    config: Any, experiment: Experiment, fixed: Collection[str], renamed: Mapping[str, str]
) -> None:
    """`fixed` are the attributes that other settings decide, and `renamed` has those of params."""
    params = experiment.params
    assert isinstance(params, RllibParams)
    others = _OTHER_KEYS | {
        renamed[name]: f"params.{name}" for name, _ in params if name in renamed
    }
    names = {name for name in vars(config) if not name.startswith("_")}
    names |= {*_CONNECTORS, "callbacks", "learner_class"}
    unused = {name for name in names if name.startswith(_UNUSED)} | {"callbacks_class", *fixed}
    if experiment.dataset is not None:
        unused |= {name for name in names if name.startswith(_CODE[:-1])}
    elif experiment.algorithm == "dreamerv3":
        unused.add("learner_connector")  # its batches come from a buffer as arrays
    for name, value in params.rllib.items():
        key = f"params.rllib.{name}"
        if name in others:
            raise InputError(f"{key}: Rollyard has a setting for this. Use {others[name]}.")
        if name in unused:
            raise InputError(
                f"{key}: Rollyard sets this itself, or {experiment.algorithm} would not use it "
                "here. Leave it out."
            )
        if name not in names:
            raise InputError(
                f"{key}: RLlib's {type(config).__name__} has no such attribute."
                + did_you_mean(name, sorted(names - unused))
            )
        if name.startswith(_CODE):
            _set_code(config, name, find_callable(str(value), key))
        else:
            _require_like(getattr(config, name), value, key)
            setattr(config, name, value)
    try:
        config.validate()
    except ValueError as error:
        raise InputError(f"params: RLlib refuses these settings: {error}") from None


def _set_code(config: Any, name: str, code: Any) -> None:
    if name == "callbacks":
        config.callbacks(with_recorded_metrics(code))
    elif name == "env_to_module_connector":
        config.env_runners(env_to_module_connector=code)
    elif name == "learner_connector":
        config.training(learner_connector=code)
    elif name == "learner_class":
        config.learners(learner_class=code)
    else:
        setattr(config, name, with_recorded_metrics(code))


def _require_like(default: Any, value: Any, key: str) -> None:
    kinds = (bool, "true or false"), (numbers.Real, "a number"), (dict, "keys and values")
    expected, given = (
        next((words for kind, words in kinds if isinstance(each, kind)), None)
        for each in (default, value)
    )
    if expected not in (None, given):
        raise InputError(f"{key}: expected {expected}, got {value!r:.80}.")
