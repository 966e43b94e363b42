"""How much memory a language model's training takes, from the shapes of its weights."""

import torch

from rollyard.nn.language.loading import model_class
from rollyard.nn.language.sampling import CACHED_PER_MICRO_BATCH
from rollyard.nn.language.tuning import TunedModel, stacks_of
from rollyard.tasks.language import models
from rollyard.tasks.language.inspection import Inspection
from rollyard.tasks.language.spec import params_of, spec_of

# The one part that is an estimate, and no lower bound.
ACTIVATIONS = "params.micro_batch_tokens"
# A block keeps about this many numbers for the backward pass, for each token and hidden unit.
_KEPT_BY_A_BLOCK = 24


def memory_needs(inspection: Inspection) -> tuple[dict[str, int], dict[str, int]]:
    """The bytes of one learner, by the setting that they depend on, and the numbers of weights."""
    experiment, tokenizer = inspection.experiment, inspection.dataset.tokenizer
    params, resources, rewards = params_of(experiment), experiment.resources, inspection.rewards
    kind = model_class(tokenizer.source, tokenizer.config, models.purpose_of(experiment))
    with torch.device("meta"):  # which has shapes and takes no memory
        start = kind.from_config(tokenizer.config, trust_remote_code=experiment.trust_remote_code)
        tuned = TunedModel(start, models.tuning_of(experiment), spec_of(experiment).is_reward_model)
    weights = sum(each.numel() for each in start.parameters())
    trained = sum(each.numel() for each in tuned.trained.values())
    is_mixed = resources.gpus if params.mixed_precision is None else params.mixed_precision
    size, layers = 2 if is_mixed else 4, sum(map(len, stacks_of(start)))
    vocabulary, width = start.get_input_embeddings().weight.shape

    learning = min(params.top_layers or layers, layers)
    kept = learning * _KEPT_BY_A_BLOCK
    if params.gradient_checkpointing:
        kept = learning + _KEPT_BY_A_BLOCK
    longest = inspection.longest + params.max_new_tokens
    per_token = size * kept * width + 12 * vocabulary
    for_gradients = max(params.micro_batch_tokens, longest) * per_token
    cached = min(CACHED_PER_MICRO_BATCH * params.micro_batch_tokens, params.batch_size * longest)
    shards = resources.learners if params.shard else 1
    needs = {
        "model": size * weights * (2 if params.shard else 1) // shards,
        # With their gradient or an evaluated copy, and Adam's two moments.
        "params.lora_rank": 16 * trained // shards,
        "reward": size * rewards.weights if rewards and not resources.learners else 0,
        ACTIVATIONS: max(for_gradients, cached * 2 * layers * width * size),
    }
    return needs, {"weights": weights, "trained_weights": trained}
