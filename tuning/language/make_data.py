"""Writes the data of these examples from templates: python tuning/language/make_data.py

The held-out reviews are of other things, and praise or blame them in other words. So a model cannot
score on them by remembering a word.
"""

import itertools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple


class Words(NamedTuple):
    things: str
    good: str
    bad: str


TRAINING = Words(
    "film book meal hotel album show game trip phone play concert museum novel course flight cafe "
    "camera laptop lecture party service movie series song dinner room tour app sequel festival",
    "great wonderful excellent lovely brilliant superb charming enjoyable beautiful perfect "
    "amazing impressive good fun pleasant",
    "bad terrible awful boring dull poor horrible annoying ugly useless weak painful stupid "
    "unpleasant messy",
)
HELD_OUT = Words(
    "restaurant documentary podcast exhibition breakfast workshop holiday printer musical comedy "
    "bicycle opera ending bakery cruise story soundtrack picnic garden keyboard",
    "fantastic delightful terrific outstanding marvelous splendid fabulous magnificent",
    "dreadful tedious lousy disappointing pathetic miserable mediocre atrocious",
)
OPENINGS = [
    "The {} was",
    "I thought the {} was",
    "Honestly, this {} is",
    "Last night's {} was",
    "My friend said that the {} was",
    "In the end, the {} was",
    "Everyone agreed that the {} was",
    "To me, that {} seemed",
    "Looking back, our {} was",
    "Their new {} is",
]
ENDINGS = [
    " {}.",
    " really {}.",
    " {} and {}.",
    " {} from start to finish.",
    " quite {}, and also {}.",
    " simply {}.",
]


def prompts(words: Words) -> list[str]:
    each = itertools.product(words.things.split(), OPENINGS)
    return [opening.format(thing) for thing, opening in each]


def verdict(rng: random.Random, adjectives: str) -> str:
    return rng.choice(ENDINGS).format(*rng.sample(adjectives.split(), 2))


def pairs(rng: random.Random, words: Words) -> list[dict[str, Any]]:
    return [
        {"prompt": prompt, "chosen": verdict(rng, words.good), "rejected": verdict(rng, words.bad)}
        for prompt in prompts(words)
    ]


def demonstrations(rng: random.Random, words: Words) -> list[dict[str, Any]]:
    """Of either verdict, so that a model learns the form of a review and no opinion."""
    return [
        {"prompt": prompt, "completion": verdict(rng, rng.choice([words.good, words.bad]))}
        for prompt in prompts(words)
    ]


def rewarded(rng: random.Random, words: Words) -> list[dict[str, Any]]:
    """Two in three are unfavourable, so imitating them is not enough."""
    return [
        {"prompt": prompt, "completion": verdict(rng, adjectives), "reward": reward}
        for prompt in prompts(words)
        for adjectives, reward in ((words.good, 1), (words.bad, 0), (words.bad, 0))
    ]


def comparisons(rng: random.Random, count: int) -> list[dict[str, Any]]:
    rows = []
    for both in rng.sample(list(itertools.combinations(range(10, 100), 2)), count):
        question = "Which is larger, {} or {}? Answer with the number only."
        message = {"role": "user", "content": question.format(*rng.sample(both, 2))}
        rows.append({"prompt": [message], "answer": max(both)})
    return rows


def files() -> dict[str, Iterable[dict[str, Any]]]:
    rng = random.Random(0)
    found: dict[str, Iterable[dict[str, Any]]] = {}
    for suffix, words in (("", TRAINING), ("_held_out", HELD_OUT)):
        found[f"prompts{suffix}"] = [{"prompt": prompt} for prompt in prompts(words)]
        found[f"pairs{suffix}"] = pairs(rng, words)
        found[f"reviews{suffix}"] = demonstrations(rng, words)
    return found | {"rewarded": rewarded(rng, TRAINING), "larger": comparisons(rng, 1000)}


if __name__ == "__main__":
    (folder := Path(__file__).with_name("data")).mkdir(exist_ok=True)
    for name, rows in files().items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
