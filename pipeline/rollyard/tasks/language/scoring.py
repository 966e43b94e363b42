"""A model's score on held-out cases, beside a baseline's on the same."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets, scrub_within
from rollyard.core.conversation import as_plain_text
from rollyard.core.errors import RunError, errors_about
from rollyard.core.scores import Interval, Score
from rollyard.nn.language.model import LanguageModel
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.reports.statistics import mean_interval, share_interval
from rollyard.reports.wording import count_of
from rollyard.seeds import Episodes
from rollyard.tasks.language import episode_batches
from rollyard.tasks.language.cases import Case
from rollyard.tasks.language.completions import (
    CompletionSampler,
    episodes_in,
    figures_of,
    hacking_warning,
    numbers_of,
    shown,
    texts_of,
)
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.rewards import Rewarded
from rollyard.tasks.language.score_part import LanguagePart, LanguageScore
from rollyard.tasks.language.spec import (
    ACCURACY,
    REWARD,
    ModelCall,
    has_episodes,
    params_of,
    spec_of,
)

_SHOWN = 20
# Where the score needs no completions, this many are sampled to show what they are like.
_SAMPLED_ANYWAY = 64
_MOST_FOR_A_PROMPT = 16
_MOSTLY_CUT = 0.5


@dataclass
class CaseOutcomes:
    """One model's `values` on some cases, which are NaN where no reward applies."""

    cases: Sequence[Case]
    values: np.ndarray
    figures: dict[str, float] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    rewarded: Rewarded | None = None
    answers: Sequence[Answer] = ()

    def with_rewards(self, rewarded: Rewarded) -> "CaseOutcomes":
        columns = {f"reward/{name}": numbers_of(part) for name, part in rewarded.parts.items()}
        for name, column in rewarded.remarks.columns.items():
            if len(column) == len(self.cases) and name not in self.columns:
                columns.setdefault(name, list(map(str, column)))  # type: ignore[arg-type]
        figures, columns = self.figures | rewarded.means, self.columns | columns
        return CaseOutcomes(self.cases, rewarded.total, figures, columns, rewarded, self.answers)

    def beside(self, other: "CaseOutcomes") -> "CaseOutcomes":
        """So that a cut completion counts the same for both models."""
        if self.rewarded is None or other.rewarded is None:
            return self
        return self.with_rewards(self.rewarded.beside(other.rewarded))

    @functools.cached_property
    def by_prompt(self) -> dict[int, float]:
        """The cases of one prompt are alike, so an interval is over the prompts' means."""
        groups: dict[int, list[float]] = {}
        for case, value in zip(self.cases, self.values, strict=True):
            if not math.isnan(value):
                groups.setdefault(case.example.key, []).append(value)
        if not groups:
            raise RunError("reward: it gave None for every held-out completion. Make it apply.")
        return {key: float(np.mean(values)) for key, values in groups.items()}

    @property
    def prompts(self) -> list[str]:
        if self.answers:
            return [texts_of(answer)[0] for answer in self.answers]
        return [as_plain_text(case.example.prompt) for case in self.cases]

    @property
    def means(self) -> np.ndarray:
        return np.array(list(self.by_prompt.values()))


