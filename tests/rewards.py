"""Reward functions for the tiny models. Importing them imports nothing heavy."""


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
