"""A trained language model or reward model on its own."""

import contextlib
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

from rollyard.core.conversation import Conversation, Message, Text
from rollyard.core.errors import InputError
from rollyard.core.messages import read_text, read_tools
from rollyard.core.policy import Policy
from rollyard.nn.language import saving
from rollyard.nn.language.adapter import Adapter
from rollyard.nn.language.calls import BadCallError, CallReader
from rollyard.nn.language.loading import CPU, Purpose, Source, fingerprint
from rollyard.nn.language.model import MICRO_BATCH_TOKENS, LanguageModel, open_model, uses_bfloat16
from rollyard.nn.language.packing import Ids
from rollyard.nn.language.sampling import Completion, Request, Sampling, sample, text_of
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.nn.language.tuning import STEERING, TunedModel, Tuning, sharing_weights
from rollyard.policy.language_origin import Origin, Seen
from rollyard.policy.loading import DESCRIPTION_FILE
from rollyard.storage import migrations

FORMAT_VERSION = 2
# Under peft's names for an adapter, Transformers would apply it to the merged model once more.
TRAINED_FILE, ADAPTER_DIR = "trained.safetensors", "adapter"
_MOST_NEW_TOKENS = 1024  # where the run has set no length
_SHARE_OF_FREE_MEMORY = 0.8  # that a model's weights may take of a GPU's

# Text, or a list of messages.
Given = str | list[Message]


