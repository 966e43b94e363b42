"""An experiment's examples as tokens, split by prompt into those that train, choose and report."""

import functools
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from rollyard.config.places import local_path
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.data.texts import Example, read_examples
from rollyard.nn.language.packing import Ids, Tokens
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.tasks.language.models import starting_model
from rollyard.tasks.language.spec import REWARD, params_of, spec_of

# Of the distinct prompts, at most these shares are kept from training.
_FOR_REPORT, _FOR_SELECTION = 0.2, 0.1


@dataclass(frozen=True)
class Split:
    """Each prompt has a rank from 0 to 1, which is a hash of it and the seed.

    A policy keeps its split. So whatever seed it is scored with later, and whatever rows are added
    to the file, a prompt that it was trained on is never taken for a held-out one.
    """

    seed: int
    report_below: float
    selection_below: float
    held_out: str | None  # a digest of the prompts of `evaluation.dataset`

    def rank(self, example: Example) -> float:
        return _rank(self.seed, example.key)


class Case(NamedTuple):
    example: Example
    prompt: Ids  # to generate from. It is empty for a whole text.
    rows: tuple[Tokens, ...]  # one for each of the example's completions


class Dataset:
    """Without a `split`, it makes the one that the experiment's training has."""

    def __init__(self, experiment: Experiment, split: Split | None = None) -> None:
        self._experiment, self._spec = experiment, spec_of(experiment)
        self._params = params_of(experiment)
        self.tokenizer = Tokenizer(starting_model(experiment))
        self.limit = self._params.max_length or self.tokenizer.limit
        self.too_long: dict[str, int] = {}  # tokens by place, among the cases made so far
        self.trained_on = 0  # held-out prompts that `report` has left out for that reason
        self.split = split or self._new_split()

    @functools.cached_property
    def examples(self) -> list[Example]:
        assert self._experiment.dataset is not None
        return self._read("dataset", self._experiment.dataset)

    @functools.cached_property
    def held_out(self) -> list[Example]:
        """Those of `evaluation.dataset`."""
        file = self._experiment.evaluation.dataset
        return [] if file is None else self._read("evaluation.dataset", file)

    @functools.cached_property
    def overlap(self) -> list[Example]:
        """The examples whose prompts are also in `evaluation.dataset`. Nothing trains on them."""
        keys = {example.key for example in self.held_out}
        return [example for example in self.examples if example.key in keys]

    @functools.cached_property
    def training(self) -> list[Case]:
        split = self.split
        chosen = [each for each in self._usable if split.rank(each) >= split.selection_below]
        return self._cases(chosen, "training", least=1)

    @functools.cached_property
    def selection(self) -> list[Case]:
        split = self.split
        chosen = [
            each
            for each in self._usable
            if split.report_below <= split.rank(each) < split.selection_below
        ]
        return self._cases(chosen, "periodic evaluation", least=1)

    @functools.cached_property
    def report(self) -> list[Case]:
        split, chosen = self.split, self.held_out
        if not chosen:
            chosen = [each for each in self.examples if split.rank(each) < split.report_below]
        elif split.held_out != _digest(chosen):  # another file than the run had
            used = {each.key for each in self.overlap if split.rank(each) >= split.report_below}
            chosen, self.trained_on = [each for each in chosen if each.key not in used], len(used)
        # In the same order for every seed, so that all are scored on the same part of one file.
        keys = sorted({each.key for each in chosen}, key=functools.partial(_rank, -1))
        order = {key: at for at, key in enumerate(keys[: self._experiment.evaluation.episodes])}
        chosen = sorted((each for each in chosen if each.key in order), key=lambda e: order[e.key])
        return self._cases(chosen, "the score", least=2)

    @property
    def makes_pairs(self) -> bool:
        """Whether the reward has to make the pairs, from completions of the starting model."""
        return self._spec.form == "pairs" and not self.examples[0].completions

    @property
    def is_model_labelled(self) -> bool:
        """Whether a judge gives the score, or any model makes the pairs that it is on."""
        rewards = self._experiment.reward
        has_judge = any(reward.judge and reward.weight for reward in rewards)
        if self._spec.measure == REWARD:
            return has_judge
        has_model = any(reward.model_name and reward.weight for reward in rewards)
        return has_model and not (self.held_out or self.examples)[0].completions

    def _read(self, key: str, file: str) -> list[Example]:
        form = self._spec.form
        if key != "dataset" and self._spec.measure == REWARD:
            form = "prompts"
        try:
            return read_examples(local_path(file), form, can_label=bool(self._experiment.reward))
        except InputError as error:
            raise InputError(f"{key}: {error}") from None

    @functools.cached_property
    def _usable(self) -> list[Example]:
        shared = {example.key for example in self.overlap}
        return [example for example in self.examples if example.key not in shared]

    def _new_split(self) -> Split:
        seed, settings = self._experiment.seed, self._experiment.evaluation
        ranks = sorted(_rank(seed, key) for key in {example.key for example in self._usable})
        selection = min(settings.periodic_episodes, max(int(_FOR_SELECTION * len(ranks)), 1))
        report = min(settings.episodes, max(int(_FOR_REPORT * len(ranks)), 2))
        if self.held_out:
            report = 0
        if len(ranks) <= report + selection:
            others = " that evaluation.dataset lacks" if self.overlap else ""
            raise InputError(
                f"dataset: it has {len(ranks)} distinct prompts{others}, and at least "
                f"{report + selection + 1} are needed, since some are held out. Add more."
            )
        held_out = _digest(self.held_out) if self.held_out else None
        return Split(seed, ranks[report] if report else 0.0, ranks[report + selection], held_out)

    def _cases(self, examples: list[Example], use: str, least: int) -> list[Case]:
        cases = []
        for example in examples:
            try:
                if (case := self._fitted(self._encoded(example))) is not None:
                    cases.append(case)
            except InputError as error:
                raise InputError(f"{example.place}: {error}") from None
        if (count := len({case.example.key for case in cases})) < least:
            left_out = " The others are too long." if len(cases) < len(examples) else ""
            if self.trained_on:
                left_out += " The others were trained on."
            raise InputError(
                f"dataset: {use} needs {least} or more distinct prompts, and has {count}."
                f"{left_out} Add rows to the dataset or to evaluation.dataset."
            )
        return cases

    def _encoded(self, example: Example) -> Case:
        tokenizer, prompt = self.tokenizer, example.prompt
        if self._spec.is_reward_model and example.completions:
            rows = [tokenizer.to_score(prompt, each) for each in example.completions]
            return Case(example, (), tuple(rows))
        rows = [
            tokenizer.with_completion(prompt, each, example.learns_prompt)
            for each in example.completions
        ]
        # The probabilities of a pair are compared, so both must be of the same span.
        start = min((len(row.prompt) for row in rows), default=0)
        rows = [_split_at(start, row) for row in rows]
        return Case(example, tokenizer.prompt(prompt) if prompt else (), tuple(rows))

    def _fitted(self, case: Case) -> Case | None:
        """A cut shortens the prompt first, and always leaves some of the completion."""
        params, limit, tokenizer = self._params, self.limit, self.tokenizer
        is_sampled = self._spec.measure == REWARD or not case.rows
        rows = case.rows
        if case.example.learns_prompt and case.prompt:  # what must stay is the last message
            rows = tuple(_split_at(len(case.prompt), row) for row in rows)
        sizes = [(len(row.prompt), len(row.completion)) for row in rows]
        if is_sampled:
            sizes.append((len(case.prompt), params.max_new_tokens))
        combined = max if tokenizer.is_encoder_decoder else sum
        if (length := max(map(combined, sizes))) <= limit:
            return case
        self.too_long[case.example.place] = length
        if params.too_long == "skip":
            return None
        if params.too_long == "refuse":
            new = ", with params.max_new_tokens" if is_sampled else ""
            raise InputError(
                f"this is {length:,} tokens long{new}, and the limit is {limit:,}. Shorten it, or "
                "set params.too_long to skip or to cut."
            )
        for_prompt = for_completion = limit
        if not tokenizer.is_encoder_decoder:
            prompt, completion = (max(column) for column in zip(*sizes, strict=True))
            for_prompt = max(limit - completion, min(prompt, limit // 2))
            if is_sampled:
                for_prompt = min(for_prompt, limit - params.max_new_tokens)
            for_completion = limit - for_prompt
        rows = tuple(
            Tokens(tokenizer.shortened(row.prompt, for_prompt), row.completion[:for_completion])
            for row in rows
        )
        if case.example.learns_prompt:
            rows = tuple(_split_at(1, row) for row in rows)
        return Case(case.example, tokenizer.shortened(case.prompt, for_prompt), rows)


def _split_at(start: int, row: Tokens) -> Tokens:
    ids = row.prompt + row.completion
    return Tokens(ids[:start], ids[start:])


def _rank(seed: int, key: str) -> float:
    return int.from_bytes(hashlib.sha256(f"{seed} {key}".encode()).digest()[:6]) / 2**48


def _digest(examples: list[Example]) -> str:
    keys = sorted({example.key for example in examples})
    return hashlib.sha256("\n".join(keys).encode()).hexdigest()[:16]
