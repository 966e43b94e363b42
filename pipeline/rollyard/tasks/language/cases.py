"""An example as the tokens that a model learns from or continues, within the limit on length."""

from dataclasses import replace
from typing import NamedTuple

from rollyard.config.schema import Experiment
from rollyard.core.conversation import Conversation, Text
from rollyard.core.errors import InputError, errors_about
from rollyard.data.language.layouts import Example
from rollyard.nn.language.packing import Ids, Tokens
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.tasks.language.models import tools_of
from rollyard.tasks.language.spec import REWARD, params_of, spec_of


class Case(NamedTuple):
    """`rows` has one for each of the example's completions.

    For `sft` it has several where the chat template rewrites earlier turns.
    """

    example: Example
    prompt: Ids  # to generate from. It is empty for a whole text.
    rows: tuple[Tokens, ...]


class Encoder:
    """`too_long` has the tokens by place of the examples so far that were cut or left out."""

    def __init__(self, experiment: Experiment, tokenizer: Tokenizer) -> None:
        self._spec, self._params = spec_of(experiment), params_of(experiment)
        self._loss_on = dict(self._params).get("loss_on", "assistant")
        self._tokenizer, self._tools = tokenizer, tools_of(experiment)
        self._is_for_an_env = experiment.env is not None
        self.limit = self._params.max_length or tokenizer.limit
        self.if_too_long: str = self._params.too_long
        self.too_long: dict[str, int] = {}

    def __call__(self, example: Example) -> Case | None:
        """None for an example that is too long, and left out."""
        if self._is_for_an_env:  # which decides what the model reads
            return Case(example, (), ())
        if self._tools and isinstance(prompt := example.prompt, Conversation) and not prompt.tools:
            example = replace(example, prompt=replace(prompt, tools=self._tools))
        with errors_about(example.place):
            return self._fitted(self._encoded(example))

    def _encoded(self, example: Example) -> Case:
        tokenizer, prompt = self._tokenizer, example.prompt
        if self._spec.is_reward_model and example.completions:
            rows = [tokenizer.to_score(prompt, each) for each in example.completions]
            return Case(example, (), tuple(rows))
        if self._spec.form == "demonstrations":
            rows = self._demonstration(example)
        else:
            prompt = prompt.as_context() if isinstance(prompt, Conversation) else prompt
            rows = [self._one_row(prompt, each) for each in example.completions]
        if len(example.completions) == 2:
            # The probabilities of a pair are compared, so both must begin at the same token.
            start = min(len(row.prompt) for row in rows)
            rows = [_from(start, row) for row in rows]
        return Case(example, tokenizer.prompt(prompt) if prompt else (), tuple(rows))

    def _demonstration(self, example: Example) -> list[Tokens]:
        prompt, (completion,), loss_on = example.prompt, example.completions, self._loss_on
        is_all_there_is = example.is_whole and (loss_on == "completion" or isinstance(prompt, str))
        if loss_on == "all" or is_all_there_is:
            return [self._tokenizer.every_token(prompt, completion)]
        if loss_on == "last" and isinstance(prompt, Conversation):
            assert isinstance(completion, Conversation)
            last = max(at for at, is_learned in enumerate(completion.learned) if is_learned)
            prompt, completion = (prompt + completion[:last]).as_context(), completion[last:]
        return self._tokenizer.with_completion(prompt, completion)

    def _one_row(self, prompt: Text, completion: Text) -> Tokens:
        row, *others = self._tokenizer.with_completion(prompt, completion)
        if others:
            raise InputError(
                f"a completion has several turns, and the chat template writes a turn otherwise "
                f"once another follows. {self._spec.name} needs one sequence: keep one turn, or "
                "set a chat_template that only appends."
            )
        return row

    def _fitted(self, case: Case) -> Case | None:
        """A cut shortens the prompt first, and always leaves some of the last turn."""
        params, limit, tokenizer = self._params, self.limit, self._tokenizer
        is_sampled = self._spec.measure == REWARD or not case.rows
        starts = [_start_of_last_turn(case, row) for row in case.rows]
        lengths = [len(row.prompt) + len(row.completion) for row in case.rows]
        sizes = [(start, length - start) for start, length in zip(starts, lengths, strict=True)]
        if is_sampled:
            sizes.append((len(case.prompt), params.max_new_tokens))
            lengths.append(len(case.prompt) + 1)
        combined = max if tokenizer.is_encoder_decoder else sum
        length, reason = max(map(combined, sizes)), ""
        is_computed_together = is_sampled or len(case.example.completions) == 2
        if is_computed_together and min(lengths) <= tokenizer.rescaled_above < length <= limit:
            limit, reason = tokenizer.rescaled_above, ", past which the model rescales positions"
        if length <= limit:
            return case
        self.too_long[case.example.place] = length
        if self.if_too_long == "skip":
            return None
        if self.if_too_long == "refuse":
            new = ", with params.max_new_tokens" if is_sampled else ""
            raise InputError(
                f"this is {length:,} tokens long{new}, and the limit is {limit:,}{reason}. Shorten "
                "it, or set params.too_long to skip or to cut."
            )
        for_prompt = for_completion = limit
        if not tokenizer.is_encoder_decoder:
            prompt, completion = (max(column) for column in zip(*sizes, strict=True))
            for_prompt = max(limit - completion, min(prompt, limit // 2))
            if is_sampled:
                for_prompt = min(for_prompt, limit - params.max_new_tokens)
            for_completion = limit - for_prompt
        each = zip(case.rows, starts, strict=True)
        rows = tuple(self._cut(row, start, for_prompt, for_completion) for row, start in each)
        return Case(case.example, tokenizer.shortened(case.prompt, for_prompt), rows)

    def _cut(self, row: Tokens, start: int, for_prompt: int, for_completion: int) -> Tokens:
        ids, flags, end = row.prompt + row.completion, row.flags, start + for_completion
        before = self._tokenizer.shortened(ids[:start], for_prompt)
        if not row.completion:
            return Tokens(before)
        return Tokens.masked(before + ids[start:end], flags[start - len(before) : end])


def _from(start: int, row: Tokens) -> Tokens:
    flags = row.flags
    flags[start : len(row.prompt)] = [True] * (len(row.prompt) - start)
    return Tokens.masked(row.prompt + row.completion, flags)


def _start_of_last_turn(case: Case, row: Tokens) -> int:
    if row.loss_mask is not None:
        return len(row.prompt) + len(row.loss_mask) - row.loss_mask[::-1].index(False)
    has_loss_on_prompt = len(row.prompt) == 1 < len(case.prompt) < len(row.completion) + 1
    return len(case.prompt) if has_loss_on_prompt else len(row.prompt)