class LanguageScorer:
    """`policy` and `start` run the two models. For the starting model's outcome, both are it.

    A baseline takes the place of the starting model. `other_tokenizer` is its own, if its tokens
    are not those of the dataset's.
    """

    def __init__(
        self,
        experiment: Experiment,
        dataset: LanguageDataset,
        other_tokenizer: Tokenizer | None = None,
    ) -> None:
        self._other_tokenizer = other_tokenizer
        self.experiment, self._spec, self.dataset = experiment, spec_of(experiment), dataset
        self._sampler = CompletionSampler(experiment, dataset)
        self.notices = self._sampler.notices
        self._cases: dict[Episodes, list[Case]] = {}
        self._references: dict[Episodes, np.ndarray] = {}

    def outcome(
        self, policy: ModelCall, start: ModelCall, purpose: Episodes, is_greedy: bool
    ) -> CaseOutcomes:
        """REPORT is on the held-out prompts. Any other purpose is on those that choose."""
        cases = self._cases_for(purpose)
        if self._spec.measure == REWARD:
            return self._completion_outcome(policy, start, cases, purpose, is_greedy)
        rows = [row for case in cases for row in case.rows]
        lengths = np.array([len(row.targets) for row in rows])
        if self._spec.is_reward_model:
            scores = np.array(policy(LanguageModel.scores, rows))[:, 0]
            return _preference_outcome(cases, scores)
        if self._spec.measure != ACCURACY:
            totals = total_log_probs(policy, [case.rows for case in cases])
            counts = [sum(len(row.targets) for row in case.rows) for case in cases]
            return CaseOutcomes(cases, totals / counts)
        if purpose not in self._references:
            self._references[purpose] = _log_probs(start, rows)
        reference = self._references[purpose]
        own = reference if policy is start else _log_probs(policy, rows)
        divisor = lengths if self._spec.averages_over_tokens else 1
        outcome = _preference_outcome(cases, (own - reference) / divisor)
        likelier = _preference_outcome(cases, own / lengths)
        outcome.figures["chosen_is_likelier"] = float(likelier.means.mean())
        return outcome

    def score(self, policy: ModelCall, start: ModelCall, is_greedy: bool) -> Score:
        """Where both are one model, the score has no baseline."""
        texts = after, before = _compared(self.outcome, policy, start, Episodes.REPORT, is_greedy)
        is_by_reward = self._spec.measure == REWARD
        if not is_by_reward:
            texts = self._sampled_anyway(policy, start, is_greedy)
        shared = [key for key in after.by_prompt if key in before.by_prompt]
        if len(shared) < 2:
            raise RunError("reward: it applies to fewer than two held-out prompts. Add more.")
        own, rival = (np.array([side.by_prompt[key] for key in shared]) for side in (after, before))
        figures, start_figures = after.figures, before.figures
        if texts:
            figures, start_figures = figures | texts[0].figures, start_figures | texts[1].figures
        warnings = list(self.notices.values())
        if is_by_reward and own.mean() > rival.mean():
            warnings += filter(None, [hacking_warning(start_figures, figures)])
        if count := self.dataset.trained_on:
            warnings.append(
                f"{count_of(count, 'prompt')} that a model here was trained on or chosen by, in "
                "its own run or an earlier one, had to be left out."
            )
        fails_if_cut = any(reward.fails_if_cut for reward in self.experiment.reward)
        episodes = episodes_in(after.answers)
        if is_by_reward and fails_if_cut and figures["unfinished"] > _MOSTLY_CUT:
            limits = " or another limit" if any(each.limit for each in episodes) else ""
            warnings.append(
                f"{figures['unfinished']:.0%} of the completions reached params.max_new_tokens"
                f"{limits}, and lost their reward for that. Raise it."
            )
        warnings += self.dataset.warnings
        if episodes:
            rules = episode_batches.rules_of(self.experiment, Episodes.REPORT)
            warnings += episode_batches.warnings_about(episodes, rules)
        has_baseline = policy is not start
        language = LanguageScore(
            self._spec.measure,
            len(shared),
            self.dataset.is_model_labelled,
            figures,
            start_figures if has_baseline else {},
            warnings,
            self.experiment.evaluation.baseline,
            self.dataset.has_rows,
        )
        details: dict[str, Any] = {"table": _table(after, before)}
        details["completions"] = _side_by_side(*texts) if texts else []
        if episodes:  # an env or a tool may have quoted a secret
            details = scrub_within(details, known_secrets(self.experiment.model_dump()))
        return Score(
            episodes=len(after.cases),
            return_mean=float(own.mean()),
            return_ci95=interval_of(own),
            random_return_mean=None,
            episode_length_mean=figures.get("turns", figures.get("length", 0.0)),
            episodes_cut=sum(episode.limit is not None for episode in episodes),
            baseline_return_mean=float(rival.mean()) if has_baseline else None,
            lead_over_baseline_ci95=_lead_interval(own, rival) if has_baseline else None,
            sampled=bool(texts) and not is_greedy,
            part=LanguagePart(language),
            details=details,
        )

    def _cases_for(self, purpose: Episodes) -> list[Case]:
        if purpose in self._cases:
            return self._cases[purpose]
        settings = self.experiment.evaluation
        cases = self.dataset.report if purpose == Episodes.REPORT else self.dataset.selection
        if self._spec.measure == REWARD:
            is_periodic = purpose == Episodes.SELECTION
            wanted = settings.periodic_episodes if is_periodic else settings.episodes
            cases = _one_for_each_prompt(cases)
            cases *= min(max(wanted // len(cases), 1), _MOST_FOR_A_PROMPT)
        elif not cases[0].rows:
            cases = list(filter(None, self._sampler.pairs(cases, purpose)))
            if len(cases) < 1 + (purpose == Episodes.REPORT):
                raise RunError(
                    "reward: it gave all the completions of nearly every held-out prompt the same "
                    "number, so there are no pairs. Raise params.group_size, or use a finer reward."
                )
        self._cases[purpose] = cases
        return cases

    def _sampled_anyway(
        self, policy: ModelCall, start: ModelCall, is_greedy: bool
    ) -> list[CaseOutcomes]:
        cases = [case for case in _one_for_each_prompt(self.dataset.report) if case.prompt]
        if self._spec.is_reward_model or not cases:
            return []
        if not self.experiment.reward:
            cases = cases[:_SAMPLED_ANYWAY]
        # Other random numbers than those that may have made the pairs.
        purpose = Episodes.RECORDING
        return _compared(self._completion_outcome, policy, start, cases, purpose, is_greedy)

    def _completion_outcome(
        self,
        policy: ModelCall,
        start: ModelCall,
        cases: list[Case],
        purpose: Episodes,
        is_greedy: bool,
    ) -> CaseOutcomes:
        tokenizer = self._other_tokenizer if policy is start else None
        if tokenizer is not None and not has_episodes(self.experiment):
            cases = [_for_the_baseline(case, tokenizer) for case in cases]
        completions, answers = self._sampler.complete(
            policy, cases, purpose, 0, is_greedy, tokenizer
        )
        outcome = CaseOutcomes(cases, np.full(len(cases), np.nan), answers=answers)
        outcome.columns["completion"] = [texts_of(answer)[1] for answer in answers]
        outcome.columns["length"] = [len(answer.ids) for answer in answers]
        if episodes := episodes_in(answers):
            outcome.columns |= {"seed": [each.seed for each in episodes]}
            outcome.columns |= episode_batches.columns_of(episodes)
        # The mean log-ratio is the KL only for completions that were sampled.
        if policy is not start and not (is_greedy or self._other_tokenizer):
            groups = [answer.rows for answer in answers]
            reference = total_log_probs(start, groups, params_of(self.experiment).temperature)
            kl = np.array([each.log_probs.sum() for each in completions]) - reference
            outcome.figures["kl"], outcome.columns["kl"] = float(kl.mean()), kl.tolist()
        outcome.figures |= figures_of(answers)
        if not (self.experiment.reward or self.experiment.env):
            return outcome
        return outcome.with_rewards(self._sampler.rewards(answers, purpose))


def _compared(
    outcome: Callable[..., CaseOutcomes], policy: ModelCall, start: ModelCall, *arguments: Any
) -> list[CaseOutcomes]:
    """The outcomes of the policy and of the starting model, each beside the other."""
    after = outcome(policy, start, *arguments)
    before = after if policy is start else outcome(start, start, *arguments)
    return [after.beside(before), before.beside(after)]


def interval_of(values: np.ndarray) -> Interval:
    if np.isin(values, (0, 1)).all():
        return share_interval(float(values.mean()), len(values))
    return mean_interval(values)


def _lead_interval(own: np.ndarray, rival: np.ndarray) -> Interval:
    """Over the differences on each prompt. If those are all equal, it is Newcombe's."""
    leads = own - rival
    if leads.min() < leads.max():
        return mean_interval(leads)
    (low, high), (rival_low, rival_high) = interval_of(own), interval_of(rival)
    below = math.hypot(own.mean() - low, rival_high - rival.mean())
    above = math.hypot(high - own.mean(), rival.mean() - rival_low)
    return float(leads[0] - below), float(leads[0] + above)


def total_log_probs(
    run: ModelCall, groups: Sequence[Sequence[Tokens]], temperature: float = 1.0
) -> np.ndarray:
    """For each group, the sum over all targets of its rows."""
    owners = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    rows = [row for group in groups for row in group]
    return np.bincount(owners, _log_probs(run, rows, temperature), len(groups))


def _log_probs(run: ModelCall, rows: list[Tokens], temperature: float = 1.0) -> np.ndarray:
    by_token = run(LanguageModel.log_probs, rows, temperature)
    return np.array([each.sum(dtype=float) for each in by_token])


def _preference_outcome(cases: Sequence[Case], scores: np.ndarray) -> CaseOutcomes:
    """`scores` alternate between chosen and rejected. A tie counts half."""
    margins = (scores[0::2] - scores[1::2]).astype(float)
    return CaseOutcomes(cases, (np.sign(margins) + 1) / 2, columns={"margin": margins.tolist()})


def _one_for_each_prompt(cases: Sequence[Case]) -> list[Case]:
    first: dict[int, Case] = {}
    for case in cases:
        first.setdefault(case.example.key, case)
    return list(first.values())


def _for_the_baseline(case: Case, tokenizer: Tokenizer) -> Case:
    with errors_about(f"evaluation.baseline: {case.example.place}"):
        return Case(case.example, tokenizer.prompt(case.example.prompt), ())


def _table(after: CaseOutcomes, before: CaseOutcomes) -> dict[str, list[Any]]:
    examples = [case.example for case in after.cases]
    table: dict[str, list[Any]] = {
        "episode": list(range(len(examples))),
        "prompt": after.prompts,
    }
    if "completion" not in after.columns:
        names = ["chosen", "rejected"] if len(examples[0].completions) == 2 else ["completion"]
        for at, name in enumerate(names):
            table[name] = [as_plain_text(example.completions[at]) for example in examples]
    table |= {"return": numbers_of(after.values)} | after.columns
    table["baseline_return"] = numbers_of(before.values)
    return table | {f"baseline_{name}": column for name, column in before.columns.items()}


def _side_by_side(after: CaseOutcomes, before: CaseOutcomes) -> list[dict[str, Any]]:
    rows = [{"prompt": shown(prompt)} for prompt in after.prompts[:_SHOWN]]
    for side, outcome in (("before", before), ("after", after)):
        each = zip(rows, outcome.columns["completion"], numbers_of(outcome.values), strict=False)
        for row, text, reward in each:
            row |= {side: shown(text), f"{side}_reward": reward}  # type: ignore[dict-item]
    return rows
