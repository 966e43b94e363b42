"""Reward functions for the tiny models. Importing them imports nothing heavy."""

import asyncio

import numpy as np

LOOPS = set()  # the event loops that the async reward has run in


def says_good(completions, **columns):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [text.count(" good") / 4 for text in texts]


def is_long(completion_ids, **columns):
    return [float(len(ids)) for ids in completion_ids]


def nothing(completions):
    return [0.0] * len(completions)


def by_ids(completion_ids):
    """Hardly two completions tie."""
    return [sum(ids) / 100 for ids in completion_ids]


async def as_trl_calls_it(
    prompts, completions, completion_ids, answer, trainer_state, log_metric, **_
):
    assert (prompts[0], completions[1]) == (
        [{"role": "user", "content": "Hi"}],
        [{"role": "assistant", "content": " bad"}],
    )
    assert (completion_ids[0], answer) == ([9, 0], ["bad", "bad"])
    LOOPS.add(asyncio.get_running_loop())
    log_metric("update", trainer_state.global_step)
    return [None, np.float32(3)]
