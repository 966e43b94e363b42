"""Trying a language model's experiment before anything slow is started."""

import itertools
import math
from dataclasses import replace
from importlib.metadata import version

from rollyard.config.places import cluster_address
from rollyard.config.registry import specs_for
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, RunError
from rollyard.core.records import Checked, Plan
from rollyard.environment.loading.references import make_callback
from rollyard.nn.language.loading import CPU, current_revision, load_module, model_class
from rollyard.seeds import Episodes
from rollyard.tasks.language import models
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.inspection import Inspection, notices_about
from rollyard.tasks.language.memory import ACTIVATIONS, memory_needs
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.rewards import Rewards
from rollyard.tasks.language.spec import REWARD, budget_in_epochs, params_of, spec_of
from rollyard.tasks.preflight import checking, require_room_for, with_searched_algorithms

_PACKAGES = "transformers", "peft", "tokenizers", "datasets", "math-verify"


def check_here(experiment: Experiment, plan: Plan, is_alone_in_process: bool = True) -> Checked:
    """The experiment that it returns names each model by its folder or its commit."""
    with checking(experiment, is_alone_in_process) as (checked, files):
        pinned = with_models_pinned(experiment)
        inspection = inspected(pinned, plan)
        dataset, pinned = inspection.dataset, _with_budget(pinned, inspection, plan)
        rewards = try_rewards(pinned, inspection)
        checked.experiment, checked.notices = pinned, notices_about(pinned, inspection, rewards)
        if pinned.steps != experiment.steps:
            epochs = dict(pinned.params)["epochs"]
            checked.notices["steps"] = (
                f"steps: params.epochs={epochs:g} sets it to {pinned.steps:,}."
            )
        if pinned.model != experiment.model:
            checked.notices["model"] = f"model: it starts from {pinned.model}."
        if plan.idle_cores > experiment.resources.cpus == 1 and not experiment.resources.gpus:
            text = f"One core will train. resources.cpus={plan.idle_cores} would use them all."
            checked.notices["cores"] = text
        files.end_of_env()
        for each in with_searched_algorithms(pinned, plan):
            inspected(each, plan)
        needs, _ = memory_needs(
            pinned, dataset, inspection.longest, rewards.weights if rewards else 0
        )
        if not cluster_address():  # a cluster's nodes may be larger, and have their own downloads
            if not experiment.resources.gpus:
                require_room_for({key: size for key, size in needs.items() if key != ACTIVATIONS})
            load_module(dataset.tokenizer.source, models.purpose_of(pinned), CPU, "auto")
        for reference in experiment.callbacks:
            make_callback(reference)
        used, checked.sources = files.result()
    versions = used.versions | {name: version(name) for name in _PACKAGES}
    checked.provenance = replace(used, versions=versions)
    return checked


def with_models_pinned(experiment: Experiment) -> Experiment:
    experiment = models.with_runs_as_folders(experiment)
    revision = current_revision(models.starting_model(experiment))
    rewards = list(experiment.reward)
    for at, reward in enumerate(rewards):
        if reward.model_name is not None:
            source = models.source_of(reward, experiment.trust_remote_code)
            rewards[at] = reward.model_copy(update={"revision": current_revision(source)})
    return experiment.model_copy(update={"model_revision": revision, "reward": rewards})


def inspected(experiment: Experiment, plan: Plan) -> Inspection:
    spec, params, dataset = spec_of(experiment), params_of(experiment), LanguageDataset(experiment)
    tokenizer, limit = dataset.tokenizer, dataset.encoder.limit
    model_class(tokenizer.source, tokenizer.config, models.purpose_of(experiment))
    if tokenizer.is_encoder_decoder and not spec.takes_encoder_decoder:
        specs = specs_for(spec.task)
        names = [each.name for each in specs if getattr(each, "takes_encoder_decoder", False)]
        raise InputError(
            f"model: {experiment.model} is an encoder-decoder, which {spec.name} does not train. "
            f"These do: {', '.join(names)}."
        )
    if tokenizer.is_encoder_decoder and params.shard:
        raise InputError("params.shard: this is for causal models. Leave it out.")
    if limit > tokenizer.limit:
        raise InputError(f"params.max_length: the model reads at most {tokenizer.limit:,} tokens.")
    is_sampled = spec.measure == REWARD or dataset.makes_pairs
    if is_sampled and params.max_new_tokens >= limit:
        raise InputError(
            f"params.max_new_tokens: a limit of {limit:,} tokens leaves no room for a "
            "prompt. Lower this."
        )
    if dataset.makes_pairs:
        model_class(tokenizer.source, tokenizer.config, "generator")
    elif spec.is_reward_model and experiment.reward:
        raise InputError(
            "reward: the dataset has its pairs, so this would do nothing. Leave it out."
        )
    if (baseline := models.baseline_of(experiment)) is not None:
        model_class(baseline.source, baseline.config, models.purpose_of(experiment))
        models.has_other_tokens(experiment, baseline, tokenizer)
    return Inspection.of(experiment, dataset, plan)


def try_rewards(experiment: Experiment, inspection: Inspection) -> Rewards | None:
    if not experiment.reward:
        return None
    dataset, text = inspection.dataset, " A completion to try the reward on."
    ids = dataset.tokenizer.prompt(text)
    answers = [Answer(case.example, text, ids) for case in (inspection.first, dataset.report[0])]
    rewards = Rewards(experiment, dataset.columns, CPU, {})
    rewards.require_answers(itertools.chain(*dataset.tables.values()))
    try:
        rewards(answers, Episodes.TRAINING)
    except RunError as error:  # a failure so early counts as bad input
        raise InputError(str(error)) from error
    return rewards


def _with_budget(experiment: Experiment, inspection: Inspection, plan: Plan) -> Experiment:
    """A run that has trained keeps its `steps`, which a resume may have raised."""
    epochs = budget_in_epochs(experiment)
    if epochs is None or plan.has_trained:
        return experiment
    return experiment.model_copy(update={"steps": math.ceil(epochs * inspection.training_rows)})
