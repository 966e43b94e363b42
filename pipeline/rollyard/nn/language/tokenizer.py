"""From prompts and completions to the tokens that a model learns from, and back."""

import functools
import re
from collections.abc import Sequence

from rollyard.core.conversation import Conversation, Text, joined, shared_length
from rollyard.core.errors import InputError
from rollyard.nn.language.loading import Source, load_config, load_tokenizer, stop_tokens
from rollyard.nn.language.packing import Ids, Tokens, rows_of_turns
from rollyard.nn.language.template import ChatTemplate

_UNLIMITED = 10**9
_CONTEXT = 4  # tokens


class Tokenizer:
    """Only a conversation gets the chat template. Plain text stays as it is.

    Attributes:
        limit: the most tokens that the model reads.
        rescaled_above: the length above which the model encodes all positions in another way, as
            Phi-3 does. A sequence must lie on one side of it from its prompt to its end.
    """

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
        rope = getattr(text_config, "rope_parameters", None) or {}
        self.rescaled_above: int = _UNLIMITED
        if rope.get("rope_type") == "longrope":
            self.rescaled_above = rope["original_max_position_embeddings"]
        pads = getattr(text_config, "pad_token_id", None), inner.pad_token_id, inner.eos_token_id
        self.pad: int = next((pad for pad in pads if pad is not None and pad >= 0), 0)
        self._end: Ids = () if inner.eos_token_id is None else (inner.eos_token_id,)
        self._start: Ids = self._end if inner.bos_token_id is None else (inner.bos_token_id,)

    @functools.cached_property
    def ends(self) -> set[int]:
        """The tokens at which the model stops."""
        return {*self._end, *stop_tokens(self.source, self.config)}

    @functools.cached_property
    def template(self) -> ChatTemplate:
        ends = [self.inner.decode([token]) for token in self.ends]
        return ChatTemplate(self.inner, list(filter(None, ends)), self.source.name)

    def prompt(self, prompt: Text) -> Ids:
        """The tokens that the model continues."""
        if isinstance(prompt, Conversation):
            return self.encode_rendered(self.template.context(prompt))
        ids = self._encode_plain(prompt)
        is_closed = ids[-1:] == self._end and not prompt.endswith(self.inner.eos_token or "")
        if is_closed and len(ids) > 1 and not self.is_encoder_decoder:
            ids = ids[:-1]  # a tokenizer may close every text, and this one goes on
        return ids or self._start

    def with_completion(self, prompt: Text, completion: Text) -> list[Tokens]:
        """A completion ends in an end token, or the model would never learn to stop.

        A conversation gives one row if its template only ever appends, and otherwise several.
        """
        if self.is_encoder_decoder:
            if not (prompt and isinstance(completion, str)):
                raise InputError(
                    "an encoder-decoder model needs a prompt and a completion, in plain text."
                )
            target = tuple(self.inner(text_target=completion, verbose=False)["input_ids"])
            return [Tokens(self.prompt(prompt), self._ended(target))]
        if isinstance(whole := joined(prompt, completion), Conversation):
            return self._rows_for_turns(whole)
        ids = self._ended(self._encode_plain(whole))
        if not prompt and ids[:1] != self._start:
            ids = self._start + ids
        start = _start_after(self.prompt(prompt), ids)
        return [Tokens(ids[:start], ids[start:])]

    def every_token(self, prompt: Text, completion: Text) -> Tokens:
        """A row in which all tokens but the first carry loss."""
        if self.is_encoder_decoder:
            return self.with_completion(prompt, completion)[0]
        if isinstance(whole := joined(prompt, completion), Conversation):
            ids = self.encode_rendered(self.template.whole(whole))
            # A base model's template may close a turn with a token that does not stop it.
            if not self.ends & set(ids[len(self.prompt(prompt)) :]):
                ids += self._end
        else:
            ids = self._ended(self._encode_plain(whole))
        return Tokens(ids[:1], ids[1:])

    def to_score(self, prompt: Text, completion: Text) -> Tokens:
        """What a reward model reads. It is what the tokenizer gives anyone for the joined text."""
        if isinstance(whole := joined(prompt, completion), Conversation):
            return Tokens(self.encode_rendered(self.template.whole(whole)))
        return Tokens(self._encode_plain(whole) or self._start)

    def encode_rendered(self, text: str) -> Ids:
        """For a text that has all its special tokens."""
        return tuple(self.inner.encode(text, add_special_tokens=False, verbose=False))

    def shortened(self, prompt: Ids, length: int) -> Ids:
        """The prompt's end, which says what is asked for, after any token that marks the start."""
        if len(prompt) <= length:
            return prompt
        marks = int(length > 1 and prompt[0] in self.inner.all_special_ids)
        return prompt[:marks] + prompt[len(prompt) - length + marks :]

    def room_after(self, prompt: Ids) -> int:
        """How many tokens the model can generate."""
        if self.is_encoder_decoder:
            return self.limit
        is_short = len(prompt) < self.rescaled_above
        return min(self.limit, self.rescaled_above if is_short else _UNLIMITED) - len(prompt)

    def text_of(self, ids: Sequence[int], after: Ids = (), with_frame: bool = False) -> str:
        """Without the tokens that frame a text or a turn. A tag such as <answer> stays.

        On its own, the first token of a completion may lose the space that it starts with.
        """
        context = [] if self.is_encoder_decoder else list(after[-_CONTEXT:])
        hidden = set() if with_frame else self._frame
        before, both, alone = (
            [token for token in each if token not in hidden]
            for each in (context, [*context, *ids], ids)
        )
        start, text = (self._decode(each) for each in (before, both))
        return text[len(start) :] if text.startswith(start) else self._decode(alone)

    def as_mere_text(self, text: str) -> str:
        """A tool's or an env's text must not open or end a turn, so such tokens are broken up."""
        return self._frame_texts.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def without_frame(self, text: str) -> str:
        return self._frame_texts.sub("", text)

    @functools.cached_property
    def _frame_texts(self) -> re.Pattern[str]:
        texts = {self._decode([token]) for token in self._frame}
        tags = sorted((text for text in texts if len(text.strip()) > 1), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tags)) or "(?!)")

    @functools.cached_property
    def _frame(self) -> set[int]:
        inner = self.inner
        special = {at for at, token in inner.added_tokens_decoder.items() if token.special}
        named = inner.convert_tokens_to_ids(list(inner.special_tokens_map.values()))
        around_turns = self.encode_rendered(self.template.frame())
        return (special | set(inner.all_special_ids)) & {*named, *around_turns} | self.ends

    def _rows_for_turns(self, conversation: Conversation) -> list[Tokens]:
        turns = []
        for at, is_learned in enumerate(conversation.learned):
            if not (is_learned and at):  # a greeting that opens a chat answers nothing
                continue
            context, reply = self.template.turn(conversation[: at + 1])
            ids = self.encode_rendered(context + reply)
            if ids[-1] not in self.ends:
                ids += self._end
            turns.append((ids, _start_after(self.encode_rendered(context), ids)))
        return rows_of_turns(turns)

    def _encode_plain(self, text: str) -> Ids:
        """A text that a chat template has made may already begin with the start token."""
        if self.inner.bos_token and text.startswith(self.inner.bos_token):
            return self.encode_rendered(text)
        return tuple(self.inner.encode(text, verbose=False))

    def _ended(self, ids: Ids) -> Ids:
        """A text that a chat template has made may have a line break after its end token."""
        for at in range(len(ids) - 1, max(len(ids) - 4, 0), -1):
            if ids[at] in self.ends and not self._decode(list(ids[at + 1 :])).strip():
                return ids[: at + 1]
        return ids if ids[-1:] == self._end else ids + self._end

    def _decode(self, ids: list[int]) -> str:
        return str(self.inner.decode(ids, clean_up_tokenization_spaces=False))


def _start_after(prompt: Ids, ids: Ids) -> int:
    """Tokens can merge across the end of a prompt, so a completion starts where the two differ."""
    return max(min(shared_length(prompt, ids), len(ids) - 1), 1)
