"""One process's model, its optimiser, and its part of each update."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.language import sharding
from rollyard.algorithms.language.heads import Heads, QHeads, TokenValueHead
from rollyard.algorithms.language.objectives import OBJECTIVES, Rows, Sample
from rollyard.core.errors import RunError
from rollyard.nn.devices import ONE_LEARNER, Learners, facts_of
from rollyard.nn.language.loading import CPU, Source, fingerprint
from rollyard.nn.language.model import LanguageModel, MicroBatch, open_model, uses_bfloat16
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.nn.language.tuning import (
    STEERING,
    TunedModel,
    Tuning,
    reference_over_trunk,
    sharing_weights,
)

# The rows that have to share a micro-batch: one, or a pair.
Unit = Sequence[Sample]


@dataclass(frozen=True)
class Recipe:
    """All that a learner is built from."""

    algorithm: str
    source: Source
    tuning: Tuning
    params: Any
    seed: int


class UpdateStep(NamedTuple):
    """The same for every learner."""

    lr_factor: float = 1.0
    kl_coef: float = 0.0
    temperature: float = 1.0
    computes_reference: bool = False


class UnitResult(NamedTuple):
    """What a forward pass has found for one unit. Each list has an array for each row."""

    log_probs: list[np.ndarray]
    reference: list[np.ndarray] | None
    values: list[np.ndarray] | None = None
    loss: float = 0.0
    metrics: dict[str, float] | None = None


class ModelLearner:
    """A method that takes a list first is given this learner's share, and answers for each item."""

    def __init__(
        self, recipe: Recipe, device: torch.device, learners: Learners = ONE_LEARNER
    ) -> None:
        self._recipe, self._params, self._learners = recipe, recipe.params, learners
        self._is_scorer = recipe.algorithm == "reward_model"
        params = recipe.params
        # A model that is to be sharded may not fit on the device whole.
        self._start = start = open_model(
            Tokenizer(recipe.source),
            "scorer" if self._is_scorer else "generator",
            CPU if params.shard else device,
            uses_bfloat16(params.mixed_precision, device),
            params.micro_batch_tokens,
        )
        self._fingerprint = fingerprint(start.module)
        self._tuned = tuned = TunedModel(start.module, recipe.tuning, self._is_scorer, recipe.seed)
        self._model, self._reference = replace(start, module=tuned.module), start
        self._heads = self._new_heads().to(device)
        if params.gradient_checkpointing:
            tuned.recompute_in_backward()
        if params.shard:
            self._model = sharding.sharded(self._model, device, learners)
            self._reference = self._start = sharding.sharded(
                replace(start, module=sharing_weights(start.module)), device, learners
            )
        elif recipe.tuning.top_layers is not None:
            self._reference = self._over_the_trunk(recipe.tuning.top_layers)
        self._trained = tuned.trained
        heads = {n: w for n, w in self._heads.named_parameters("heads") if w.requires_grad}
        self._optimized = self._trained | heads
        groups: list[dict[str, Any]] = [{"params": list(self._trained.values()), "lr": params.lr}]
        if heads:
            groups.append({"params": list(heads.values()), "lr": params.head_lr})
        self._rates = [group["lr"] for group in groups]
        self._optimizer = torch.optim.AdamW(groups, weight_decay=params.weight_decay, fused=True)

    def facts(self) -> dict[str, str]:
        facts = {"engine": "transformers", "fingerprint": self._fingerprint}
        if self._model.is_mixed_precision:
            facts["precision"] = "bfloat16"
        return facts | facts_of(self._model.device)

    def update(self, units: Sequence[Unit], step: UpdateStep) -> list[UnitResult]:
        """One gradient step, accumulated over micro-batches and summed over the learners."""
        objective, results = OBJECTIVES[self._recipe.algorithm], {}
        for batch in self._model.batches([[each.tokens for each in unit] for unit in units]):
            rows = self._forward(batch, units, step)
            if batch.is_filler:
                (0 * rows.log_probs.sum()).backward()
                continue
            loss, metrics = objective(rows, self._params)
            # The gradients are averaged over the learners, and it is their sum that is wanted.
            (loss.sum() * self._learners.size).backward()
            numbers = torch.stack([loss, *metrics.values()], 1).tolist()
            each = zip(batch.units, self._passed(batch, units, rows), numbers, strict=True)
            for index, passed, (own, *values) in each:
                named = dict(zip(metrics, values, strict=True))
                results[index] = passed._replace(loss=own, metrics=named)
        norm = self._step(step.lr_factor)
        for passed in results.values():
            (passed.metrics or {})["update/gradient_norm"] = norm
        return [results[index] for index in range(len(units))]

    @torch.no_grad()
    def measure(self, units: Sequence[Unit], step: UpdateStep) -> list[UnitResult]:
        """The probabilities and the values of samples, before they are learned from."""
        results: dict[int, UnitResult] = {}
        for batch in self._model.batches([[each.tokens for each in unit] for unit in units]):
            rows = self._forward(batch, units, step)
            values = self._heads(rows.hidden)[..., 0]
            results |= dict(zip(batch.units, self._passed(batch, units, rows, values), strict=True))
        return [results[index] for index in range(len(units))]

    @torch.no_grad()
    def calibrate(self, rows: Sequence[Tokens]) -> None:
        """Every learner is given the same rows, so that their heads stay equal."""
        batches = self._model.batches([[row] for row in rows])
        passes = ((self._model.forward(each, with_hidden=True), each.mask) for each in batches)
        self._heads.calibrate(torch.cat([output.hidden[mask] for output, mask in passes]))  # type: ignore[index]

    def on_policy(
        self,
        items: list[Any],
        function: Callable[..., list[Any]],
        weights: dict[str, Tensor] | None,
        *arguments: Any,
    ) -> list[Any]:
        """`function(model, items, *arguments)`, with any `weights` in place of its own."""
        if weights is None:
            return function(self._model, items, *arguments)
        own = {name: each.detach().clone() for name, each in self._trained.items()}
        try:
            sharding.fill(self._trained, weights)
            self._tuned.steer(weights.get(STEERING))
            return function(self._model, items, *arguments)
        finally:
            sharding.fill(self._trained, own)
            self._tuned.steer(None)

    def on_start(
        self, items: list[Any], function: Callable[..., list[Any]], *arguments: Any
    ) -> list[Any]:
        return function(self._start, items, *arguments)

    def weights(self) -> dict[str, Tensor] | None:
        """A copy of what a policy needs. Only the first learner answers."""
        steering = self._heads.steering()
        return sharding.gathered(self._trained | ({} if steering is None else {STEERING: steering}))

    def state(self) -> dict[str, Tensor] | None:
        return sharding.gathered(self._state())

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, weights in self._optimized.items():
            if f"step/{name}" in state:
                self._optimizer.state[weights] = {
                    "step": torch.zeros((), device=self._model.device),
                    "exp_avg": torch.zeros_like(weights),
                    "exp_avg_sq": torch.zeros_like(weights),
                }
        sharding.fill(self._state(), state)

    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = dict(self._trained)
        state |= {f"heads.{name}": each for name, each in self._heads.state_dict().items()}
        for name, weights in self._optimized.items():
            moments = self._optimizer.state.get(weights, {})
            state |= {f"{key}/{name}": each for key, each in moments.items()}
        return state

    @torch.no_grad()
    def _over_the_trunk(self, top_layers: int) -> LanguageModel:
        """The whole starting model, if its top layers need more of the trunk than its output."""
        start, batch = self._start, self._start.filler()
        if self._is_scorer:
            return start
        module = reference_over_trunk(start.module, self._model.module, top_layers)
        expected, shorter = self._model.forward(batch).log_probs, replace(start, module=module)
        with contextlib.suppress(KeyError):  # Gemma 4's take the keys and values of earlier ones
            if torch.allclose(shorter.forward(batch).log_probs, expected, atol=0.05):
                return shorter
        return start

    def _new_heads(self) -> Heads:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._recipe.seed)
            output_layer = self._tuned.module.get_output_embeddings()
            if self._recipe.algorithm == "ppo":
                return TokenValueHead(output_layer.weight.shape[1])
            if self._recipe.algorithm == "ilql":
                beta = self._params.beta / self._start.logit_scale()
                return QHeads(output_layer, beta, self._params.tau)
        return Heads()

    def _forward(self, batch: MicroBatch, units: Sequence[Unit], step: UpdateStep) -> Rows:
        if self._is_scorer:
            outputs, hidden = self._model.forward_scores(batch), None
        else:
            with_hidden = type(self._heads) is not Heads
            outputs, hidden = self._model.forward(batch, step.temperature, with_hidden)
        samples = [sample for index in batch.units for sample in units[index]]
        rows = Rows(
            samples, batch.targets, batch.mask, outputs, hidden, None, self._heads, step.kl_coef
        )
        if step.computes_reference:
            with torch.no_grad():
                rows.reference = self._reference.forward(batch, step.temperature).log_probs
        elif samples and samples[0].reference is not None:
            rows.reference = rows.column("reference")
        return rows

    def _passed(
        self, batch: MicroBatch, units: Sequence[Unit], rows: Rows, values: Tensor | None = None
    ) -> Iterator[UnitResult]:
        tensors = rows.log_probs, rows.reference, values
        arrays = [None if each is None else iter(each.numpy(force=True)) for each in tensors]
        for index in batch.units:
            lengths = [len(sample.tokens.targets) for sample in units[index]]
            parts: Any = [each and [next(each)[:length] for length in lengths] for each in arrays]
            yield UnitResult(*parts)

    def _step(self, lr_factor: float) -> float:
        """Returns the gradient's norm before it is clipped."""
        gradients = []
        for weights in self._optimized.values():
            if weights.grad is None:  # no row of this learner reached it
                weights.grad = torch.zeros_like(weights)
            gradients.append(weights.grad)
        norm = sharding.average_and_clip(gradients, self._learners, self._params.max_grad_norm)
        if not math.isfinite(norm):
            raise RunError("The gradient is not finite, so training has diverged. Lower params.lr.")
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * lr_factor
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._heads.after_update()
        return norm
