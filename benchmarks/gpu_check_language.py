"""The cases of `make gpu-check` for language models. They need Transformers and peft.

The model is a small Llama with random weights, so nothing is downloaded.
"""

import functools
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tokenizers
import torch
import torch.distributed
import transformers

from rollyard.algorithms.language.learner import ModelLearner, Recipe, UpdateStep
from rollyard.algorithms.language.objectives import Sample
from rollyard.nn.devices import ONE_LEARNER, Learners
from rollyard.nn.language.loading import Source, quietly
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.sampling import Request, Sampling, sample
from rollyard.nn.language.tuning import Tuning

_VOCABULARY, _ROWS, _GROUP, _TOKENS = 2048, 16, 4, 16
# A gradient, and the completions sampled and learned from in a second.
Result = tuple[np.ndarray, float, float]


@functools.cache  # which keeps the folder until this process ends
def model_folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, num_attention_heads=4, **sizes)
    words = tokenizers.models.WordLevel({str(word): word for word in range(_VOCABULARY)}, "0")
    torch.manual_seed(0)
    with quietly():
        transformers.LlamaForCausalLM(config).save_pretrained(folder.name)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words)
        )
        tokenizer.save_pretrained(folder.name)
    return folder


def update(
    device: torch.device,
    algorithm: str,
    saves_memory: bool = False,
    folder: str | None = None,
    learners: Learners = ONE_LEARNER,
) -> Result:
    """`saves_memory` accumulates, checkpoints and, on a GPU, uses bfloat16."""
    params = SimpleNamespace(lr=1e-4, head_lr=1e-3, weight_decay=0.0, max_grad_norm=1.0, beta=0.1)
    vars(params).update(clip=0.2, upper_clip=0.2, value_coef=0.1, center_coef=0.01, gamma=0.99)
    vars(params).update(tau=0.1, expectile=0.7, cql_coef=0.01, shard=learners.size > 1)
    params.gradient_checkpointing = saves_memory
    params.micro_batch_tokens = 128 if saves_memory else 1024
    source, tuning = Source(folder or model_folder().name), Tuning(16, 32.0)
    params.mixed_precision = saves_memory and device.type != "cpu"
    learner = ModelLearner(Recipe(algorithm, source, tuning, params, 0), device, learners)

    rng, samples = np.random.default_rng(0), []
    prompts = rng.integers(3, _VOCABULARY, (_ROWS // _GROUP, _TOKENS)).repeat(_GROUP, 0)
    for prompt in prompts.tolist():
        completion = rng.integers(3, _VOCABULARY, rng.integers(1, _TOKENS))
        numbers = rng.normal(size=len(completion))
        advantages = numbers if algorithm == "ppo" else float(numbers[0])
        tokens = Tokens(tuple(prompt), tuple(completion.tolist()))
        if algorithm == "reward_model":
            tokens = Tokens(tokens.inputs)
        samples.append(Sample(tokens, 1 / _ROWS, advantages, float(numbers[0]), numbers))
    size = 2 if algorithm in ("dpo", "reward_model") else 1
    units = [samples[at : at + size] for at in range(0, _ROWS, size)]
    if learners.size > 1:
        units = units[torch.distributed.get_rank() :: learners.size]
    if algorithm in ("ppo", "ilql"):
        learner.calibrate([each.tokens for each in samples])
    requests = [Request(unit[0].tokens.prompt, rng.random(_TOKENS)) for unit in units]
    step = UpdateStep(kl_coef=0.04, computes_reference=algorithm in ("grpo", "dpo"))
    sampling = np.nan
    for _ in range(2):  # the first time, kernels are loaded
        started = time.perf_counter()
        if algorithm in ("grpo", "ppo"):
            learner.on_policy(requests, sample, None, Sampling())
            sampling = _ROWS / (time.perf_counter() - started)
        started = time.perf_counter()
        learner.update(units, step)
        learning = _ROWS / (time.perf_counter() - started)
    moments = [
        each for name, each in (learner.state() or {}).items() if name.startswith("exp_avg/")
    ]
    return np.concatenate([[], *(each.flatten().numpy() for each in moments)]), sampling, learning


def sharded_update(device: torch.device) -> Result:
    """GRPO on two processes with FSDP, each with a card of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_as_one_of_two, (device.type, model_folder().name, scratch), 2)
        result: Result = torch.load(Path(scratch, "result"), weights_only=False)
        return result


def _as_one_of_two(rank: int, kind: str, folder: str, scratch: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    device, backend = torch.device("cpu"), "gloo"
    if kind == "cuda":
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(
        backend, f"file://{scratch}/store", rank=rank, world_size=2
    )
    result = update(device, "grpo", folder=folder, learners=Learners(2, device))
    if rank == 0:
        torch.save(result, Path(scratch, "result"))
    torch.distributed.destroy_process_group()
