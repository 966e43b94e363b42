"""From prompts and completions to the tokens that a model learns from, and back."""

from collections.abc import Sequence
from typing import Any

import jinja2

from rollyard.core.errors import InputError
from rollyard.core.texts import Text, of_one_kind, shared_length
from rollyard.nn.language.loading import Source, load_config, load_tokenizer
from rollyard.nn.language.packing import Ids, Tokens

_UNLIMITED = 10**9
_CONTEXT = 4  # tokens


class Tokenizer:
    """Only a conversation gets the chat template. Plain text stays as it is."""

    def __init__(self, source: Source) -> None:
        self.source, self.config = source, load_config(source)
        self.inner = inner = load_tokenizer(source)
        self.is_encoder_decoder = bool(self.config.is_encoder_decoder)
        text_config = self.config.get_text_config()
        limits = getattr(text_config, "max_position_embeddings", None), inner.model_max_length
        known = [limit for limit in limits if limit and 0 < limit < _UNLIMITED]
        # RoBERTa's table of positions is two longer than its longest text.
        is_nearly_equal = len(known) == 2 and 0 < known[0] - known[1] <= 2
        self.limit: int = min(known) if is_nearly_equal else next(iter(known), _UNLIMITED)
        pads = getattr(text_config, "pad_token_id", None), inner.pad_token_id, inner.eos_token_id
        self.pad: int = next((pad for pad in pads if pad is not None and pad >= 0), 0)
        self._end: Ids = () if inner.eos_token_id is None else (inner.eos_token_id,)
        self._start: Ids = self._end if inner.bos_token_id is None else (inner.bos_token_id,)

    def prompt(self, prompt: Text) -> Ids:
        """The tokens that the model continues."""
        if isinstance(prompt, list):
            return self._of_chat(prompt, is_open=True)
        ids = self._encode(prompt)
        is_closed = ids[-1:] == self._end and not prompt.endswith(self.inner.eos_token or "")
        if is_closed and len(ids) > 1 and not self.is_encoder_decoder:
            ids = ids[:-1]  # a tokenizer may close every text, and this one goes on
        return ids or self._start

    def with_completion(
        self, prompt: Text, completion: Text, learns_prompt: bool = False
    ) -> Tokens:
        """A completion ends in the end token, or the model would never learn to stop."""
        if self.is_encoder_decoder:
            if not (prompt and isinstance(completion, str)):
                raise InputError(
                    "an encoder-decoder model needs a prompt and a completion, in plain text."
                )
            target = tuple(self.inner(text_target=completion, verbose=False)["input_ids"])
            return Tokens(self.prompt(prompt), self._ended(target))
        if isinstance(completion, str):
            assert isinstance(prompt, str)
            ids = self._ended(self._encode(prompt + completion))
        else:
            ids = self._of_chat([*prompt, *completion])
            # A base model's template may close a turn with a token that does not stop it.
            if not set(self._end) <= set(ids[len(self.prompt(prompt)) :]):
                ids += self._end
        if not (prompt or learns_prompt) and ids[:1] != self._start:
            ids = self._start + ids
        # Tokens can merge across the boundary, so the two are encoded together, and the completion
        # starts where that differs from the prompt alone.
        start = 1 if learns_prompt else shared_length(self.prompt(prompt), ids)
        start = max(min(start, len(ids) - 1), 1)
        return Tokens(ids[:start], ids[start:])

    def to_score(self, prompt: Text, completion: Text) -> Tokens:
        """What a reward model reads. It is what the tokenizer gives anyone for the joined text."""
        prompt, completion = of_one_kind(prompt, completion)
        if isinstance(prompt, str) and isinstance(completion, str):
            return Tokens(self._encode(prompt + completion) or self._start)
        return Tokens(self._of_chat([*prompt, *completion]))

    def shortened(self, prompt: Ids, length: int) -> Ids:
        """Its end, which says what is asked for, after any token that marks the start."""
        if len(prompt) <= length:
            return prompt
        marks = int(length > 1 and prompt[0] in self.inner.all_special_ids)
        return prompt[:marks] + prompt[len(prompt) - length + marks :]

    def room_after(self, prompt: Ids) -> int:
        """How many tokens the model can generate."""
        return self.limit if self.is_encoder_decoder else self.limit - len(prompt)

    def text_of(self, ids: Sequence[int], after: Ids = (), with_special: bool = False) -> str:
        """On its own, the first token of a completion may lose the space that it starts with."""
        context = [] if self.is_encoder_decoder else list(after[-_CONTEXT:])
        settings = {"skip_special_tokens": not with_special, "clean_up_tokenization_spaces": False}
        before, both = (self.inner.decode(each, **settings) for each in (context, [*context, *ids]))
        if both.startswith(before):
            return str(both[len(before) :])
        return str(self.inner.decode(list(ids), **settings))

    def _encode(self, text: str, add_special_tokens: bool = True) -> Ids:
        encoded = self.inner(text, add_special_tokens=add_special_tokens, verbose=False)
        return tuple(encoded["input_ids"])

    def _ended(self, ids: Ids) -> Ids:
        return ids if ids[-1:] == self._end else ids + self._end

    def _of_chat(self, messages: list[dict[str, Any]], is_open: bool = False) -> Ids:
        """An open conversation ends with the assistant about to speak, or still speaking."""
        if not self.inner.chat_template:
            raise InputError(
                f"this is a conversation, and {self.source.name} has no chat template. Use plain "
                "text, or a chat model."
            )
        is_speaking = is_open and messages[-1]["role"] == "assistant"
        try:
            text = self.inner.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=is_open and not is_speaking,
                continue_final_message=is_speaking,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template refuses this: {error}") from None
        return self._encode(text, add_special_tokens=False)
