"""What some logs cover: their columns, their actions, how much was explored, and any leak."""

from typing import Any

import numpy as np

from rollyard.data.tables.logs import Logs
from rollyard.environment.checks.survey import Survey
from rollyard.environment.spaces.layout import Column
from rollyard.reports.wording import count_of, number
from rollyard.tasks.logs.overlap import cross_fitted_tree, folds_of, noise_of, usual_actions
from rollyard.tasks.logs.parts import Parts

_MOST_ROWS, _MOST_SHOWN = 20_000, 12
# A column holds the outcome if, with the action, it leaves less than this of the reward's variance.
_UNEXPLAINED = 0.02
_HARDLY_EXPLORED, _SOME_LUCK = 0.01, 0.1


def survey_of(parts: Parts, held_out: Logs) -> Survey:
    logs, layout = parts.whole, parts.whole.layout
    lengths, returns, sample = logs.lengths, logs.returns, _sample_of(logs)
    observed = {
        column.name: _about_observed(column, values)
        for column, values in zip(layout.observations, logs.values.T, strict=True)
    }
    shares, taken = {}, layout.action_values(logs.steps.raw_actions)
    for column, values in zip(layout.actions, taken.T, strict=True):
        if column.categories is not None:
            counts = np.bincount(values.astype(np.int64), minlength=len(column.categories))
            names = map(str, column.categories)
            shares[column.name] = dict(zip(names, (counts / len(values)).tolist(), strict=True))
    explored, exploration = _exploration(sample)
    by_use = {"training": parts.training, "selection": parts.selection, "held_out": held_out}
    split = {name: len(part.keys) for name, part in by_use.items()}
    is_logged = ~np.isnan(logs.probabilities)
    survey = Survey("", "", steps=int(lengths.sum()), episode_lengths=lengths.tolist())
    survey.episode_returns = returns.tolist()
    survey.facts = [
        ("Logs", f"{count_of(survey.steps, 'decision')} in {count_of(len(lengths), 'episode')}"),
        ("  return", f"mean {number(returns.mean())}, deviation {number(returns.std())}"),
        (
            "  use",
            "{training:,} to train, {selection:,} to choose, {held_out:,} to score".format(**split),
        ),
        ("Observed", _lines([f"{name}: {text}" for name, text in observed.items()])),
        (
            "Actions",
            _lines([_about_action(each, shares.get(each.name)) for each in layout.actions]),
        ),
        (
            "Masks",
            f"{1 - logs.steps.masks.mean():.0%} of the options are forbidden"
            if logs.steps.masks.size
            else "none",
        ),
        ("Explored", exploration),
        (
            "Probability",
            f"logged for {is_logged.mean():.0%} of the decisions"
            if is_logged.any()
            else "not logged, so it will be estimated",
        ),
    ]
    details: dict[str, Any] = {"observed": observed, "action_shares": shares, "episodes": split}
    details |= {"explored": explored, "outcome_columns": outcome_columns(logs)}
    survey.details = {"logs": details}
    if explored < _HARDLY_EXPLORED and not action_columns(logs):
        survey.notices["explored"] = (
            "The old policy hardly ever tried another action, so these logs cannot show that one "
            "is better. Clone it, and log that with `rollyard serve --log FOLDER --explore 0.1`."
        )
    return survey


def outcome_columns(logs: Logs) -> list[str]:
    """The observed columns from which, with the action, the reward can be read off."""
    logs = _sample_of(logs)
    rewards, folds = logs.steps.rewards, folds_of(logs)
    actions = logs.layout.decoder.encoded(logs.steps.raw_actions)

    def unexplained(inputs: np.ndarray) -> float:
        return float(np.square(rewards - cross_fitted_tree(inputs, rewards, folds)).mean())

    if (without := unexplained(actions)) <= _UNEXPLAINED * rewards.var():
        return []
    return [
        column.name
        for column, values in zip(logs.layout.observations, logs.values.T, strict=True)
        if unexplained(np.column_stack([actions, values])) < _UNEXPLAINED * without
    ]


def action_columns(logs: Logs) -> list[str]:
    """The observed columns that give away a choice which its probability shows to be random."""
    logs, decoder = _sample_of(logs), logs.layout.decoder
    if decoder.num_continuous or not (luck := float(1 - logs.probabilities.mean())) > _SOME_LUCK:
        return []
    actions, folds = decoder.encoded(logs.steps.raw_actions), folds_of(logs)
    # No honest guess has a smaller squared error than the mean chance of another action.
    return [
        column.name
        for column, values in zip(logs.layout.observations, logs.values.T, strict=True)
        if np.square(actions - cross_fitted_tree(values[:, None], actions, folds)).sum(1).mean()
        < luck / 4
    ]


def leak_notices(logs: Logs) -> dict[str, str]:
    of_actions = {
        f"action in {name}": f"dataset: {name} gives away the action, although the probabilities "
        "say that it was chosen at random. If it is known only after the decision, take it out of "
        "columns.observation."
        for name in action_columns(logs)
    }
    return of_actions | {
        f"outcome in {name}": f"dataset: {name} seems to hold the outcome, since the reward "
        "follows from it and the action. If it is known only after the decision, take it out of "
        "columns.observation, or the policy and its estimate will be worthless."
        for name in outcome_columns(logs)
    }


def _sample_of(logs: Logs) -> Logs:
    """The episodes are in the order of a hash, so the first are a random sample."""
    rows = min(_MOST_ROWS, _MOST_ROWS * 10 // len(logs.layout.observations) + 1000)
    return logs.only(np.cumsum(logs.lengths) - logs.lengths < rows)


def _exploration(logs: Logs) -> tuple[float, str]:
    """A share from 0 to 1, and that in words."""
    decoder, raw_actions, shares, texts = logs.layout.decoder, logs.steps.raw_actions, [], []
    if choices := len(decoder.choices):
        usual = decoder.best_decisions(usual_actions(logs), np.ones((1, decoder.num_options), bool))
        shares.append(float((usual != raw_actions)[:, :choices].any(axis=1).mean()))
        if not decoder.num_continuous and (logs.probabilities >= 1).all():
            shares[0] = 0.0
        texts.append(f"{shares[0]:.0%} of the actions were not the usual one for their state")
    noise = noise_of(logs)
    amounts = zip(
        logs.layout.actions[choices:], noise * decoder.scaling.scale[choices:], strict=True
    )
    texts += [
        f"{column.name} varied by {number(each)} around its usual value" for column, each in amounts
    ]
    return max([*shares, *(noise / 2).tolist()]), _lines(texts)


def _about_observed(column: Column, values: np.ndarray) -> str:
    if column.categories is not None:
        names = ["empty" if each is None else str(each) for each in column.categories]
        return f"{count_of(len(names), 'category').replace('ys', 'ies')} ({', '.join(names):.80})"
    empty = f", and {np.isnan(values).mean():.1%} empty" if column.fill is not None else ""
    return f"numbers from {number(np.nanmin(values))} to {number(np.nanmax(values))}{empty}"


def _about_action(column: Column, shares: dict[str, float] | None) -> str:
    if shares is None:
        return f"{column.name}: continuous, from {number(column.low)} to {number(column.high)}"
    each = ", ".join(f"{name} ({share:.1%})" for name, share in shares.items())
    return f"{column.name}: {each:.600}"


def _lines(texts: list[str]) -> str:
    more = [f"and {len(texts) - _MOST_SHOWN:,} more"] if len(texts) > _MOST_SHOWN else []
    return "\n".join([*texts[:_MOST_SHOWN], *more])
