"""The models that an experiment names, and where a trial runs them."""

from pathlib import Path
from typing import Any

import torch

from rollyard.config.changes import changed
from rollyard.config.places import anchored_path, is_address, local_path, start_folder
from rollyard.config.rewards import Reward, is_folder
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.nn.devices import training_device
from rollyard.nn.language.loading import Purpose, Source
from rollyard.nn.language.model import LanguageModel, uses_bfloat16
from rollyard.nn.language.tuning import Tuning
from rollyard.policy.loading import is_compact
from rollyard.storage.finding import policy_folder_in
from rollyard.storage.run_folder import RunFolder, runs_under
from rollyard.tasks.language.spec import ModelCall, params_of, spec_of


def starting_model(experiment: Experiment) -> Source:
    assert experiment.model is not None
    return Source(experiment.model, experiment.model_revision, experiment.trust_remote_code)


def source_of(reward: Reward, trust_remote_code: bool) -> Source:
    assert reward.model_name is not None
    return Source(reward.model_name, reward.revision, trust_remote_code, "reward")


def purpose_of(experiment: Experiment) -> Purpose:
    return "scorer" if spec_of(experiment).is_reward_model else "generator"


def tuning_of(experiment: Experiment) -> Tuning:
    params = params_of(experiment)
    return Tuning(params.lora_rank, params.lora_alpha or 2.0 * params.lora_rank, params.top_layers)


def device_of_trial(experiment: Experiment) -> torch.device:
    """With learners, the GPUs are theirs."""
    resources = experiment.resources
    return training_device(bool(resources.gpus) and not resources.learners)


def placement_in_trial(experiment: Experiment) -> tuple[torch.device, bool, int]:
    """The last arguments of `open_model`."""
    device, params = device_of_trial(experiment), params_of(experiment)
    return device, uses_bfloat16(params.mixed_precision, device), params.micro_batch_tokens


def run_here(model: LanguageModel) -> ModelCall:
    return lambda function, *arguments: function(model, *arguments)


def with_runs_as_folders(experiment: Experiment) -> Experiment:
    """Wherever a model is given as a run, that run's exported model."""
    assert experiment.model is not None
    rewards: list[dict[str, Any]] = [reward.model_dump() for reward in experiment.reward]
    for reward, settings in zip(experiment.reward, rewards, strict=True):
        if reward.model_name is not None:
            settings[reward.kind] = _model_in(reward.model_name, "reward")
    found = {"model": _model_in(experiment.model, "model"), "reward": rewards}
    return changed(experiment, found, "the models")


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
