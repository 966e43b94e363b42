"""Which examples are of one conversation, so that a split can keep them on one side.

An example is a sequence of steps: what the user says in each turn, however the turns are marked.
Its group is named by its first step that few other conversations have. So the turns of one chat
and the pairs of one question stay together, while a greeting, an instruction or worked examples
that much of the dataset has join nothing. A whole text without turns has its sentences as steps,
and a pair without a prompt or turns each of its beginnings.

A key is a 64-bit digest of a step, without regard to case and spacing.
"""

import array
import hashlib
import itertools
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollyard.core.conversation import Conversation, as_plain_text
from rollyard.data.language.layouts import Example

# How plain text marks a turn: by the tokens of a chat template, or by the name of who speaks.
_MARK = re.compile(
    r"""(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)(?P<header>\w+)(?:<\|\w+\|>)?
    | (?P<token><[|\uff5c][^<>\s]{1,40}>|\[/?INST\]|<</?SYS>>|</?s>|<bos>|<end_of_turn>)
    | (?:^[\ \t#*]*(?P<name>[A-Z][A-Za-z]*)|\ (?P<inline>USER|ASSISTANT|Human|User|Assistant))\**:
    """,
    re.MULTILINE | re.VERBOSE,
)
_NOT_THE_USER = re.compile(
    r"\W*(assistant|model|gpt|bot|response|system|tool)\W*|\[/INST]|<<SYS>>", re.IGNORECASE
)
_SENTENCE_END = re.compile(r"(?<=[.?!:>])\s+|\n")
_BEGINNING = "\0"  # keeps the beginning of a text apart from a prompt of just those words
_MOST_STEPS, _STEPS_COMPARED = 32, 4
# A step is common if more conversations have it than this share of all, or than this number.
_COMMON_SHARE, _COMMON_NUMBER = 1 / 8, 100


class Groups(NamedTuple):
    keys: np.ndarray
    depths: np.ndarray  # how many common steps come before the one that names each group
    is_opening: np.ndarray  # the whole example is the common beginning of other conversations


class Grouping:
    """Assigns examples to groups. Only their keys are kept, so no example stays in memory."""

    def __init__(self) -> None:
        self._steps, self._lengths = array.array("Q"), array.array("q")
        # The keys of all steps with the rest of the prompt, of all steps, and of all but the last.
        self._wholes = array.array("Q")

    def add(self, example: Example) -> None:
        steps = _steps(example)
        self._steps.extend(own := list(dict.fromkeys(map(_key, steps[:_MOST_STEPS]))))
        self._lengths.append(len(own))
        wholes = example.plain_prompt, " ".join(steps), " ".join(steps[:-1])
        self._wholes.extend(map(_key, wholes))

    def groups(self) -> Groups:
        steps, lengths = np.frombuffer(self._steps, np.uint64), np.array(self._lengths)
        wholes, all_steps, parents = np.frombuffer(self._wholes, np.uint64).reshape(-1, 3).T
        # A conversation counts once, however many of its turns and completions have a row.
        is_continued = np.isin(all_steps, parents)
        counts = np.zeros(len(wholes), bool)
        counts[np.unique(wholes, return_index=True)[1]] = True
        counts &= ~is_continued
        total = counts.sum()
        most = max(min(total * _COMMON_SHARE, max(_COMMON_NUMBER, total / 1000)), 1)
        distinct, frequencies = np.unique(steps[counts.repeat(lengths)], return_counts=True)
        rare = np.flatnonzero(~np.isin(steps, distinct[frequencies > most], kind="sort"))

        starts = lengths.cumsum() - lengths
        first_rare = np.append(rare, len(steps))[rare.searchsorted(starts)]
        depths = np.minimum(first_rare - starts, lengths)
        is_common = depths == lengths
        keys = np.where(is_common, wholes, steps.take(first_rare, mode="clip"))
        return Groups(keys, depths, is_common & is_continued)


def key_to_remember(example: Example) -> int:
    """Another example, of any dataset, is the same if this is among its `possible_keys`.

    A group of beginnings may hold other questions too, so such a pair's is most of its prompt.
    """
    if not is_known_by_words(example):
        return example.key
    beginnings, words = _steps(example), len(as_plain_text(example.prompt).split())
    long_enough = (each for each in beginnings[example.depth :] if len(each.split()) > words / 2)
    return _key(next(long_enough, beginnings[-1]))


def possible_keys(example: Example) -> list[int]:
    """Those under which a model may have met it, in any dataset and layout."""
    steps = _steps(example)[example.depth :]
    if is_known_by_words(example):
        texts = [*steps, *(step.removeprefix(_BEGINNING) for step in steps)]
    else:
        texts = steps[:_STEPS_COMPARED]
        if example.depth == 0:
            texts += _beginnings(steps[0])
        texts += _SENTENCE_END.split(steps[0])[:_STEPS_COMPARED] if steps else []
    return [example.key, *map(_key, texts)]


def without_common_turns(example: Example) -> Example:
    """The turns before the step that names its group are in other groups too, so none is scored."""
    prompt, steps_before = example.prompt, 0
    if isinstance(prompt, str) or not example.depth:
        return example
    learned = list(prompt.learned)
    for at in range(len(prompt)):
        steps_before += len(_said_by_user(prompt[at : at + 1]))
        learned[at] &= steps_before > example.depth
    return replace(example, prompt=replace(prompt, learned=learned))


def is_known_by_words(example: Example) -> bool:
    return example.is_prompt_inferred and not _MARK.search(as_plain_text(example.prompt))


def _steps(example: Example) -> list[str]:
    prompt = example.prompt
    if isinstance(prompt, Conversation):
        return _said_by_user(prompt) or [as_plain_text(prompt)]
    if is_known_by_words(example):
        return _beginnings(prompt + as_plain_text(example.completions[0])) or [""]
    text = example.plain_prompt
    if example.is_whole and not _MARK.search(text):
        return _filled(_SENTENCE_END.split(text))
    return _turns_of_user(text) or [text]


def _said_by_user(conversation: Conversation) -> list[str]:
    asked = (each["content"] for each in conversation.messages if each["role"] == "user")
    return [step for text in asked for step in _turns_of_user(text)]


def _turns_of_user(text: str) -> list[str]:
    """A turn whose mark says nothing of who speaks counts as the user's."""
    turns, start, is_users = [], 0, True
    for mark in _MARK.finditer(text):
        if is_users:
            turns.append(text[start : mark.start()])
        start, is_users = mark.end(), not _NOT_THE_USER.fullmatch(mark[mark.lastgroup or 0])
    return _filled([*turns, text[start:] if is_users else ""])


def _beginnings(text: str) -> list[str]:
    """Word by word at first, and then by sentences, so that they reach past an instruction."""
    words = text.split()
    ends = itertools.accumulate(len(each.split()) for each in _filled(_SENTENCE_END.split(text)))
    counts = sorted({*range(1, min(len(words), _MOST_STEPS // 2) + 1), *ends})[:_MOST_STEPS]
    return [_BEGINNING + " ".join(words[:count]) for count in counts]


def _filled(texts: Iterable[str]) -> list[str]:
    return [text for text in texts if text.strip()]


def _key(text: str) -> int:
    """Held-out prompts are sampled in the order of their keys, so the prefix must never change."""
    digest = hashlib.sha256(f"-1 {' '.join(text.casefold().split())}".encode()).digest()
    return int.from_bytes(digest[:8])
