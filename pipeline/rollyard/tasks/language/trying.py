"""Trying an env and its tools without the model, before a run starts."""

from collections.abc import Sequence

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.data.language.layouts import Example
from rollyard.nn.language.sampling import Completion, Request
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.seeds import Episodes
from rollyard.tasks.language import episode_batches
from rollyard.tasks.language.agents.play import play_with
from rollyard.tasks.language.reward_function import Answer


def tried_episodes(
    experiment: Experiment, tokenizer: Tokenizer, examples: Sequence[Example], reply: str
) -> list[Answer]:
    """Two episodes of one turn for each example, with the same seed and a fixed reply."""
    if tokenizer.is_encoder_decoder or not tokenizer.inner.chat_template:
        raise InputError(
            f"model: an env and tools need a chat model, and {tokenizer.source.name} is none. "
            "Name one, or give a causal model a chat_template."
        )
    ids = tokenizer.encode_rendered(reply)

    def generate(requests: list[Request]) -> list[Completion]:
        return [Completion(ids, np.zeros(len(ids), np.float32), True) for _ in requests]

    twice = [example for example in examples for _ in range(2)]
    starts = episode_batches.starts_of(experiment, twice, Episodes.TRAINING, group_size=2)
    rules = episode_batches.rules_of(experiment, Episodes.TRAINING)._replace(max_turns=1)
    episodes = play_with(generate, tokenizer, starts, rules)
    if not any(episode.turns for episode in episodes):
        raise InputError(
            f"env: its first message leaves no room for a reply within "
            f"{rules.max_length or tokenizer.limit:,} tokens. Shorten it, or allow more."
        )
    return list(map(episode_batches.answer_of, twice, episodes))
