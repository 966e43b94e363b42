"""What `rollyard check` shows of a language model, its data and its rewards."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollyard.config.changes import changed
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, RunError
from rollyard.core.records import Plan
from rollyard.environment.checks.survey import Breach, Survey
from rollyard.environment.recipe import users_code
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Ids, Tokens
from rollyard.reports.wording import count_of, interval_text, number
from rollyard.seeds import Episodes
from rollyard.tasks.language import models
from rollyard.tasks.language.cases import Case
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.inspection import Inspection, about_long_rows, unused_columns
from rollyard.tasks.language.memory import memory_needs
from rollyard.tasks.language.preflight import inspected, try_rewards, with_models_pinned
from rollyard.tasks.language.scoring import LanguageScorer, interval_of
from rollyard.tasks.language.spec import params_of
from rollyard.tasks.preflight import memory_limit

LOSS_BEGINS, LOSS_ENDS = (
    "\N{LEFT-POINTING DOUBLE ANGLE QUOTATION MARK}",
    "\N{RIGHT-POINTING DOUBLE ANGLE QUOTATION MARK}",
)
_MOST_SHOWN, _MOST_LISTED = 3000, 1000  # characters of an example; rows that are too long


def survey(experiment: Experiment) -> Survey:
    result, is_refused = Survey("", ""), params_of(experiment).too_long == "refuse"
    here = {"resources.gpus": 0, "resources.learners": 0, "params.shard": False}
    with users_code(experiment):
        experiment = with_models_pinned(experiment)
        if is_refused:  # so that all such rows are counted
            experiment = changed(experiment, {"params.too_long": "cut"}, "check")
        inspection = inspected(experiment, Plan(is_thorough=True))
        dataset, rewards = inspection.dataset, try_rewards(experiment, inspection)
        of_rewards = rewards.weights if rewards else 0
        needs, sizes = memory_needs(experiment, dataset, inspection.longest, of_rewards)
        start = None  # where the model is for a larger machine than this one
        if 4 * sizes["weights"] < memory_limit():
            start = _score_of_start(changed(experiment, here, "check"), dataset)
    held_out = {part: len(getattr(dataset, part)) for part in ("selection", "report")}
    details: dict[str, Any] = {
        "model": experiment.model,
        **sizes,
        "rows": {"training": inspection.training_rows} | held_out,
        "rows_tokenized": inspection.rows_tokenized,
        "example": _formatted(dataset, inspection.first),
        "tokens": _lengths(inspection),
        "max_length": dataset.encoder.limit,
        "too_long": dict(itertools.islice(dataset.encoder.too_long.items(), _MOST_LISTED)),
        "rows_too_long": len(dataset.encoder.too_long),
        "unused_columns": unused_columns(dataset, rewards),
        "overlap": len(np.unique(dataset.table.groups.keys[dataset.overlap])),
        "memory_bytes": sum(needs.values()),
        "start": start,
    }
    result.details, result.facts = {"language": details}, _facts(details)
    if is_refused and dataset.encoder.too_long:
        text = (
            f"{about_long_rows(dataset)}. Shorten them, or set params.too_long to skip or to cut."
        )
        result.breaches.append(Breach("dataset", "too long", 0, text, fatal=True))
    return result


def _score_of_start(experiment: Experiment, dataset: LanguageDataset) -> dict[str, Any]:
    """On the prompts that choose, so that looking at it reveals nothing of the held-out ones."""
    start = models.run_here(open_model(dataset.tokenizer, models.purpose_of(experiment)))
    is_greedy = experiment.evaluation.actions == "greedy"
    try:
        outcome = LanguageScorer(experiment, dataset).outcome(
            start, start, Episodes.SELECTION, is_greedy
        )
    except RunError as error:
        raise InputError(str(error)) from error
    return {
        "measure": experiment.spec.measure,
        "mean": float(outcome.means.mean()),
        "ci95": interval_of(outcome.means) if len(outcome.means) > 1 else None,
        "completion": outcome.columns.get("completion", [None])[0],
    } | outcome.figures


def _formatted(dataset: LanguageDataset, case: Case) -> dict[str, str]:
    """As the model sees it, with its special tokens. `with_loss` marks those that carry loss."""

    def text_of(ids: Sequence[int], after: Ids = ()) -> str:
        return dataset.tokenizer.text_of(ids, after, with_frame=True)

    def marked(row: Tokens) -> str:
        ids, parts, start = row.prompt + row.completion, [], 0
        for has_loss, run in itertools.groupby(row.flags):
            end = start + len(list(run))
            text, start = text_of(ids[start:end], ids[:start]), end
            parts.append(f"{LOSS_BEGINS}{text}{LOSS_ENDS}" if has_loss else text)
        return "".join(parts)

    if not case.rows:
        return {"prompt": text_of(case.prompt)}
    is_pair = len(case.example.completions) == 2
    rows = (
        dict(zip(("chosen", "rejected"), case.rows, strict=True))
        if is_pair
        else {"completion": case.rows[-1]}
    )
    if not case.rows[0].completion:  # a reward model reads each text whole
        return {name: text_of(row.prompt) for name, row in rows.items()}
    parts = {"prompt": text_of(case.rows[-1].prompt)}
    parts |= {name: text_of(row.completion, row.prompt) for name, row in rows.items()}
    return parts | {"with_loss": "\n".join(map(marked, case.rows[:1] if is_pair else case.rows))}


def _lengths(inspection: Inspection) -> dict[str, dict[str, int]]:
    return {
        part: {"min": min(each), "median": int(np.median(each)), "max": max(each)}
        for part, each in inspection.lengths.items()
        if any(each)
    }


def _shortened(text: str) -> str:
    """The end of a conversation is what is learned, so the middle goes."""
    half = _MOST_SHOWN // 2
    return repr(text if len(text) <= _MOST_SHOWN else f"{text[:half]} [...] {text[-half:]}")


def _facts(details: dict[str, Any]) -> list[tuple[str, str]]:
    rows, start = details["rows"], details["start"]
    example, marks = dict(details["example"]), ""
    if "with_loss" in example:
        marks = f"; the tokens in {LOSS_BEGINS}these marks{LOSS_ENDS} carry loss"
        rejected = {"rejected": example["rejected"]} if "rejected" in example else {}
        example = {"chosen" if rejected else "text": example["with_loss"]} | rejected
    facts = [
        ("Model", f"{details['model']}, with {details['weights']:,} weights"),
        ("  trained", f"{details['trained_weights']:,}"),
        (
            "Rows",
            f"{rows['training']:,} to train on, {rows['selection']:,} to choose by and "
            f"{rows['report']:,} held out for the score",
        ),
        ("Overlap", f"{count_of(details['overlap'], 'prompt')} in both training and held-out data"),
        ("Example", f"as the model sees it{marks}"),
        *((f"  {name}", _shortened(text)) for name, text in example.items()),
        (
            "Tokens",
            "{rows_too_long:,} of {rows_tokenized:,} rows are over the limit".format_map(details),
        ),
        *(
            (f"  {part}", "median {median:,}, from {min:,} to {max:,}".format_map(each))
            for part, each in details["tokens"].items()
        ),
        ("Memory", f"about {details['memory_bytes'] / 2**30:,.1f} GiB for a learner"),
    ]
    if start is None:
        return [*facts, ("Start", "not scored: the model does not fit in this machine's memory")]
    facts += [
        ("Start", f"{start['measure']} {number(start['mean'])}  ({interval_text(start['ci95'])})"),
        *(
            ("  a reward", f"{number(v)} from {k.removeprefix('reward/')}")
            for k, v in start.items()
            if "/" in k
        ),
    ]
    if start["completion"] is not None:
        facts.append(("  it wrote", f"{start['completion']!r:.500}"))
    return facts
