"""Trying a language model's experiment before anything slow is started, and describing it."""

import sys
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from rollyard.config.changes import changed, searched
from rollyard.config.places import cluster_address
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.core.errors import InputError, RunError
from rollyard.core.records import Checked, Plan
from rollyard.core.registry import algorithms_for_models, spec_for
from rollyard.environment.checks.survey import Breach, Survey
from rollyard.environment.loading.references import make_callback
from rollyard.environment.source import users_code
from rollyard.nn.language.loading import CPU, current_revision, load_module, model_class
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Tokens
from rollyard.reports.wording import count_of, number, of_interval
from rollyard.seeds import Episodes
from rollyard.tasks.language import models
from rollyard.tasks.language.dataset import Case, Dataset
from rollyard.tasks.language.memory import ACTIVATIONS, memory_needs
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.rewards import Rewards
from rollyard.tasks.language.scoring import Scorer, interval_of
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
        found = Checked(pinned := _pinned(experiment))
        dataset = _check_data(pinned)
        found.notices = _notices(pinned, dataset)
        if pinned.model != experiment.model:
            found.notices["model"] = f"model: it starts from {pinned.model}."
        if plan.idle_cores > experiment.resources.cpus == 1 and not experiment.resources.gpus:
            text = f"One core will train. resources.cpus={plan.idle_cores} would use them all."
            found.notices["cores"] = text
        of_rewards = _try_rewards(pinned, dataset)
        files.end_of_env()
        for name in search_of(pinned)[0].per_algorithm if plan.kind == "tune" else ():
            _check_data(searched(pinned, {"algorithm": name}, "search"))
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


def survey(experiment: Experiment) -> Survey:
    found, is_refused = Survey("", ""), params_of(experiment).too_long == "refuse"
    here = {"resources.gpus": 0, "resources.learners": 0, "params.shard": False}
    with users_code(experiment):
        experiment = _pinned(experiment)
        if is_refused:  # so that all such rows are counted
            experiment = changed(experiment, {"params.too_long": "cut"}, "check")
        dataset = _check_data(experiment)
        needs, sizes = memory_needs(experiment, dataset, _try_rewards(experiment, dataset))
        start = _score_of_start(changed(experiment, here, "check"), dataset)
    cases = [*dataset.training, *dataset.selection, *dataset.report]
    details: dict[str, Any] = {
        "model": experiment.model,
        **sizes,
        "rows": {part: len(getattr(dataset, part)) for part in ("training", "selection", "report")},
        "example": _formatted(dataset, dataset.training[0]),
        "tokens": _lengths(cases),
        "max_length": dataset.limit,
        "too_long": dataset.too_long,
        "overlap": len({example.key for example in dataset.overlap}),
        "memory_bytes": sum(needs.values()),
        "start": start,
    }
    found.details, found.facts = {"language": details}, _facts(details)
    if is_refused and dataset.too_long:
        text = f"{_too_long(dataset)}. Shorten them, or set params.too_long to skip or to cut."
        found.breaches.append(Breach("dataset", "too long", 0, text, fatal=True))
    return found


def _pinned(experiment: Experiment) -> Experiment:
    experiment = models.with_runs_as_folders(experiment)
    revision = current_revision(models.starting_model(experiment))
    rewards = list(experiment.reward)
    for at, reward in enumerate(rewards):
        if reward.model_name is not None:
            source = models.source_of(reward, experiment.trust_remote_code)
            rewards[at] = reward.model_copy(update={"revision": current_revision(source)})
    return experiment.model_copy(update={"model_revision": revision, "reward": rewards})


def _check_data(experiment: Experiment) -> Dataset:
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


def _try_rewards(experiment: Experiment, dataset: Dataset) -> int:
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
        notices["too long"] = f"{_too_long(dataset)}. Such rows are {done}."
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


def _too_long(dataset: Dataset) -> str:
    place, length = next(iter(dataset.too_long.items()))
    rows = count_of(len(dataset.too_long), "row")
    return (
        f"The limit of {dataset.limit:,} tokens is passed by {rows}, such as {place} ({length:,})"
    )


def _score_of_start(experiment: Experiment, dataset: Dataset) -> dict[str, Any]:
    """On the prompts that choose, so that looking at it reveals nothing of the held-out ones."""
    start = models.run_here(open_model(dataset.tokenizer, models.purpose_of(experiment)))
    is_greedy = experiment.evaluation.actions == "greedy"
    try:
        found = Scorer(experiment, dataset).outcome(start, start, Episodes.SELECTION, is_greedy)
    except RunError as error:
        raise InputError(str(error)) from error
    return {
        "measure": experiment.spec.measure,
        "mean": float(found.means.mean()),
        "ci95": interval_of(found.means) if len(found.means) > 1 else None,
        "completion": found.columns.get("completion", [None])[0],
    } | found.figures


def _formatted(dataset: Dataset, case: Case) -> dict[str, str]:
    """As the model sees it, with its special tokens."""
    parts = {"prompt": case.rows[0].prompt if case.rows else case.prompt}
    names = ["chosen", "rejected"] if len(case.rows) == 2 else ["completion"]
    parts |= {
        name: row.completion or row.prompt for name, row in zip(names, case.rows, strict=False)
    }
    if case.rows and not case.rows[0].completion:  # a reward model reads each text whole
        del parts["prompt"]
    return {name: dataset.tokenizer.text_of(ids, with_special=True) for name, ids in parts.items()}


def _lengths(cases: list[Case]) -> dict[str, dict[str, int]]:
    rows = [row for case in cases for row in case.rows or [Tokens(case.prompt)]]
    lengths = {part: [len(getattr(row, part)) for row in rows] for part in Tokens._fields}
    return {
        part: {"min": min(each), "median": int(np.median(each)), "max": max(each)}
        for part, each in lengths.items()
        if any(each)
    }


def _facts(details: dict[str, Any]) -> list[tuple[str, str]]:
    rows, start = details["rows"], details["start"]
    facts = [
        ("Model", f"{details['model']}, with {details['weights']:,} weights"),
        ("  trained", f"{details['trained_weights']:,}"),
        (
            "Rows",
            f"{rows['training']:,} to train on, {rows['selection']:,} to choose by and "
            f"{rows['report']:,} held out for the score",
        ),
        ("Overlap", f"{count_of(details['overlap'], 'prompt')} in both training and held-out data"),
        ("Example", "as the model sees it"),
        *((f"  {name}", f"{text!r:.1500}") for name, text in details["example"].items()),
        ("Tokens", f"{count_of(len(details['too_long']), 'row')} over the limit"),
        *(
            (f"  {part}", "median {median:,}, from {min:,} to {max:,}".format_map(each))
            for part, each in details["tokens"].items()
        ),
        ("Memory", f"about {details['memory_bytes'] / 2**30:,.1f} GiB for a learner"),
        ("Start", f"{start['measure']} {number(start['mean'])}  ({of_interval(start['ci95'])})"),
        *(
            ("  a reward", f"{number(v)} from {k.removeprefix('reward/')}")
            for k, v in start.items()
            if "/" in k
        ),
    ]
    if start["completion"] is not None:
        facts.append(("  it wrote", f"{start['completion']!r:.500}"))
    return facts
