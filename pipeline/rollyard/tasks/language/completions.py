"""Sampling completions for cases, what they are like, and making pairs of them."""

import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.core.conversation import as_plain_text
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.sampling import Completion, Request, Sampling, sample, text_of
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.seeds import Draws, Episodes, generator
from rollyard.tasks.language import episode_batches
from rollyard.tasks.language.agents.episode import Episode
from rollyard.tasks.language.agents.play import play
from rollyard.tasks.language.cases import Case
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.models import device_of_trial, placement_in_trial, run_here
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.rewards import Rewarded, Rewards
from rollyard.tasks.language.spec import ModelCall, has_episodes, params_of, spec_of

_MOST_SHOWN_CHARACTERS = 2000


class CompletionSampler:
    def __init__(self, experiment: Experiment, dataset: LanguageDataset) -> None:
        self._experiment, self._dataset = experiment, dataset
        self._params = params_of(experiment)
        self.notices: dict[str, str] = {}  # of any text that had to be cut

    @functools.cached_property
    def rewards(self) -> Rewards:
        experiment = self._experiment
        return Rewards(experiment, self._dataset.columns, device_of_trial(experiment), self.notices)

    def complete(
        self,
        run: ModelCall,
        cases: Sequence[Case],
        purpose: Episodes,
        steps: int = 0,
        is_greedy: bool = False,
        tokenizer: Tokenizer | None = None,
        group_size: int = 1,
    ) -> tuple[list[Completion], list[Answer]]:
        """A completion or an episode for each case. Random numbers follow `purpose` and `steps`.

        `tokenizer` is that of the model and of the cases, if it is not the dataset's.
        """
        if has_episodes(self._experiment):
            examples = [case.example for case in cases]
            starts = episode_batches.starts_of(
                self._experiment, examples, purpose, steps, group_size
            )
            episodes = run(
                play, starts, episode_batches.rules_of(self._experiment, purpose, is_greedy)
            )
            answers = list(map(episode_batches.answer_of, examples, episodes))
            return [episode.completion for episode in episodes], answers
        tokenizer, params = tokenizer or self._dataset.tokenizer, self._params
        rng = generator(self._experiment.seed, Draws.TOKENS, purpose, steps)
        requests = []
        for case, noise in zip(cases, rng.random((len(cases), params.max_new_tokens)), strict=True):
            # Only the prompt of an example whose own completion is shorter can lack the room.
            prompt = tokenizer.shortened(case.prompt, tokenizer.limit - 1)
            requests.append(Request(prompt, noise[: tokenizer.room_after(prompt)]))
        sampling = Sampling(params.temperature, is_greedy, params.stop_strings)
        completions = run(sample, requests, sampling)
        answers = []
        for case, (prompt, _), each in zip(cases, requests, completions, strict=True):
            text, rows = text_of(tokenizer, prompt, each, sampling), (Tokens(prompt, each.ids),)
            answers.append(Answer(case.example, text, each.ids, each.is_finished, rows))
        return completions, answers

    def pairs(self, cases: Sequence[Case], purpose: Episodes, steps: int = 0) -> list[Case | None]:
        """For each prompt, the best and the worst of several completions of the starting model.

        A pair is None where the reward tells none of them apart.
        """
        size = dict(self._params)["group_size"]
        repeated = [case for case in cases for _ in range(size)]
        completions, answers = self.complete(self._start, repeated, purpose, steps)
        totals = self.rewards(answers, purpose, steps).ranked.reshape(-1, size)
        pairs: list[Case | None] = []
        for first, case, total in zip(itertools.count(0, size), cases, totals):
            if np.isnan(total).all() or np.nanmax(total) == np.nanmin(total):
                pairs.append(None)
                continue
            both = first + int(np.nanargmax(total)), first + int(np.nanargmin(total))
            texts = tuple(answers[at].text for at in both)
            rows = tuple(Tokens(case.prompt, completions[at].ids) for at in both)
            if spec_of(self._experiment).is_reward_model:
                rows = tuple(self._to_score(case, text) for text in texts)
            pairs.append(Case(replace(case.example, completions=texts), case.prompt, rows))
        return pairs

    def _to_score(self, case: Case, completion: str) -> Tokens:
        """For a reward model. Encoded again, a sampled text may have a few more tokens."""
        tokenizer, limit = self._dataset.tokenizer, self._dataset.encoder.limit
        ids = tokenizer.to_score(case.example.prompt, completion).prompt
        if len(ids) > limit:
            self.notices["cut pair"] = (
                f"{case.example.place}: with its completion this is {len(ids):,} tokens long. The "
                f"reward model learns from the last {limit:,} of such a text."
            )
        return Tokens(tokenizer.shortened(ids, limit))

    @functools.cached_property
    def _start(self) -> ModelCall:
        place = placement_in_trial(self._experiment)
        return run_here(open_model(self._dataset.tokenizer, "generator", *place))


