"""What RLlib's own PPO offers and ours does not. Asking for it fails; it is never ignored."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from rollyard.core.errors import InputError, did_you_mean
from rollyard.rllib.module import MODEL_KEYS, PPOModule

# The switches of RLlib's own PPO, at the values that describe ours.
RLLIB_PPO_SWITCHES = {
    "use_critic": True,
    "use_gae": True,
    "use_kl_loss": False,
    "kl_coeff": 0.0,
    "vf_clip_param": math.inf,
}
_FIXED = RLLIB_PPO_SWITCHES | {
    "_env_to_module_connector": None,
    "_module_to_env_connector": None,
    "_learner_connector": None,
    "normalize_actions": True,
    "grad_clip_by": "global_norm",
    "input_": "sampler",
    "output": None,
    "create_local_env_runner": True,
    "enable_rl_module_and_learner": True,
}
_SAMPLING_CALLBACKS = (
    "on_environment_created",
    "on_episode_created",
    "on_episode_start",
    "on_episode_step",
    "on_episode_end",
    "on_sample_end",
)


def refuse_unsupported(config: Any, known: Collection[str]) -> None:
    # `update_from_dict`, and so a Tuner's `param_space`, sets whatever it is handed.
    for name in vars(config).keys() - known:
        if not name.startswith("_") and name not in ("class", "stdout_file", "stderr_file"):
            raise InputError(f"Unknown setting {name}.{did_you_mean(name, known)}")
    if asked := list(_asked_for(config)):
        raise InputError(
            f"Rollyard's PPO does not have: {', '.join(asked)}. Leave these out, or use RLlib's "
            "ray.rllib.algorithms.ppo.PPOConfig."
        )


def _asked_for(config: Any) -> Iterator[str]:
    for name, value in _FIXED.items():
        if getattr(config, name) != value:
            yield f"{name.strip('_')}={getattr(config, name)!r}"
    if config.is_multi_agent:
        yield "several agents"
    if config.batch_mode != "truncate_episodes" and not config.in_evaluation:
        yield f"batch_mode={config.batch_mode!r}"
    if getattr(config.rl_module_spec, "module_class", None) is not PPOModule:
        yield "rl_module_spec (give the class as model_config={'custom': ...})"
    classes = config.callbacks_class
    for hook in _SAMPLING_CALLBACKS:
        if getattr(config, f"callbacks_{hook}") or any(
            getattr(each, hook, None) not in (None, getattr(RLlibCallback, hook))
            for each in (classes if isinstance(classes, list | tuple) else [classes])
        ):
            yield f"the callback {hook}"
    stock_model = dataclasses.asdict(DefaultModelConfig())
    for key, value in config.model_config.items():
        is_ours = key in (*MODEL_KEYS.values(), "use_lstm", "seed", "normalized")
        is_separate_critic = (key, value) == ("vf_share_layers", False)
        if not (
            is_ours or is_separate_critic or (key in stock_model and value == stock_model[key])
        ):
            yield f"model_config {key}={value!r}"
