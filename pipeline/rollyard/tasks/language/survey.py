"""What `rollyard check` shows of a language model, its data and its rewards."""

from typing import Any

import numpy as np

from rollyard.config.changes import changed
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, RunError
from rollyard.environment.checks.survey import Breach, Survey
from rollyard.environment.recipe import users_code
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Tokens
from rollyard.reports.wording import count_of, number, of_interval
from rollyard.seeds import Episodes
from rollyard.tasks.language import models
from rollyard.tasks.language.dataset import Case, Dataset
from rollyard.tasks.language.memory import memory_needs
from rollyard.tasks.language.preflight import (
    about_long_rows,
    checked_dataset,
    try_rewards,
    with_models_pinned,
)
from rollyard.tasks.language.scoring import Scorer, interval_of
from rollyard.tasks.language.spec import params_of
from rollyard.tasks.single_agent.fit import memory_limit


def survey(experiment: Experiment) -> Survey:
    found, is_refused = Survey("", ""), params_of(experiment).too_long == "refuse"
    here = {"resources.gpus": 0, "resources.learners": 0, "params.shard": False}
    with users_code(experiment):
        experiment = with_models_pinned(experiment)
        if is_refused:  # so that all such rows are counted
            experiment = changed(experiment, {"params.too_long": "cut"}, "check")
        dataset = checked_dataset(experiment)
        needs, sizes = memory_needs(experiment, dataset, try_rewards(experiment, dataset))
        start = None  # where the model is for a larger machine than this one
        if 4 * sizes["weights"] < memory_limit():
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
        text = (
            f"{about_long_rows(dataset)}. Shorten them, or set params.too_long to skip or to cut."
        )
        found.breaches.append(Breach("dataset", "too long", 0, text, fatal=True))
    return found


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
    ]
    if start is None:
        return [*facts, ("Start", "not scored: the model does not fit in this machine's memory")]
    facts += [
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
