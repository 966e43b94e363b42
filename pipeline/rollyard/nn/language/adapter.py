"""What LoRA has trained, as a folder that PEFT loads on its own."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from torch import Tensor

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_A, _B = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class Adapter:
    """`settings` are those of a `peft.LoraConfig`, and `weights` have the names that PEFT saves."""

    settings: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def from_trained(cls, settings: dict[str, Any], trained: dict[str, Tensor]) -> "Adapter":
        named = {f"base_model.model.{n.replace('.default.', '.')}": w for n, w in trained.items()}
        return cls(settings, named)

    @classmethod
    def load(cls, folder: Path) -> "Adapter | None":
        if not (folder / CONFIG_FILE).is_file():
            return None
        stored = json.loads((folder / CONFIG_FILE).read_bytes())
        weights = safetensors.torch.load((folder / WEIGHTS_FILE).read_bytes())
        return cls({name: stored[name] for name in _SETTINGS}, weights)

    def after(self, earlier: "Adapter | None") -> "Adapter":
        """One adapter for both, on the base of the earlier one, which this one's base came from.

        The sum of two products B A is one product whose rank is the sum of theirs. PEFT lays out
        the factors of experts in another way, so an adapter with those stays on its own base.
        """
        if earlier is None or any(each.settings["target_parameters"] for each in (earlier, self)):
            return self
        both, rank = (earlier, self), earlier.settings["r"] + self.settings["r"]
        weights = earlier.weights | self.weights
        for layer in [name.removesuffix(_A) for name in weights if name.endswith(_A)]:
            inputs, outputs = weights[layer + _A].shape[1], weights[layer + _B].shape[0]
            factors = [each._factors(layer, inputs, outputs) for each in both]
            weights[layer + _A] = torch.cat([first for first, _ in factors])
            weights[layer + _B] = torch.cat([second for _, second in factors], 1)
        modules = sorted({name for each in both for name in each.settings["target_modules"]})
        settings = {key: earlier.settings[key] for key in ("base_model_name_or_path", "revision")}
        settings |= {"r": rank, "lora_alpha": rank, "target_modules": modules}
        return Adapter(self.settings | settings, weights)

    def save(self, folder: Path) -> None:
        peft.LoraConfig(**self.settings, inference_mode=True).save_pretrained(folder)
        (folder / WEIGHTS_FILE).write_bytes(safetensors.torch.save(self.weights, {"format": "pt"}))

    def _factors(self, layer: str, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
        """A and B, with the scale in B. They are zero for a layer that it does not adapt."""
        rank = self.settings["r"]
        if layer + _A not in self.weights:
            return torch.zeros(rank, inputs), torch.zeros(outputs, rank)
        scale = self.settings["lora_alpha"] / rank
        return self.weights[layer + _A], self.weights[layer + _B] * scale


_SETTINGS = (
    *("r", "lora_alpha", "target_modules", "target_parameters", "fan_in_fan_out"),
    *("modules_to_save", "task_type", "base_model_name_or_path", "revision"),
)
