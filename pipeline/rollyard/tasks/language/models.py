"""The models that an experiment names, and where a trial runs them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rollyard.config.changes import changed
from rollyard.config.places import anchored_path, is_address, local_path, start_folder
from rollyard.config.rewards import Reward, is_folder, is_template_text
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.nn.devices import training_device
from rollyard.nn.language.loading import Purpose, Source, load_tokenizer
from rollyard.nn.language.model import LanguageModel, open_model, uses_bfloat16
from rollyard.nn.language.template import with_defaults
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.nn.language.tuning import Tuning
from rollyard.policy.loading import is_compact
from rollyard.storage.finding import policy_folder_in
from rollyard.storage.run_folder import RunFolder, runs_under
from rollyard.tasks.language.agents.tools import Toolbox, functions_named
from rollyard.tasks.language.spec import REWARD, ModelCall, params_of, spec_of


def starting_model(experiment: Experiment) -> Source:
    return with_template(without_template(experiment), experiment)


def without_template(experiment: Experiment) -> Source:
    """The starting model, with its own chat template."""
    assert experiment.model is not None
    return Source(experiment.model, experiment.model_revision, experiment.trust_remote_code)


def with_template(source: Source, experiment: Experiment) -> Source:
    """The model with the experiment's `chat_template` and `chat_template_kwargs`."""
    template, variables = experiment.chat_template, experiment.chat_template_kwargs
    if template is not None and not is_template_text(template):
        try:
            template = local_path(template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"chat_template: it cannot be read as UTF-8 text: {error}") from None
    if variables:
        template = template or _own_template(source)
        if unread := [name for name in variables if not re.search(rf"\b{name}\b", template)]:
            raise InputError(
                f"chat_template_kwargs: the chat template does not read {unread[0]}. Leave it out."
            )
        template = with_defaults(template, variables)
    return replace(source, chat_template=template)


def tools_of(experiment: Experiment) -> list[dict[str, Any]] | None:
    """The JSON schemas of the experiment's `tools`."""
    return Toolbox(functions_named(experiment.tools)).schemas


def baseline_of(experiment: Experiment) -> Tokenizer | None:
    """That of `evaluation.baseline`. Without it, the starting model is the baseline."""
    if (name := experiment.evaluation.baseline) is None:
        return None
    return Tokenizer(Source(name, None, experiment.trust_remote_code, "evaluation.baseline"))


def has_other_tokens(experiment: Experiment, baseline: Tokenizer, own: Tokenizer) -> bool:
    """Only rewards can be compared then."""
    kinds = ((each.is_encoder_decoder, each.inner.get_vocab()) for each in (baseline, own))
    differs = next(kinds) != next(kinds)
    if differs and experiment.spec.measure != REWARD:
        raise InputError(
            f"evaluation.baseline: {baseline.source.name} has another tokenizer, so its "
            "probabilities cannot be compared. Name a model with the same one, or use a reward."
        )
    return differs


def source_of(reward: Reward, trust_remote_code: bool) -> Source:
    assert reward.model_name is not None
    return Source(reward.model_name, reward.revision, trust_remote_code, "reward")


def purpose_of(experiment: Experiment) -> Purpose:
    return "scorer" if spec_of(experiment).is_reward_model else "generator"


def tuning_of(experiment: Experiment) -> Tuning:
    params = params_of(experiment)
    alpha = params.lora_alpha or 2.0 * params.lora_rank
    return Tuning(params.lora_rank, alpha, params.top_layers, params.lora_modules)


def device_of_trial(experiment: Experiment) -> torch.device:
    """With learners, the GPUs are theirs."""
    resources = experiment.resources
    return training_device(bool(resources.gpus) and not resources.learners)


def placement_in_trial(experiment: Experiment) -> tuple[torch.device, bool, int]:
    """The last arguments of `open_model`."""
    device, params = device_of_trial(experiment), params_of(experiment)
    return device, uses_bfloat16(params.mixed_precision, device), params.micro_batch_tokens


def opened_in_trial(experiment: Experiment, tokenizer: Tokenizer) -> LanguageModel:
    return open_model(tokenizer, purpose_of(experiment), *placement_in_trial(experiment))


def run_here(model: LanguageModel) -> ModelCall:
    return lambda function, *arguments: function(model, *arguments)


def with_runs_as_folders(experiment: Experiment) -> Experiment:
    """Wherever a model is given as a run, that run's exported model."""
    assert experiment.model is not None
    rewards: list[dict[str, Any]] = [reward.model_dump() for reward in experiment.reward]
    for reward, settings in zip(experiment.reward, rewards, strict=True):
        if reward.model_name is not None:
            settings[reward.kind] = _model_in(reward.model_name, "reward")
    folders = {"model": _model_in(experiment.model, "model"), "reward": rewards}
    if baseline := experiment.evaluation.baseline:
        folders["evaluation.baseline"] = _model_in(baseline, "evaluation.baseline")
    return changed(experiment, folders, "the models")


def _own_template(source: Source) -> str:
    tokenizer = load_tokenizer(source)
    if not tokenizer.chat_template:
        raise InputError(f"chat_template_kwargs: {source.name} has no chat template. Set one.")
    return str(tokenizer.get_chat_template())


def _model_in(name: str, key: str) -> str:
    """The folder of an experiment's runs stands for the newest of them that has finished."""
    if is_address(name) or name.startswith(("runs:/", "models:/")):
        raise InputError(
            f"{key}: an address cannot be used here. Write its model into a folder with "
            "`rollyard.load_policy(address).save(folder)`, and name that."
        )
    folder = local_path(name)
    if not (is_folder(name) and folder.is_dir()) or (folder / "config.json").is_file():
        return name
    if not RunFolder(folder).manifest_file.is_file():
        finished = [run for run in runs_under(folder) if "result" in (run.end() or {})]
        if len({run.path.parent for run in finished}) > 1:
            raise InputError(f"{key}: {folder} holds the runs of several experiments. Name one.")
        folder = finished[-1].path if finished else folder
    try:
        folder = policy_folder_in(folder)
    except InputError as error:
        raise InputError(f"{key}: there is no model there. {error}") from None
    if is_compact(folder):
        raise InputError(
            f"{key}: {folder} holds only trained weights, as a sweep's trial or an unfinished run "
            "does. Write the whole model with `rollyard.load_policy(run).save(folder)`."
        )
    return str(folder) if Path(name).is_absolute() else anchored_path(folder, start_folder())
