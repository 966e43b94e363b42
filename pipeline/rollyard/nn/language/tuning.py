"""Which weights of a model are trained, beside a starting model that never changes."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollyard.core.errors import InputError

# Among trained weights, a matrix M by which ILQL turns the last hidden state h into h + Mh.
STEERING = "steering"


@dataclass(frozen=True)
class Tuning:
    """A `lora_rank` of 0 trains the weights themselves. Without `top_layers`, all layers learn.

    `lora_modules` has the ends of their names, or "all", or "all-linear" for all but experts.
    """

    lora_rank: int
    lora_alpha: float
    top_layers: int | None = None
    lora_modules: Sequence[str] = ("all-linear",)


class TunedModel:
    """A copy of the starting model that has memory of its own only for what it trains."""

    def __init__(self, start: Any, tuning: Tuning, is_scorer: bool, seed: int = 0) -> None:
        self.module = module = sharing_weights(start)
        self.lora_settings: dict[str, Any] = {}  # those of a `peft.LoraConfig`
        self._lora: Any = None
        self._steering: Any = None
        self._matrix: Tensor | None = None
        top = _top_blocks(module, tuning.top_layers)
        own: list[nn.Parameter] = []
        if tuning.lora_rank:
            self.lora_settings = _lora_settings(module, top, tuning)
            self._lora = _with_lora(module, self.lora_settings, seed)
        else:
            own += (module if tuning.top_layers is None else nn.ModuleList(top)).parameters()
        if is_scorer:
            body = set(module.base_model.parameters())
            own += [weights for weights in module.parameters() if weights not in body]
        for weights in own:
            weights.data = weights.data.to(torch.float32, copy=True)
            weights.requires_grad_()
        for weights in self.trained.values():
            weights.data = weights.data.float()
        module.eval()

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.module.named_parameters() if each.requires_grad}

    def recompute_in_backward(self) -> None:
        """Transformers checkpoints only a block that is in training mode. Its dropout stays off."""
        try:
            self.module.activation_checkpointing_enable()
        except ValueError as error:
            raise InputError(f"params.gradient_checkpointing: {error} Leave it out.") from None
        self.module.disable_input_require_grads()  # or the gradient would go through a frozen trunk
        for block in (block for stack in stacks_of(self.module) for block in stack):
            block.training = True
            for name, value in vars(block).items():
                if "dropout" in name and isinstance(value, float):
                    setattr(block, name, 0.0)

    def take(self, weights: dict[str, Tensor]) -> None:
        """Become the frozen model that has these trained weights."""
        for name, own in self.trained.items():
            own.data = weights[name].to(own.device)
        self.module.requires_grad_(False)
        self.steer(weights.get(STEERING))

    def steer(self, matrix: Tensor | None) -> None:
        if self._steering is not None:
            self._steering.remove()
        self._matrix = matrix
        if matrix is not None:
            self._steering = self.module.get_output_embeddings().register_forward_pre_hook(
                lambda _, inputs: (inputs[0] + inputs[0] @ matrix.to(inputs[0]).T,)
            )

    def merged(self) -> Any:
        """A plain Transformers model that computes the same. This one is used up."""
        module, matrix = self.module, self._matrix
        if self._lora is not None:
            # peft merges in place, and this memory is the starting model's too.
            for name, weights in module.named_parameters():
                if ".base_layer." in name:
                    weights.data = weights.data.clone()
            module = self._lora.merge_and_unload()
        if matrix is not None:
            self.steer(None)
            head = module.get_output_embeddings()
            head.weight = nn.Parameter(head.weight + head.weight @ matrix, requires_grad=False)
            module.config.get_text_config().tie_word_embeddings = False
            module.config.tie_word_embeddings = False
        return module


def sharing_weights(module: Any) -> Any:
    """A copy whose weights lie in the same memory, until they are given other data."""
    shared: dict[int, Any] = {
        id(weights): nn.Parameter(weights.data, requires_grad=False)
        for weights in module.parameters()
    }
    return copy.deepcopy(module, shared)


def stacks_of(module: Any) -> list[nn.ModuleList]:
    """The lists of transformer blocks: the decoder's, after the encoder's if there is one."""
    is_text_only = module.config.get_text_config() is module.config
    parts = [module if is_text_only else module.get_decoder()]
    if module.config.is_encoder_decoder:
        parts = [module.base_model.get_encoder(), module.base_model.get_decoder()]
    lists = ([each for each in part.modules() if isinstance(each, nn.ModuleList)] for part in parts)
    return [max(own, key=lambda each: sum(w.numel() for w in each.parameters())) for own in lists]


def reference_over_trunk(start: Any, tuned: Any, top_layers: int) -> Any:
    """The starting model, for the batch that `tuned` has just seen.

    It computes only its own top layers, and takes the frozen trunk's output from that pass.
    """
    reference = sharing_weights(start)
    stacks = list(zip(stacks_of(reference), stacks_of(tuned), strict=True))
    for blocks, tuned_blocks in stacks:
        depth = len(blocks) - (top_layers if blocks is stacks[-1][0] else 0)
        if depth:
            recorded = _Recorded()
            tuned_blocks[depth - 1].register_forward_hook(recorded.record)
            for index in range(depth):
                blocks[index] = recorded
    return reference


class _Recorded(nn.Module):
    def record(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self._output = output

    def forward(self, *inputs: Any, **settings: Any) -> Any:
        return self._output


def _top_blocks(module: Any, count: int | None) -> list[nn.Module]:
    stacks = stacks_of(module)
    if count is None:
        return [block for stack in stacks for block in stack]
    if count > len(stacks[-1]):
        raise InputError(f"params.top_layers: the model has only {len(stacks[-1])}. Lower this.")
    return list(stacks[-1][-count:])


def _lora_settings(module: Any, blocks: list[nn.Module], tuning: Tuning) -> dict[str, Any]:
    """The linear layers of those blocks, and their experts, which are stacks of matrices."""
    inside = set(nn.ModuleList(blocks).modules())
    parts = {name: each for name, each in module.named_modules() if each in inside}
    layers = [name for name, each in parts.items() if isinstance(each, nn.Linear | Conv1D)]
    experts = [
        f"{name}.{own}"
        for name, each in parts.items()
        for own, weights in each.named_parameters(recurse=False)
        if weights.ndim == 3 and "expert" in name and "all-linear" not in tuning.lora_modules
    ]
    if not {"all", "all-linear"} & set(wanted := tuning.lora_modules):
        names = sorted({name.rpartition(".")[2] for name in layers + experts})
        for end in wanted:
            if not any(name.endswith(f".{end}") for name in layers + experts):
                raise InputError(
                    f"params.lora_modules: the model's blocks have no {end}. They have "
                    f"{', '.join(names)}."
                )
        ends = tuple(f".{end}" for end in wanted)
        layers, experts = ([n for n in each if n.endswith(ends)] for each in (layers, experts))
    return {
        "r": tuning.lora_rank,
        "lora_alpha": tuning.lora_alpha,
        "target_modules": layers,
        "target_parameters": experts or None,
        "fan_in_fan_out": any(isinstance(parts[name], Conv1D) for name in layers),
    }


def _with_lora(module: Any, settings: dict[str, Any], seed: int) -> Any:
    """The adapters at first change nothing."""
    config = peft.LoraConfig(**settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return peft.LoraModel(module, config, "default")
        except ValueError as error:
            raise InputError(f"params.lora_rank: {error} Set it to 0.") from None
