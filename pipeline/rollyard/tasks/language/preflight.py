"""Trying a language model's experiment before anything slow is started."""

import sys
from dataclasses import replace
from importlib.metadata import version

from rollyard.config.changes import searched
from rollyard.config.places import cluster_address
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.core.errors import InputError, RunError
from rollyard.core.records import Checked, Plan
from rollyard.core.registry import algorithms_for_models, spec_for
from rollyard.environment.loading.references import make_callback
from rollyard.environment.recipe import users_code
from rollyard.nn.language.loading import CPU, current_revision, load_module, model_class
from rollyard.reports.wording import count_of
from rollyard.seeds import Episodes
from rollyard.tasks.language import models
from rollyard.tasks.language.dataset import Dataset
from rollyard.tasks.language.memory import ACTIVATIONS, memory_needs
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.rewards import Rewards
from rollyard.tasks.language.spec import REWARD, params_of, spec_of
from rollyard.tasks.single_agent.fit import require_room_for
from rollyard.tasks.used_files import UsedFiles

_PACKAGES = "transformers", "peft", "tokenizers"


def check_here(experiment: Experiment, plan: Plan, is_alone_in_process: bool = True) -> Checked:
    """The experiment that it returns names each model by its folder or its commit."""
    files = UsedFiles(experiment)
    if is_alone_in_process:
        files.watch()
    with users_code(experiment):
        found = Checked(pinned := with_models_pinned(experiment))
        dataset = checked_dataset(pinned)
        found.notices = _notices(pinned, dataset)
        if pinned.model != experiment.model:
            found.notices["model"] = f"model: it starts from {pinned.model}."
        if plan.idle_cores > experiment.resources.cpus == 1 and not experiment.resources.gpus:
            text = f"One core will train. resources.cpus={plan.idle_cores} would use them all."
            found.notices["cores"] = text
        of_rewards = try_rewards(pinned, dataset)
        files.end_of_env()
        for name in search_of(pinned)[0].per_algorithm if plan.kind == "tune" else ():
            checked_dataset(searched(pinned, {"algorithm": name}, "search"))
        needs, _ = memory_needs(pinned, dataset, of_rewards)
        if not cluster_address():  # a cluster's nodes may be larger, and have their own downloads
            if not experiment.resources.gpus:
                require_room_for({key: size for key, size in needs.items() if key != ACTIVATIONS})
            load_module(dataset.tokenizer.source, models.purpose_of(pinned), CPU, "auto")
        for reference in experiment.callbacks:
            make_callback(reference)
        used, found.sources = files.result()
    found.imports_ray = is_alone_in_process and "ray" in sys.modules
    versions = used.versions | {name: version(name) for name in _PACKAGES}
    found.provenance = replace(used, versions=versions)
    return found


def with_models_pinned(experiment: Experiment) -> Experiment:
    experiment = models.with_runs_as_folders(experiment)
    revision = current_revision(models.starting_model(experiment))
    rewards = list(experiment.reward)
    for at, reward in enumerate(rewards):
        if reward.model_name is not None:
            source = models.source_of(reward, experiment.trust_remote_code)
            rewards[at] = reward.model_copy(update={"revision": current_revision(source)})
    return experiment.model_copy(update={"model_revision": revision, "reward": rewards})


def checked_dataset(experiment: Experiment) -> Dataset:
    spec, params, dataset = spec_of(experiment), params_of(experiment), Dataset(experiment)
    tokenizer = dataset.tokenizer
    model_class(tokenizer.source, tokenizer.config, models.purpose_of(experiment))
    if tokenizer.is_encoder_decoder and not spec.takes_encoder_decoder:
        specs = (spec_for(name, {}, has_model=True) for name in algorithms_for_models())
        names = [each.name for each in specs if getattr(each, "takes_encoder_decoder", False)]
        raise InputError(
            f"model: {experiment.model} is an encoder-decoder, which {spec.name} does not train. "
            f"These do: {', '.join(names)}."
        )
    if tokenizer.is_encoder_decoder and params.shard:
        raise InputError("params.shard: this is for causal models. Leave it out.")
    if dataset.limit > tokenizer.limit:
        raise InputError(f"params.max_length: the model reads at most {tokenizer.limit:,} tokens.")
    is_sampled = spec.measure == REWARD or dataset.makes_pairs
    if is_sampled and params.max_new_tokens >= dataset.limit:
        raise InputError(
            f"params.max_new_tokens: a limit of {dataset.limit:,} tokens leaves no room for a "
            "prompt. Lower this."
        )
    if dataset.makes_pairs:
        model_class(tokenizer.source, tokenizer.config, "generator")
    elif spec.is_reward_model and experiment.reward:
        raise InputError(
            "reward: the dataset has its pairs, so this would do nothing. Leave it out."
        )
    for part in ("training", "selection", "report"):
        getattr(dataset, part)  # encoding a row checks it
    return dataset


def try_rewards(experiment: Experiment, dataset: Dataset) -> int:
    """Returns how many weights their models have."""
    if not experiment.reward:
        return 0
    text = " A completion to try the reward on."
    ids = dataset.tokenizer.prompt(text)
    answers = [Answer(case.example, text, ids) for case in (dataset.training[0], dataset.report[0])]
    rewards = Rewards(experiment, [*dataset.held_out, *dataset.examples], CPU, {})
    try:
        rewards(answers, Episodes.TRAINING)
    except RunError as error:  # a failure so early counts as bad input
        raise InputError(str(error)) from error
    return rewards.weights


def _notices(experiment: Experiment, dataset: Dataset) -> dict[str, str]:
    notices, cases = {}, [*dataset.training, *dataset.selection, *dataset.report]
    if dataset.too_long:
        done = "left out" if params_of(experiment).too_long == "skip" else "cut"
        notices["too long"] = f"{about_long_rows(dataset)}. Such rows are {done}."
    if overlap := dataset.overlap:
        notices["overlap"] = (
            f"The prompts of {count_of(len(overlap), 'row')} are also in evaluation.dataset, the "
            f"first in {overlap[0].place}. Training leaves those rows out."
        )
    if spec_of(experiment).measure == REWARD or dataset.makes_pairs:
        for example in (case.example for case in cases):
            if isinstance(example.prompt, str) and example.prompt.endswith(" "):
                notices["space"] = (
                    f"{example.place}: the prompt ends in a space. Most tokens begin with their "
                    "own, so a model continues it badly. Remove it."
                )
                break
    if any(case.example.is_prompt_inferred for case in cases):
        notices["inferred"] = (
            "Some pairs have no prompt, so it is taken to be all that both texts begin with. Two "
            "pairs of one question may then be split between training and the score. To rule that "
            "out, add a prompt column."
        )
    if dataset.makes_pairs:
        labelled = ", and are model-labelled" if dataset.is_model_labelled else ""
        notices["pairs"] = (
            "The dataset has only prompts. Its pairs are the best and the worst completions of the "
            f"starting model by the reward{labelled}."
        )
    return notices


def about_long_rows(dataset: Dataset) -> str:
    place, length = next(iter(dataset.too_long.items()))
    rows = count_of(len(dataset.too_long), "row")
    return (
        f"The limit of {dataset.limit:,} tokens is passed by {rows}, such as {place} ({length:,})"
    )
