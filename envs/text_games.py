"""Three games of two turns, which a language model of 135 million weights can learn.

Each pays 1 for a win, and needs what the env says after the first turn.
"""

import abc
import re
from typing import Any

import numpy as np

COLOURS = "red", "blue", "green", "black"
WORDS = (
    *("apple", "tiger", "river", "candle", "garden", "pencil", "window", "rabbit", "castle"),
    *("lemon", "forest", "button", "island", "mirror", "pillow", "rocket", "silver", "turtle"),
    *("violin", "wallet", "bridge", "carpet", "dragon", "engine", "flower", "guitar", "hammer"),
    *("jacket", "kitten", "ladder", "monkey", "needle", "orange", "pepper", "queen", "robot"),
)

Step = tuple[str, float, bool, bool, dict[str, Any]]


class TwoTurns(abc.ABC):
    """A text env needs no base class and no spaces, but only these two methods."""

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.has_hinted = False
        return self.question(np.random.default_rng(seed)), {}

    def step(self, reply: str) -> Step:
        if not self.has_hinted and (hint := self.hint(reply)) is not None:
            self.has_hinted = True
            return hint, 0.0, False, False, {}
        has_won = self.has_hinted and self.is_right(reply)
        return "", float(has_won), True, False, {"is_success": has_won}

    @abc.abstractmethod
    def question(self, rng: np.random.Generator) -> str: ...

    @abc.abstractmethod
    def hint(self, reply: str) -> str | None:
        """None for a first reply that loses the game."""

    @abc.abstractmethod
    def is_right(self, reply: str) -> bool: ...


class Boxes(TwoTurns):
    """A guess at the word wins once in 36 games."""

    def question(self, rng: np.random.Generator) -> str:
        self.colour, self.word = (each[rng.integers(len(each))] for each in (COLOURS, WORDS))
        return f"The note is in the {self.colour} box. Which box do you open? Name one colour."

    def hint(self, reply: str) -> str | None:
        if _named(reply, COLOURS) != {self.colour}:
            return None
        return f"The note says {self.word}. Which word is on the note?"

    def is_right(self, reply: str) -> bool:
        return _named(reply, WORDS) == {self.word}


class HigherLower(TwoTurns):
    """Ignoring the hint wins a third of the games. After a first guess of 2, all can be won."""

    def question(self, rng: np.random.Generator) -> str:
        self.number = 1 + int(rng.integers(3))
        return "Pick a number from 1 to 3."

    def hint(self, reply: str) -> str | None:
        if (guess := _numbers(reply)[:1]) not in ([1], [2], [3]):
            return None
        side = ("below", "equal to", "above")[1 + np.sign(self.number - guess[0])]
        return f"My number is {side} {guess[0]}. Pick again."

    def is_right(self, reply: str) -> bool:
        return _numbers(reply)[:1] == [self.number]


class Calculator(TwoTurns):
    """The env multiplies what the model writes out, which the model cannot do by itself."""

    def question(self, rng: np.random.Generator) -> str:
        first, second = rng.integers(23, 98, 2).tolist()
        self.product = first * second
        return f"Calculate {first} * {second}. Write it out, and a calculator will answer."

    def hint(self, reply: str) -> str | None:
        if not (factors := re.search(r"(\d{1,9}) *\* *(\d{1,9})", reply, re.ASCII)):
            return None
        return f"The result is {int(factors[1]) * int(factors[2])}. What is the result?"

    def is_right(self, reply: str) -> bool:
        return _numbers(reply)[-1:] == [self.product]


def _named(reply: str, words: tuple[str, ...]) -> set[str]:
    return set(re.findall("[a-z]+", reply.lower())).intersection(words)


def _numbers(reply: str) -> list[int]:
    return list(map(int, re.findall(r"\d{1,9}", reply, re.ASCII)))
