"""A trained language model or reward model on its own."""

import copy
import functools
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from transformers import GenerationConfig

from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy
from rollyard.core.texts import Text, checked_text
from rollyard.nn.language.loading import CPU, Purpose, Source, fingerprint, quietly
from rollyard.nn.language.model import LanguageModel, open_model
from rollyard.nn.language.sampling import Request, Sampling, end_tokens, sample
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.nn.language.tuning import TunedModel, Tuning, sharing_weights
from rollyard.policy.loading import DESCRIPTION_FILE

FORMAT_VERSION = 1
# Under peft's names for an adapter, Transformers would apply it to the merged model once more.
TRAINED_FILE = "trained.safetensors"


@dataclass(frozen=True)
class Origin:
    """How a policy came about. The names of its fields are part of the format."""

    model: str  # the starting model, as the experiment names it
    revision: str | None
    fingerprint: str
    tuning: dict[str, Any]  # the fields of a `Tuning`
    split: dict[str, Any]  # the fields of a `Split`, which says what it was not trained on

    def require_start(self, found: str, name: str) -> None:
        """`found` is the fingerprint of the model of that name."""
        if found != self.fingerprint:
            raise InputError(
                f"model: the weights of {name} are not those that this run started from, so what "
                "it has learned does not fit them. Put the earlier model back, or train anew."
            )