def figures_of(answers: Sequence[Answer]) -> dict[str, float]:
    pairs = [list(itertools.pairwise(answer.ids)) for answer in answers]
    distinct, count = {pair for own in pairs for pair in own}, sum(map(len, pairs))
    episodes = episodes_in(answers)
    return {
        "length": float(np.mean([len(answer.ids) for answer in answers])),
        "unfinished": float(np.mean([not answer.is_finished for answer in answers])),
        "diversity": len(distinct) / count if count else 0.0,
        "repetition": float(np.mean([1 - len(set(own)) / len(own) if own else 0 for own in pairs])),
    } | (episode_batches.figures_of_episodes(episodes) if episodes else {})


def episodes_in(answers: Sequence[Answer]) -> list[Episode]:
    return [answer.episode for answer in answers if answer.episode is not None]


def texts_of(answer: Answer) -> tuple[str, str]:
    """The prompt and the completion, for people to read."""
    if (episode := answer.episode) is None:
        return as_plain_text(answer.example.prompt), answer.text
    conversation, opening = episode.conversation, episode.opening
    return episode_batches.as_text(conversation[:opening]), episode_batches.as_text(
        conversation[opening:]
    )


def samples_of(answers: Sequence[Answer], rewarded: Rewarded, count: int) -> list[dict[str, Any]]:
    """Some that are evenly spread over a batch, with each of their rewards."""
    rewards = {"reward": rewarded.total} | {f"reward/{k}": v for k, v in rewarded.parts.items()}
    return [
        _sample_of(answers[at]) | {name: numbers_of(values)[at] for name, values in rewards.items()}
        for at in range(0, len(answers), max(len(answers) // count, 1))[:count]
    ]


def _sample_of(answer: Answer) -> dict[str, Any]:
    """An episode's `messages` are JSON text, from which the journal removes secrets."""
    prompt, completion = map(shown, texts_of(answer))
    sample = {"prompt": prompt, "completion": completion, "finished": answer.is_finished}
    if (episode := answer.episode) is None:
        return sample
    messages = [
        each | {"content": shown(each["content"])} for each in episode.conversation.messages
    ]
    return sample | {"messages": json.dumps(messages, ensure_ascii=False, default=str)}


def shown(text: str) -> str:
    return f"{text[:_MOST_SHOWN_CHARACTERS]} [...]" if len(text) > _MOST_SHOWN_CHARACTERS else text


def numbers_of(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]


def hacking_warning(before: dict[str, float], after: dict[str, float]) -> str | None:
    """For a reward that has risen, given the figures of the starting model and of the policy."""
    signs = []
    if after["length"] > max(2 * before["length"], before["length"] + 8):
        signs.append(
            f"completions grew from {before['length']:.0f} to {after['length']:.0f} tokens"
        )
    if after["repetition"] > before["repetition"] + 0.2:
        shares = f"{before['repetition']:.0%} to {after['repetition']:.0%}"
        signs.append(f"repeated token pairs went from {shares}")
    if after.get("kl", 0) > max(20, 0.5 * after["length"]):
        signs.append(f"the KL to the starting model reached {after['kl']:.0f} nats a completion")
    if not signs:
        return None
    return (
        f"This may be reward hacking: the reward rose while {' and '.join(signs)}. Read the "
        "completions in the report, and then fix the reward or stay closer to the starting model."
    )
