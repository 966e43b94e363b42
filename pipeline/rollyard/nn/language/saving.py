"""Writing a model as a folder that Transformers opens on its own."""

import copy
import shutil
from pathlib import Path
from typing import Any

import torch

from rollyard.core.errors import InputError
from rollyard.nn.language.loading import file_of, is_multimodal, load_multimodal, quietly
from rollyard.nn.language.tokenizer import Tokenizer

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def processor_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The settings with which a multimodal model reads its images or its sound."""
    if tokenizer.config.get_text_config() is tokenizer.config:
        return {}
    files = {name: file_of(tokenizer.source, name) for name in _PROCESSOR_FILES}
    return {name: file.read_bytes() for name, file in files.items() if file is not None}


def with_all_modalities(module: Any, tokenizer: Tokenizer) -> Any:
    """Transformers loads some multimodal models for text without their other parts."""
    if (
        not is_multimodal(tokenizer.config)
        or module.config.model_type == tokenizer.config.model_type
    ):
        return module
    whole = load_multimodal(tokenizer.source)
    whole.get_decoder().load_state_dict(module.get_decoder().state_dict(), assign=True)
    whole.get_output_embeddings().weight = module.get_output_embeddings().weight
    for config in (whole.config, whole.config.get_text_config()):
        config.tie_word_embeddings = module.config.tie_word_embeddings
    whole.generation_config = module.generation_config
    return whole


def save_model(module: Any, tokenizer: Tokenizer, folder: Path, dtype: str, side: str) -> None:
    """`module` is used up. `side` is where the tokenizer is to pad."""
    if dtype not in DTYPES:
        raise InputError(f"dtype: expected one of {', '.join(DTYPES)}, got {dtype!r:.80}.")
    for name, weights in module.named_parameters():
        weights.data = weights.data.to(DTYPES[dtype])
        if dtype == "float16" and weights.isinf().any():
            raise InputError(f"dtype: {name} is too large for float16. Use bfloat16.")
    inner = copy.deepcopy(tokenizer.inner)
    inner.pad_token_id, inner.padding_side = tokenizer.pad, side
    folder.mkdir(parents=True, exist_ok=True)
    with quietly():
        module.save_pretrained(folder)
        inner.save_pretrained(folder)
    # safetensors writes a file that only its owner can read, and a server may be another user.
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)
