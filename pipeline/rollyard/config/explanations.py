"""Pydantic's findings as sentences that name the place, the key and the fix."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollyard.config.agents import AgentSettings
from rollyard.config.columns import Columns
from rollyard.config.fields import ConflictError, MissingEnvError
from rollyard.config.layers import Layer, algorithm_in, merge
from rollyard.config.registry import algorithms_with_param, spec_for
from rollyard.config.rewards import Reward
from rollyard.config.schema import Experiment, MetaSettings, Search
from rollyard.config.secrets import is_secret, scrub
from rollyard.config.spec import AlgorithmSpec
from rollyard.core.errors import did_you_mean
from rollyard.storage import migrations

# What RLlib, Stable-Baselines3 and CleanRL call the same things.
_OTHER_NAMES = {
    "steps": ["total_timesteps", "timesteps", "n_timesteps"],
    "env": ["env_id", "environment"],
    "env_config": ["env_kwargs"],
    "params.lr": ["learning_rate"],
    "params.num_envs": ["n_envs"],
    "params.rollout_steps": ["n_steps", "num_steps", "rollout_fragment_length"],
    "params.minibatch_size": ["batch_size"],
    "params.epochs": [
        "n_epochs",
        "num_epochs",
        "update_epochs",
        "num_sgd_iter",
        "num_train_epochs",
    ],
    "params.gae_lambda": ["lambda", "lambda_"],
    "params.gamma": ["discount"],
    "params.buffer_size": ["capacity", "replay_size"],
    "params.atoms": ["num_atoms"],
    "params.her": ["replay_buffer_class", "hindsight"],
    "params.policy_delay": ["policy_frequency"],
    "params.target_noise": ["target_policy_noise", "policy_noise"],
    "dataset": ["input", "data", "train_dataset"],
    "evaluation.dataset": ["eval_dataset"],
    "model": ["model_name_or_path"],
    "reward": ["reward_funcs"],
    "params.group_size": ["num_generations"],
    "params.max_new_tokens": ["max_completion_length"],
    "params.lora_rank": ["lora_r"],
    "params.lora_modules": ["target_modules", "lora_target_modules"],
    "params.warmup": ["warmup_ratio", "warmup_steps"],
    "params.stop_strings": ["stop"],
    "params.loss_on": ["assistant_only_loss", "completion_only_loss", "train_on_inputs"],
    "chat_template": ["chat_template_path"],
    "params.top_layers": ["num_layers_unfrozen"],
    "params.clip": ["clip_range", "clip_param", "clip_coef"],
    "params.entropy_coef": ["ent_coef"],
    "params.value_coef": ["vf_coef", "vf_loss_coeff"],
    "params.max_grad_norm": ["grad_clip"],
    "policy.hidden": ["net_arch", "fcnet_hiddens"],
    "policy.frames": ["frame_stack", "n_stack", "num_stack"],
    "policy.memory": ["use_lstm", "recurrent"],
    "policy.memory_size": ["lstm_cell_size", "lstm_hidden_size"],
    "policy.convolutions": ["conv_filters"],
    "params.sequence_steps": ["max_seq_len"],
    "agents": ["multiagent", "multi_agent"],
    "agents.policies": ["policy_mapping_fn"],
    "wrappers": ["env_wrapper"],
    "info_metrics": ["info_keywords"],
    "search.trials": ["num_samples", "n_trials"],
    "search.minutes": ["time_budget_s", "timeout", "hours"],
    "search.parallel": ["max_concurrent_trials", "n_jobs"],
    "search.space": ["param_space"],
    "resources.env_runners": ["num_workers", "num_env_runners"],
}

_EXPECTED = {
    "int_type": "expected a whole number",
    "float_type": "expected a number",
    "bool_type": "expected true or false",
    "string_type": "expected text (put it in quotes)",
    "list_type": "expected a list, in square brackets",
    "dict_type": "expected keys and values",
    "model_type": "expected keys and values",
}


def setting_keys(spec: AlgorithmSpec) -> Iterator[str]:
    """Every dotted key of the experiment file, sections included."""
    params = spec.params
    sections = {"params": params, "search": Search, "agents": AgentSettings, "meta": MetaSettings}
    sections["columns"] = Columns
    for name, field in Experiment.model_fields.items():
        if name == "undecided":  # no user sets it
            continue
        yield name
        section = sections.get(name, type(field.default))
        yield from (f"{name}.{key}" for key in getattr(section, "model_fields", ()))


def explain(
    error: ValidationError, layers: Sequence[Layer], asked: Mapping[str, Any] | None = None
) -> str:
    """`asked` are the settings that were checked, by default those of the `layers`."""
    asked = asked or merge(layers)
    return "\n".join(_sentence(detail, layers, asked) for detail in error.errors()[:20])


def _sentence(detail: ErrorDetails, layers: Sequence[Layer], asked: Mapping[str, Any]) -> str:
    path = tuple(str(part) for part in detail["loc"])
    if path[:2] == ("reward", "0") and not isinstance(asked.get("reward"), list):
        path = ("reward", *path[2:])  # a single reward, which was not written as a list
    key = ".".join(path)
    conflict = detail.get("ctx", {}).get("error")
    if isinstance(conflict, ConflictError):
        places = [place_of(tuple(key.split(".")), layers) for key in conflict.keys]
        where = ", ".join(dict.fromkeys(filter(None, places))) or layers[-1].source
        return f"{where}: {' and '.join(conflict.keys)}: {conflict}"
    where = place_of(path, layers) or layers[0].source
    if step := migrations.upgrade_step(algorithm_in(asked), key, detail["input"]):
        return f"{where}: {key}: {step}"
    if detail["type"] in ("extra_forbidden", "invalid_key"):
        fix = suggestion(path, spec_for(algorithm_in(asked), asked))
        return f"{where}: unknown key {key}. {fix}"
    if isinstance(conflict, MissingEnvError):
        return f"{layers[0].source}: env is missing. Add a line such as `env: CartPole-v1`."
    if detail["type"] == "missing":
        return f"{where}: {key} is missing. Add it."
    expected = _EXPECTED.get(detail["type"]) or detail["msg"].replace("Input should", "must")
    expected = expected.removeprefix("Value error, ")
    value = detail["input"]
    shown = "something else" if is_secret(path, value) else scrub(repr(value))[:80]
    sentence = f"{where}: {key}: {expected[0].lower()}{expected[1:]}, got {shown}."
    if detail["type"] == "literal_error":
        choices = detail["ctx"]["expected"].split("'")[1::2]
        sentence += did_you_mean(str(value), choices)
    elif value in ("None", "none"):
        sentence += " YAML writes nothing as null."
    return sentence


def place_of(path: tuple[str, ...], layers: Sequence[Layer]) -> str | None:
    return next(filter(None, (layer.locate(path) for layer in reversed(layers))), None)


def suggestion(path: tuple[str, ...], spec: AlgorithmSpec) -> str:
    keys = list(setting_keys(spec))
    if path[0] == "reward":
        return f"The keys of a reward are {', '.join(Reward.model_fields)}."
    if ".".join(path) in keys:
        section, _, name = ".".join(path).partition(".")
        return f"In a file, write `{name}:` on an indented line under `{section}:`."
    section = ".".join(path[:-1])
    spellings = [(key, key.rpartition(".")[2]) for key in keys]
    spellings += [(key, other) for key in keys for other in _OTHER_NAMES.get(key, ())]
    if section == "params" and (owners := algorithms_with_param(path[-1], spec.task)):
        own = ", ".join(spec.params.model_fields)
        return f"It is for {', '.join(owners)}. The params of {spec.name} are {own}."

    def likeness(spelling: tuple[str, str]) -> float:
        key, name = spelling
        same_section = key.rpartition(".")[0] == section
        return difflib.SequenceMatcher(None, path[-1].lower(), name).ratio() + 0.1 * same_section

    nearest = max(spellings, key=likeness)
    if likeness(nearest) >= 0.6:
        return f"Did you mean {nearest[0]}?"
    siblings = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == section]
    return f"The keys here are {', '.join(siblings)}."
