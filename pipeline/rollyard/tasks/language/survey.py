"""What `rollyard check` shows of a language model, its data and its rewards."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollyard.config.changes import changed
from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets, scrub_within
from rollyard.core.errors import failures_as_bad_input
from rollyard.core.records import Plan
from rollyard.environment.checks.survey import Breach, Survey
from rollyard.environment.recipe import users_code
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Ids, Tokens
from rollyard.reports.wording import count_of, interval_text, number
from rollyard.seeds import Episodes
from rollyard.tasks.language import episode_batches, models
from rollyard.tasks.language.cases import Case
from rollyard.tasks.language.completions import episodes_in
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.inspection import Inspection, about_long_rows
from rollyard.tasks.language.memory import memory_needs
from rollyard.tasks.language.preflight import (
    inspected,
    notices_about,
    require_ready_to_train,
    with_models_pinned,
)
from rollyard.tasks.language.scoring import CaseOutcomes, LanguageScorer, interval_of
from rollyard.tasks.language.spec import has_episodes, params_of
from rollyard.tasks.preflight import memory_limit

LOSS_BEGINS, LOSS_ENDS = (
    "\N{LEFT-POINTING DOUBLE ANGLE QUOTATION MARK}",
    "\N{RIGHT-POINTING DOUBLE ANGLE QUOTATION MARK}",
)
_MOST_SHOWN, _MOST_LISTED = 3000, 1000  # characters of an example; rows that are too long
_COUNTED = "turns", "calls", "bad_calls", "tool_errors"


def survey(experiment: Experiment) -> Survey:
    """The survey includes the checks of `train`, so that the rows are tokenized only once."""
    plan = Plan("train" if experiment.search is None else "tune", is_thorough=True)
    with users_code(experiment):
        pinned = with_models_pinned(experiment)
        inspection = inspected(pinned, plan, counts_long_rows=True)
        inspection.try_rewards()
        details = _details(pinned, inspection)
        if has_episodes(experiment):  # an env or a tool may have quoted a secret
            secrets = known_secrets(experiment.model_dump())
            details, inspection.notices = scrub_within([details, inspection.notices], secrets)
        result = Survey("", "", facts=_facts(details), details={"language": details})
        if details["too_long"] and params_of(experiment).too_long == "refuse":
            fix = "Shorten them, or set params.too_long to skip or to cut."
            text = f"{about_long_rows(inspection.dataset)}. {fix}"
            result.breaches.append(Breach("dataset", "too long", 0, text, fatal=True))
        else:
            require_ready_to_train(inspection, plan)
            result.notices = notices_about(experiment, inspection, plan)
            result.has_run_checks = True
    return result


def _details(experiment: Experiment, inspection: Inspection) -> dict[str, Any]:
    dataset, (needs, sizes) = inspection.dataset, memory_needs(inspection)
    fits_here = 4 * sizes["weights"] < memory_limit()
    held_out = {part: len(getattr(dataset, part)) for part in ("selection", "report")}
    shared = dataset.table.groups.keys[dataset.overlap] if dataset.has_rows else []
    outcome = _outcome_of_start(experiment, dataset) if fits_here else None
    start: Any = outcome and _score_of_start(experiment, outcome)
    if outcome and (episodes := episodes_in(outcome.answers)):
        example = {"with_loss": "\n\n".join(_marked(dataset, row) for row in episodes[0].rows)}
        start["episode"], start["completion"] = episodes[0].conversation.messages, None
        rules = episode_batches.rules_of(experiment, Episodes.SELECTION)
        inspection.notices |= episode_batches.notices_about(episodes)
        inspection.notices |= {t: t for t in episode_batches.warnings_about(episodes, rules)}
    else:
        example = _formatted(dataset, inspection.first)
    return {
        "model": experiment.model,
        **sizes,
        "rows": {"training": inspection.training_rows} | held_out if dataset.has_rows else None,
        "rows_tokenized": inspection.rows_tokenized,
        "example": example,
        "tokens": _lengths(inspection),
        "max_length": dataset.encoder.limit,
        "too_long": dict(itertools.islice(dataset.encoder.too_long.items(), _MOST_LISTED)),
        "rows_too_long": len(dataset.encoder.too_long),
        "unused_columns": inspection.unused_columns,
        "overlap": len(np.unique(shared)),
        "memory_bytes": sum(needs.values()),
        "start": start,
    }


def _outcome_of_start(experiment: Experiment, dataset: LanguageDataset) -> CaseOutcomes:
    """On the prompts that choose, so that looking at it reveals nothing of the held-out ones."""
    start = models.run_here(open_model(dataset.tokenizer, models.purpose_of(experiment)))
    here = {"resources.gpus": 0, "resources.learners": 0, "params.shard": False}
    scorer = LanguageScorer(changed(experiment, here, "check"), dataset)
    is_greedy = experiment.evaluation.actions == "greedy"
    with failures_as_bad_input():
        return scorer.outcome(start, start, Episodes.SELECTION, is_greedy)


def _score_of_start(experiment: Experiment, outcome: CaseOutcomes) -> dict[str, Any]:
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

    if not case.rows:
        return {"prompt": text_of(case.prompt)}
    is_pair = len(case.example.completions) == 2
    names = ("chosen", "rejected") if is_pair else ("completion",)
    rows = dict(zip(names, case.rows[-len(names) :], strict=True))
    if not case.rows[0].completion:  # a reward model reads each text whole
        return {name: text_of(row.prompt) for name, row in rows.items()}
    parts = {"prompt": text_of(case.rows[-1].prompt)}
    parts |= {name: text_of(row.completion, row.prompt) for name, row in rows.items()}
    return parts | {
        "with_loss": "\n".join(_marked(dataset, row) for row in case.rows[: 1 if is_pair else None])
    }


def _marked(dataset: LanguageDataset, row: Tokens) -> str:
    ids, parts, start = row.prompt + row.completion, [], 0
    for has_loss, run in itertools.groupby(row.flags):
        end = start + len(list(run))
        text, start = dataset.tokenizer.text_of(ids[start:end], ids[:start], with_frame=True), end
        parts.append(f"{LOSS_BEGINS}{text}{LOSS_ENDS}" if has_loss else text)
    return "".join(parts)


def _lengths(inspection: Inspection) -> dict[str, dict[str, int]]:
    return {
        part: {"min": min(each), "median": int(np.median(each)), "max": max(each)}
        for part, each in inspection.lengths.items()
        if any(each)
    }


def _shortened(text: str, keeps_lines: bool = False) -> str:
    """The end of a conversation is what is learned, so the middle goes."""
    half = _MOST_SHOWN // 2
    text = text if len(text) <= _MOST_SHOWN else f"{text[:half]} [...] {text[-half:]}"
    return "\n".join(repr(line)[1:-1] for line in text.split("\n")) if keeps_lines else repr(text)


def _facts(details: dict[str, Any]) -> list[tuple[str, str]]:
    start = details["start"]
    is_episode = "episode" in (start or {})
    example, marks = dict(details["example"]), ""
    if "with_loss" in example:
        marks = f"; the tokens in {LOSS_BEGINS}these marks{LOSS_ENDS} carry loss"
        rejected = {"rejected": example["rejected"]} if "rejected" in example else {}
        example = {"chosen" if rejected else "text": example["with_loss"]} | rejected
    facts = [
        ("Model", f"{details['model']}, with {details['weights']:,} weights"),
        ("  trained", f"{details['trained_weights']:,}"),
        *(_facts_of_rows(details) if details["rows"] else ()),
        ("Episode" if is_episode else "Example", f"as the model sees it{marks}"),
        *((f"  {name}", _shortened(text, is_episode)) for name, text in example.items()),
        *(_facts_of_tokens(details) if details["tokens"] else ()),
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
    if is_episode:
        counts = (f"{name} {number(start[name])}" for name in _COUNTED if name in start)
        facts.append(("  in each", ", ".join(counts).replace("_", " ")))
    if start["completion"] is not None:
        facts.append(("  it wrote", f"{start['completion']!r:.500}"))
    return facts


def _facts_of_rows(details: dict[str, Any]) -> list[tuple[str, str]]:
    rows = "{training:,} to train on, {selection:,} to choose by and {report:,} held out"
    return [
        ("Rows", f"{rows.format_map(details['rows'])} for the score"),
        ("Overlap", f"{count_of(details['overlap'], 'prompt')} in both training and held-out data"),
    ]


def _facts_of_tokens(details: dict[str, Any]) -> list[tuple[str, str]]:
    spread = "median {median:,}, from {min:,} to {max:,}"
    too_long = "{rows_too_long:,} of {rows_tokenized:,} rows are over the limit"
    parts = ((f"  {part}", spread.format_map(each)) for part, each in details["tokens"].items())
    return [("Tokens", too_long.format_map(details)), *parts]