@dataclass(eq=False)
class LanguagePolicy(Policy):
    """Either a whole model at `source`, or trained `weights` over the starting one there.

    Attributes:
        is_scored_by_reward: whether its score is of what it generates. Its folder then has the
            settings of that generation, and otherwise those of the starting model.
        calls_tools: whether it was trained with any. Its folder then says how to read a call.
    """

    algorithm: str
    env_steps: int
    origin: Origin
    is_reward_model: bool
    max_new_tokens: int | None
    temperature: float
    source: Source
    weights: dict[str, torch.Tensor] | None = field(repr=False)
    sampled: bool = True
    seen: Seen = field(default_factory=Seen, repr=False)
    stop_strings: Sequence[str] = ()
    tools: list[dict[str, Any]] | None = field(default=None, repr=False)
    is_scored_by_reward: bool = True
    calls_tools: bool = False

    kind = "language"

    def generate(
        self,
        prompts: Sequence[Given] | Given,
        max_new_tokens: int | None = None,
        sample: bool | None = None,
    ) -> Any:
        """A completion's text for each prompt, which is text or a list of messages.

        A single prompt gives a single text. `max_new_tokens` and `sample` are by default as in the
        run's evaluation.
        """
        sampled = self._completions(self._as_batch(prompts, "prompt"), max_new_tokens, sample)
        texts = [self._text_of(*each) for each in sampled]
        return texts[0] if _is_single(prompts) else texts

    def chat(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        max_new_tokens: int | None = None,
        sample: bool | None = None,
    ) -> Message:
        """The assistant's next message. `tools` are JSON schemas, by default the run's.

        The message has any `tool_calls`. A call that cannot be read stays in its content.
        """
        if not isinstance(asked := read_text(messages, "messages"), Conversation):
            raise InputError('messages must be a list of {"role": ..., "content": ...}.')
        asked = replace(asked, tools=self.tools if tools is None else read_tools(tools, "tools"))
        ((prompt, completion),) = self._completions([asked], max_new_tokens, sample)
        if asked.tools:
            calls = sum(len(message.get("tool_calls", ())) for message in asked.messages)
            with contextlib.suppress(BadCallError):
                return self._reader.message(prompt, completion.ids, asked.tools, calls)
        return {"role": "assistant", "content": self._text_of(prompt, completion)}

    def score(self, prompts: Sequence[Given] | Given, completions: Sequence[Given] | Given) -> Any:
        """A reward model's number for each completion. Only differences have a meaning."""
        if not self.is_reward_model:
            raise InputError(f"A model of {self.algorithm} scores nothing. Use generate(prompts).")
        asked = self._as_batch(prompts, "prompt")
        answers = self._as_batch(completions, "completion")
        if len(asked) != len(answers):
            raise InputError(f"There are {len(asked)} prompts for {len(answers)} completions.")
        rows = [self.tokenizer.to_score(*both) for both in zip(asked, answers, strict=True)]
        for index, row in enumerate(rows):
            self._require_room(f"completion {index}", self.tokenizer.limit + 1 - len(row.prompt))
        scores = [float(logits[0]) for logits in self._to_use.scores(rows)]
        return scores[0] if _is_single(prompts) else scores

    def act(self, observation: Given) -> Any:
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
        _ = policy._on_cpu, policy.tokenizer.ends
        _ = policy._adapter_of_source, policy._processor_files
        return policy

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.source)

    def over(self, start: LanguageModel) -> LanguageModel:
        """The trained weights on the starting model, whose memory they share."""
        return replace(start, module=self._tuned(start).module)

    def on(
        self,
        device: torch.device,
        is_mixed_precision: bool = False,
        micro_batch_tokens: int = MICRO_BATCH_TOKENS,
    ) -> LanguageModel:
        """The model on that device. With mixed precision its weights take half the memory."""
        placement = device, is_mixed_precision, micro_batch_tokens
        if self.weights is not None:
            return self.over(open_model(self.tokenizer, self._purpose, *placement))
        module = sharing_weights(self._on_cpu.module)
        for weights in module.parameters() if is_mixed_precision else ():
            weights.data = weights.data.to(device, torch.bfloat16)
        return type(self._on_cpu)(module.to(device), self.tokenizer, *placement)

    def save(self, folder: str | os.PathLike[str], dtype: str = "float32") -> None:
        """Write a folder that Transformers opens on its own."""
        folder, tokenizer, adapter = Path(folder), self.tokenizer, self._adapter()
        if self.weights is None:
            module = sharing_weights(self._on_cpu.module)
        else:
            module = self._tuned(open_model(tokenizer, self._purpose)).merged()
        if not self.is_reward_model:
            module.generation_config = self._generation_config(module.generation_config)
            module = saving.with_all_modalities(module, tokenizer)
        if self.calls_tools:
            with contextlib.suppress(InputError):  # sft needs no reader for the model's format
                tokenizer.inner.response_template = self._reader.response_template
        pads_left = not (self.is_reward_model or tokenizer.is_encoder_decoder)
        saving.save_model(module, tokenizer, folder, dtype, "left" if pads_left else "right")
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)
        if adapter is not None and dtype == "float32":  # rounded weights are no longer its sum
            adapter.save(folder / ADAPTER_DIR)
        self._describe(folder, is_compact=False)

    def save_adapter(self, folder: str | os.PathLike[str]) -> str:
        """Write a PEFT adapter, with the tokenizer. Returns the model that it is applied to."""
        if (adapter := self._adapter()) is None:
            reason = "it was stored with its adapter merged into the weights"
            if not self.origin.tuning.get("lora_rank"):
                reason = "it was trained with params.lora_rank 0"
            elif self.algorithm == "ilql":
                reason = "ilql's critics are merged into its output layer"
            raise InputError(f"This model has no adapter: {reason}. Export it with --model.")
        adapter.save(Path(folder))
        self.tokenizer.inner.save_pretrained(folder)
        return str(adapter.settings["base_model_name_or_path"])

    def save_compact(self, folder: Path) -> None:
        if self.weights is None:
            self.save(folder)
            return
        folder.mkdir(exist_ok=True)
        (folder / TRAINED_FILE).write_bytes(safetensors.torch.save(self.weights))
        self._describe(folder, is_compact=True)

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        migrations.require_known_version(stored["format_version"], FORMAT_VERSION, folder)
        origin = Origin(**stored["origin"])
        source, weights = Source(str(folder.resolve())), None
        if stored["is_compact"]:
            source = Source(origin.model, origin.revision, chat_template=origin.chat_template)
            weights = safetensors.torch.load((folder / TRAINED_FILE).read_bytes())
        own = {name: stored[name] for name in _STORED if name in stored}
        policy = cls(**own, origin=origin, source=source, weights=weights, seen=Seen.load(folder))
        return policy if stored["is_compact"] or stored["has_code"] else policy.opened()

    def __post_init__(self) -> None:
        self.reset()

    @property
    def _purpose(self) -> Purpose:
        return "scorer" if self.is_reward_model else "generator"

    @functools.cached_property
    def _reader(self) -> CallReader:
        return CallReader(self.tokenizer)

    @functools.cached_property
    def _on_cpu(self) -> LanguageModel:
        if self.weights is None:
            return open_model(self.tokenizer, self._purpose)
        return self.on(CPU)

    @functools.cached_property
    def _to_use(self) -> LanguageModel:
        """On a GPU if that has room for it, in bfloat16 where the GPU has that."""
        if not torch.cuda.is_available():
            return self._on_cpu
        gpu = torch.device("cuda")
        is_mixed = uses_bfloat16(None, gpu)
        size = (2 if is_mixed else 4) * sum(w.numel() for w in self._on_cpu.module.parameters())
        has_room = size <= _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(gpu)[0]
        return self.on(gpu, is_mixed) if has_room else self._on_cpu

    @functools.cached_property
    def _adapter_of_source(self) -> Adapter | None:
        folder = self.source.folder
        return None if folder is None else Adapter.load(folder / ADAPTER_DIR)

    @functools.cached_property
    def _processor_files(self) -> dict[str, bytes]:
        return saving.processor_files(self.tokenizer)

    def _adapter(self) -> Adapter | None:
        """One adapter for this run and those before it in its chain, as far as each has one."""
        if self.weights is None:
            return self._adapter_of_source
        if STEERING in self.weights or not self.origin.tuning["lora_rank"]:
            return None
        source, tuned = self.source, self._tuned(open_model(self.tokenizer, self._purpose))
        head = sorted({name.partition(".")[0] for name in self.weights if ".lora_" not in name})
        generating = "SEQ_2_SEQ_LM" if self.tokenizer.is_encoder_decoder else "CAUSAL_LM"
        settings = tuned.lora_settings | {
            "modules_to_save": head or None,
            "task_type": "SEQ_CLS" if self.is_reward_model else generating,
            "base_model_name_or_path": str(source.folder or source.name),
            "revision": source.revision,
        }
        return Adapter.from_trained(settings, self.weights).after(self._adapter_of_source)

    def _tuned(self, start: LanguageModel) -> TunedModel:
        assert self.weights is not None
        self.origin.require_start(fingerprint(start.module), self.source.name)
        tuned = TunedModel(start.module, Tuning(**self.origin.tuning), self.is_reward_model)
        tuned.take(self.weights)
        return tuned

    def _as_batch(self, texts: Any, name: str) -> list[Text]:
        each = [texts] if _is_single(texts) else texts
        read = [read_text(text, f"{name} {index}") for index, text in enumerate(each)]
        return [replace(t, tools=self.tools) if isinstance(t, Conversation) else t for t in read]

    def _text_of(self, prompt: Ids, completion: Completion) -> str:
        return text_of(self.tokenizer, prompt, completion, Sampling(stop_strings=self.stop_strings))

    def _completions(
        self, prompts: list[Text], most: Any, is_sampled: bool | None
    ) -> list[tuple[Ids, Completion]]:
        if self.is_reward_model:
            raise InputError("A reward model generates nothing. Use score(prompts, completions).")
        most = (self.max_new_tokens or _MOST_NEW_TOKENS) if most is None else most
        if not (isinstance(most, int | np.integer) and most >= 1):
            raise InputError(f"max_new_tokens: expected how many, from 1 up, got {most!r:.80}.")
        tokenizer, requests = self.tokenizer, []
        for index, prompt in enumerate(map(tokenizer.prompt, prompts)):
            room = tokenizer.room_after(prompt) if len(prompt) <= tokenizer.limit else 0
            self._require_room(f"prompt {index}", room)
            requests.append(Request(prompt, self._rng.random(min(most, room))))
        is_greedy = not (self.sampled if is_sampled is None else is_sampled)
        sampling = Sampling(self.temperature, is_greedy, self.stop_strings)
        both = zip(requests, sample(self._to_use, requests, sampling), strict=True)
        return [(request.prompt, each) for request, each in both]

    def _require_room(self, name: str, room: int) -> None:
        if room < 1:
            limit = self.tokenizer.limit
            raise InputError(f"{name} is too long for a model of {limit:,} tokens. Shorten it.")

    def _generation_config(self, before: Any) -> Any:
        ends = {"eos_token_id": sorted(self.tokenizer.ends), "pad_token_id": self.tokenizer.pad}
        if not self.is_scored_by_reward:
            return type(before)(**before.to_diff_dict() | ends | {"_from_model_config": False})
        sampling = {"do_sample": True, "temperature": self.temperature, "top_k": 0}
        return type(before)(
            bos_token_id=before.bos_token_id,
            decoder_start_token_id=before.decoder_start_token_id,
            max_new_tokens=self.max_new_tokens,
            **ends | (sampling if self.sampled else {}),
        )

    def _describe(self, folder: Path, is_compact: bool) -> None:
        self.seen.save(folder)
        files = *folder.iterdir(), *folder.glob(f"{ADAPTER_DIR}/*")
        description = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            **{name: getattr(self, name) for name in _STORED},
            "origin": asdict(self.origin),
            "is_compact": is_compact,
            "has_code": any(folder.glob("*.py")),
            "files": sorted(str(file.relative_to(folder)) for file in files if file.is_file()),
        }
        (folder / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2))


_STORED = (
    *("algorithm", "env_steps", "is_reward_model", "max_new_tokens", "temperature", "sampled"),
    *("stop_strings", "tools", "is_scored_by_reward", "calls_tools"),
)


def _is_single(texts: Any) -> bool:
    is_chat = isinstance(texts, list) and bool(texts) and isinstance(texts[0], dict)
    return is_chat or isinstance(texts, str)
