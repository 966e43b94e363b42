"""Rewards that a model gives: a reward model, a classifier, or a judge with written principles."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.special
import torch

from rollyard.config.rewards import Reward
from rollyard.core.conversation import Conversation, Text, as_plain_text
from rollyard.core.errors import InputError, did_you_mean
from rollyard.nn.language.loading import Purpose
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Ids, Tokens
from rollyard.nn.language.template import CLOSE_THINKING, OPEN_THINKING
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.tasks.language.models import source_of
from rollyard.tasks.language.reward_function import Answer, Remarks

QUESTION = (
    "Prompt: {prompt}\nResponse: {completion}\n\nPrinciple: {principle}\n"
    "Does the response follow this principle? Answer yes or no."
)
_LEAST_PROBABILITY = 1e-3  # of yes and no together. Below that, their ratio says nothing.


class ModelReward(abc.ABC):
    purpose: Purpose = "trained scorer"

    def __init__(
        self,
        reward: Reward,
        trust_remote_code: bool,
        device: torch.device,
        is_mixed_precision: bool,
    ) -> None:
        self._reward = reward
        self._tokenizer = Tokenizer(source_of(reward, trust_remote_code))
        self._model = open_model(self._tokenizer, self.purpose, device, is_mixed_precision)
        self.weights = sum(each.numel() for each in self._model.module.parameters())

    @abc.abstractmethod
    def __call__(self, answers: Sequence[Answer], remarks: Remarks) -> list[float]: ...

    def _fitted(self, ids: Ids, remarks: Remarks) -> Ids:
        """A sampled text may be of any length, and an error would end the run."""
        name, limit = self._reward.model_name, self._tokenizer.limit
        if len(ids) > limit:
            remarks.notices[f"cut for {name}"] = (
                f"reward: {name} reads at most {limit:,} tokens, and was given {len(ids):,}. It "
                "sees only the end of so long a text."
            )
        return self._tokenizer.shortened(ids, limit)

    def _logits(self, texts: Sequence[tuple[Text, str]], remarks: Remarks) -> np.ndarray:
        rows = [Tokens(self._fitted(self._tokenizer.to_score(*t).prompt, remarks)) for t in texts]
        return np.array(self._model.scores(rows), np.float64)


class RewardModel(ModelReward):
    def __init__(self, reward: Reward, *placement: Any) -> None:
        super().__init__(reward, *placement)
        if len(labels := self._tokenizer.config.id2label) > 1:
            raise InputError(
                f"reward: {reward.model} has the labels {', '.join(labels.values()):.200}. Say "
                f"which one is good: `reward: {{classifier: {reward.model}, label: LABEL}}`."
            )

    def __call__(self, answers: Sequence[Answer], remarks: Remarks) -> list[float]:
        return list(self._logits([(a.example.prompt, a.text) for a in answers], remarks)[:, 0])


class Classifier(ModelReward):
    """The reward is the probability of a named label. The first one is often the bad one."""

    def __init__(self, reward: Reward, *placement: Any) -> None:
        super().__init__(reward, *placement)
        labels = {name.casefold(): at for at, name in self._tokenizer.config.id2label.items()}
        if (wanted := (reward.label or "").casefold()) not in labels:
            names = list(self._tokenizer.config.id2label.values())
            raise InputError(
                f"reward: set label to the one that {reward.classifier} is to reward, out of "
                f"{', '.join(names):.200}.{did_you_mean(reward.label or '', names)}"
            )
        self._index = int(labels[wanted])

    def __call__(self, answers: Sequence[Answer], remarks: Remarks) -> list[float]:
        logits = self._logits([(self._before(each), each.text) for each in answers], remarks)
        is_multi_label = self._tokenizer.config.problem_type == "multi_label_classification"
        if is_multi_label or logits.shape[1] == 1:
            return list(scipy.special.expit(logits[:, self._index]))
        return list(scipy.special.softmax(logits, axis=1)[:, self._index])

    def _before(self, answer: Answer) -> str:
        if not self._reward.with_prompt:
            return ""
        prompt = answer.example.prompt
        return prompt if isinstance(prompt, str) else f"{as_plain_text(prompt)}\n"


class Judge(ModelReward):
    """The reward is the probability of yes against no, averaged over the principles.

    The judge writes nothing, so there is no verdict to parse and none that can be missing.
    """

    purpose = "generator"

    def __call__(self, answers: Sequence[Answer], remarks: Remarks) -> list[float]:
        questions = [
            self._fitted(self._question(self._text(answer, principle), self._opening), remarks)
            for answer in answers
            for principle in self._reward.principles
        ]
        yes, no = self._log_probs_of_yes_and_no(questions)
        return list(scipy.special.expit(yes - no).reshape(len(answers), -1).mean(1))

    @functools.cached_property
    def _opening(self) -> str:
        """What comes before the verdict: nothing, or the end of a thinking model's thoughts."""
        principle = self._reward.principles[0]
        text = QUESTION.format(prompt="Say hello.", completion="Hello.", principle=principle)
        openings, tokenizer = [""], self._tokenizer
        if tokenizer.inner.chat_template:
            known = f"{tokenizer.inner.chat_template} {tokenizer.inner.get_added_vocab()}"
            is_open = self._rendered(text).rstrip().endswith(OPEN_THINKING)
            closed = f"\n{CLOSE_THINKING}\n\n"
            if is_open:
                openings = [closed]
            elif CLOSE_THINKING in known:
                openings.append(f"{OPEN_THINKING}\n{closed}")
        whole = (self._question(text, opening) for opening in openings)
        questions = [tokenizer.shortened(question, tokenizer.limit) for question in whole]
        probabilities = np.exp(np.logaddexp(*self._log_probs_of_yes_and_no(questions)))
        if probabilities.max() < _LEAST_PROBABILITY:
            raise InputError(
                f"reward: {self._reward.judge} begins its answer with yes or no with a probability "
                f"of only {probabilities.max():.1g}. Choose a judge that answers at once."
            )
        return openings[probabilities.argmax()]

    def _log_probs_of_yes_and_no(self, questions: list[Ids]) -> list[np.ndarray]:
        yes, no = self._first_tokens("yes"), self._first_tokens("no")
        rows = [Tokens(question, (token,)) for question in questions for token in (*yes, *no)]
        log_probs = np.array(self._model.log_probs(rows), np.float64).reshape(len(questions), -1)
        parts = np.split(log_probs, [len(yes)], axis=1)
        return [scipy.special.logsumexp(part, axis=1) for part in parts]

    def _text(self, answer: Answer, principle: str) -> str:
        completion = answer.text.strip()
        for marker in self._tokenizer.inner.all_special_tokens:  # it must not end the judge's turn
            completion = completion.replace(marker, " ")
        prompt = as_plain_text(answer.example.prompt)
        return QUESTION.format(prompt=prompt, completion=completion, principle=principle)

    def _question(self, text: str, opening: str) -> Ids:
        if self._tokenizer.inner.chat_template:
            return self._tokenizer.encode_rendered(self._rendered(text) + opening)
        return self._tokenizer.prompt(f"{text}\nAnswer:")

    def _rendered(self, text: str) -> str:
        asked = replace(
            Conversation.of_turn("user", text), template_kwargs={"enable_thinking": False}
        )
        return self._tokenizer.template.context(asked)

    def _first_tokens(self, word: str) -> list[int]:
        inner = self._tokenizer.inner
        spellings = [space + each for each in (word, word.title()) for space in ("", " ")]
        firsts = {inner.encode(each, add_special_tokens=False)[0] for each in spellings}
        if not (tokens := sorted(t for t in firsts if inner.decode([t]).strip().lower() == word)):
            raise InputError(
                f"reward: {self._reward.judge} has no token for {word!r}. Choose another judge."
            )
        return tokens