@dataclass(eq=False)
class LanguagePolicy(Policy):
    """It is either a whole model at `source`, or trained `weights` over the starting one there."""

    algorithm: str
    env_steps: int
    origin: Origin
    is_reward_model: bool
    max_new_tokens: int
    temperature: float
    source: Source
    weights: dict[str, torch.Tensor] | None = field(repr=False)
    sampled: bool = True

    kind = "language"

    def generate(
        self,
        prompts: Sequence[Text] | Text,
        max_new_tokens: int | None = None,
        sample: bool | None = None,
    ) -> Any:
        """A completion's text for each prompt, which is text or a list of messages.

        A single prompt gives a single text. `max_new_tokens` and `sample` are by default as in the
        run's evaluation.
        """
        if self.is_reward_model:
            raise InputError("A reward model generates nothing. Use score(prompts, completions).")
        most = self.max_new_tokens if max_new_tokens is None else max_new_tokens
        if not (isinstance(most, int | np.integer) and most >= 1):
            raise InputError(f"max_new_tokens: expected how many, from 1 up, got {most!r:.80}.")
        texts = self._completions(_as_batch(prompts, "prompt"), most, sample)
        return texts[0] if _is_single(prompts) else texts

    def score(self, prompts: Sequence[Text] | Text, completions: Sequence[Text] | Text) -> Any:
        """A reward model's number for each completion. Only differences have a meaning."""
        if not self.is_reward_model:
            raise InputError(f"A model of {self.algorithm} scores nothing. Use generate(prompts).")
        asked, answers = _as_batch(prompts, "prompt"), _as_batch(completions, "completion")
        if len(asked) != len(answers):
            raise InputError(f"There are {len(asked)} prompts for {len(answers)} completions.")
        rows = [self.tokenizer.to_score(*both) for both in zip(asked, answers, strict=True)]
        for index, row in enumerate(rows):
            self._require_room(f"completion {index}", self.tokenizer.limit + 1 - len(row.prompt))
        scores = [float(logits[0]) for logits in self._to_use.scores(rows)]
        return scores[0] if _is_single(prompts) else scores

    def act(self, observation: Text) -> Any:
        return self.generate([observation])[0]

    def reset(self, seed: int | None = None) -> None:
        """With a seed, the completions that are sampled from now on repeat."""
        self._rng = np.random.default_rng(seed)

    def with_sampling(self, sampled: bool | None) -> Self:
        if self.is_reward_model or sampled is None:
            return super().with_sampling(sampled)
        other = copy.copy(self)
        other.sampled = sampled
        return other

    def opened(self, trust_remote_code: bool = False) -> Self:
        """With its model in memory, so that it no longer needs its folder."""
        policy = self
        if trust_remote_code:
            policy = replace(self, source=replace(self.source, trust_remote_code=True))
        policy._on_cpu  # noqa: B018
        return policy

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.source)

    def over(self, start: LanguageModel) -> LanguageModel:
        """Its model, on the device of the starting one. Trained weights share that one's memory."""
        if self.weights is None:
            return self._on(start.device)
        return replace(start, module=self._tuned(start).module)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that Transformers opens on its own."""
        tokenizer = copy.deepcopy(self.tokenizer.inner)
        if self.weights is None:
            module = sharing_weights(self._on_cpu.module)
        else:
            module = self._tuned(open_model(self.tokenizer, self._purpose)).merged()
        tokenizer.pad_token_id = self.tokenizer.pad
        if self.is_reward_model:
            tokenizer.padding_side = "right"
        else:
            module.generation_config = self._generation_config(module)
            if not self.tokenizer.is_encoder_decoder:
                tokenizer.padding_side = "left"
        Path(folder).mkdir(parents=True, exist_ok=True)
        with quietly():
            module.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        self._describe(Path(folder), is_compact=False)

    def save_compact(self, folder: Path) -> None:
        if self.weights is None:
            self.save(folder)
            return
        folder.mkdir(exist_ok=True)
        safetensors.torch.save_file(self.weights, folder / TRAINED_FILE)
        self._describe(folder, is_compact=True)

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was saved by a newer Rollyard. Upgrade this one.")
        origin = Origin(**stored["origin"])
        source, weights = Source(str(folder.resolve())), None
        if stored["is_compact"]:
            source = Source(origin.model, origin.revision)
            weights = safetensors.torch.load((folder / TRAINED_FILE).read_bytes())
        own = {name: stored[name] for name in _STORED}
        policy = cls(**own, origin=origin, source=source, weights=weights)
        return policy if stored["is_compact"] or stored["has_code"] else policy.opened()

    def __post_init__(self) -> None:
        self.reset()

    @property
    def _purpose(self) -> Purpose:
        return "scorer" if self.is_reward_model else "generator"

    @functools.cached_property
    def _on_cpu(self) -> LanguageModel:
        if self.weights is None:
            return open_model(self.tokenizer, self._purpose)
        return self._on(CPU)

    @functools.cached_property
    def _to_use(self) -> LanguageModel:
        return self._on(torch.device("cuda")) if torch.cuda.is_available() else self._on_cpu

    def _on(self, device: torch.device) -> LanguageModel:
        if self.weights is not None:
            return self.over(open_model(self.tokenizer, self._purpose, device))
        module = sharing_weights(self._on_cpu.module).to(device)
        return replace(self._on_cpu, module=module, device=device)

    def _tuned(self, start: LanguageModel) -> TunedModel:
        assert self.weights is not None
        self.origin.require_start(fingerprint(start.module), self.source.name)
        tuned = TunedModel(start.module, Tuning(**self.origin.tuning), self.is_reward_model)
        tuned.take(self.weights)
        return tuned

    def _completions(self, prompts: list[Text], most: int, is_sampled: bool | None) -> list[str]:
        tokenizer, requests = self.tokenizer, []
        for index, prompt in enumerate(map(tokenizer.prompt, prompts)):
            room = tokenizer.room_after(prompt) if len(prompt) <= tokenizer.limit else 0
            self._require_room(f"prompt {index}", room)
            requests.append(Request(prompt, self._rng.random(min(most, room))))
        is_greedy = not (self.sampled if is_sampled is None else is_sampled)
        sampling = Sampling(tokenizer.inner.eos_token_id, self.temperature, is_greedy)
        both = zip(requests, sample(self._to_use, requests, sampling), strict=True)
        return [tokenizer.text_of(each.content, request.prompt) for request, each in both]

    def _require_room(self, name: str, room: int) -> None:
        if room < 1:
            limit = self.tokenizer.limit
            raise InputError(f"{name} is too long for a model of {limit:,} tokens. Shorten it.")

    def _generation_config(self, module: Any) -> Any:
        """With it, `generate` of Transformers draws from the distribution that was scored."""
        before = module.generation_config
        sampling = {"do_sample": True, "temperature": self.temperature, "top_k": 0}
        return GenerationConfig(
            bos_token_id=before.bos_token_id,
            decoder_start_token_id=before.decoder_start_token_id,
            eos_token_id=end_tokens(module, Sampling(self.tokenizer.inner.eos_token_id)),
            pad_token_id=self.tokenizer.pad,
            max_new_tokens=self.max_new_tokens,
            **(sampling if self.sampled else {}),
        )

    def _describe(self, folder: Path, is_compact: bool) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            **{name: getattr(self, name) for name in _STORED},
            "origin": asdict(self.origin),
            "is_compact": is_compact,
            "has_code": any(folder.glob("*.py")),
            "files": sorted(file.name for file in folder.iterdir()),
        }
        (folder / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2))


_STORED = "algorithm", "env_steps", "is_reward_model", "max_new_tokens", "temperature", "sampled"


def _is_single(texts: Any) -> bool:
    is_chat = isinstance(texts, list) and bool(texts) and isinstance(texts[0], dict)
    return is_chat or isinstance(texts, str)


def _as_batch(texts: Any, name: str) -> list[Text]:
    each = [texts] if _is_single(texts) else texts
    return [checked_text(text, f"{name} {index}") for index, text in enumerate(each)]
