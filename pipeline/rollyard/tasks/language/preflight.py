"""Trying a language model's experiment before anything slow is started."""

from dataclasses import replace
from importlib.metadata import version

from rollyard.config.places import cluster_address
from rollyard.config.registry import specs_for
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.records import Checked, Plan
from rollyard.environment.loading.references import make_callback
from rollyard.nn.language.loading import CPU, current_revision, load_module, model_class
from rollyard.tasks.language import models
from rollyard.tasks.language.inspection import Inspection, notices_about_data
from rollyard.tasks.language.memory import ACTIVATIONS, memory_needs
from rollyard.tasks.language.seeded import cases_of
from rollyard.tasks.language.spec import REWARD, budget_in_epochs, params_of, spec_of
from rollyard.tasks.preflight import checking, require_room_for, with_searched_algorithms

_PACKAGES = "transformers", "peft", "tokenizers", "datasets", "math-verify"


def check_here(experiment: Experiment, plan: Plan, is_alone_in_process: bool = True) -> Checked:
    """The experiment that it returns names each model by its folder or its commit."""
    with checking(experiment, is_alone_in_process) as (checked, files):
        inspection = inspected(with_models_pinned(experiment), plan)
        inspection.try_rewards()
        checked.experiment = inspection.experiment
        checked.notices = notices_about(experiment, inspection, plan)
        files.end_of_env()
        require_ready_to_train(inspection, plan)
        used, checked.sources = files.result()
    versions = used.versions | {name: version(name) for name in _PACKAGES}
    checked.provenance = replace(used, versions=versions)
    return checked


def notices_about(given: Experiment, inspection: Inspection, plan: Plan) -> dict[str, str]:
    """`given` is the experiment before its models were pinned."""
    pinned, notices = inspection.experiment, notices_about_data(inspection)
    if pinned.steps != given.steps:
        epochs = budget_in_epochs(pinned)
        notices["steps"] = f"steps: params.epochs={epochs:g} sets it to {pinned.steps:,}."
    if pinned.model != given.model:
        notices["model"] = f"model: it starts from {pinned.model}."
    if (cores := plan.idle_cores) > given.resources.cpus == 1 and not given.resources.gpus:
        notices["cores"] = f"One core will train. resources.cpus={cores} would use them all."
    return notices


def require_ready_to_train(inspection: Inspection, plan: Plan) -> None:
    """Try a search's other algorithms, the model's weights and the callbacks."""
    experiment = inspection.experiment
    for each in with_searched_algorithms(experiment, plan):
        inspected(each, plan)
    needs, _ = memory_needs(inspection)
    if not cluster_address():  # a cluster's nodes may be larger, and have their own downloads
        if not experiment.resources.gpus:
            require_room_for({key: size for key, size in needs.items() if key != ACTIVATIONS})
        load_module(inspection.dataset.tokenizer.source, models.purpose_of(experiment), CPU, "auto")
    for reference in experiment.callbacks:
        make_callback(reference)


def with_models_pinned(experiment: Experiment) -> Experiment:
    experiment = models.with_runs_as_folders(experiment)
    revision = current_revision(models.starting_model(experiment))
    rewards = list(experiment.reward)
    for at, reward in enumerate(rewards):
        if reward.model_name is not None:
            source = models.source_of(reward, experiment.trust_remote_code)
            rewards[at] = reward.model_copy(update={"revision": current_revision(source)})
    return experiment.model_copy(update={"model_revision": revision, "reward": rewards})


def inspected(experiment: Experiment, plan: Plan, counts_long_rows: bool = False) -> Inspection:
    """With `counts_long_rows`, a row that is too long is noted where it would be refused."""
    spec, params, dataset = spec_of(experiment), params_of(experiment), cases_of(experiment)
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
    if counts_long_rows and params.too_long == "refuse":
        dataset.encoder.if_too_long = "cut"
    return Inspection(experiment, dataset, plan)
