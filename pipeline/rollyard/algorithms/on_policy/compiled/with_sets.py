"""Acting and updating with the pooling encoder. Equals `TorchActor` and `TorchEngine`.

Kernels take the passes, and Python joins them a block of rows at a time. The work follows the items
that are there: for an update, a pick's options are those items alone.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rollyard.algorithms.on_policy.compiled.policy_loss import (
    APPROX_KL,
    EPOCHS,
    GRAD_NORM,
    VALUE_LOSS,
    differentiate_policy_loss,
)
from rollyard.algorithms.on_policy.engine import Batch, Coefficients, Diagnostics
from rollyard.environment.spaces.inputs import Inputs, Packed
from rollyard.kernels import specialize
from rollyard.nn.actor_critic import ActorCritic
from rollyard.nn.adam import AdamState, CompiledAdam
from rollyard.nn.compiled.mlp import MlpPasses, view_normalizer
from rollyard.nn.compiled.pooling import ITEMS_AT_ONCE, PointerPasses, PooledSet
from rollyard.nn.compiled.sampling import ActionSampler, sample
from rollyard.nn.network import Network

_ROWS_AT_ONCE = 128


class _Held(NamedTuple):
    features: np.ndarray  # normalised
    states: np.ndarray  # what a central critic also takes
    sets: list[Packed]
    masks: np.ndarray
    counts: np.ndarray  # of each row's items, in all its sets


class _Head(NamedTuple):
    """For `differentiate_policy_loss`."""

    choices: np.ndarray
    log_std: np.ndarray
    precision: np.ndarray
    gradient: np.ndarray


class _Passes:
    """The encoder and the actor."""

    def __init__(self, network: Network) -> None:
        assert isinstance(network, ActorCritic)
        self.network, self._normalizer = network, view_normalizer(network)
        self._sets = [PooledSet(network, index) for index in range(len(network.encoder.sets))]
        self._actor, self._pointer = MlpPasses(network, network.actor, _ROWS_AT_ONCE), None
        if network.decoder.pick is not None:
            self._pointer = PointerPasses(network, self._sets[network.decoder.picked_set])
        self._log_std, self._order = network.log_std.detach().numpy(), np.arange(_ROWS_AT_ONCE)

    def hold(self, inputs: Inputs) -> _Held:
        (mean, std, clip), tables = self._normalizer, self.network.encoder.tables
        features, states = inputs.features[:, : len(mean)], inputs.features[:, len(mean) :]
        if len(mean):
            features = ((features - mean) / std).clip(-clip, clip)
        sets = [table.packed(inputs.items[:, index]) for index, table in enumerate(tables)]
        return _Held(features, states, sets, inputs.masks, sum(each.counts for each in sets))  # type: ignore[arg-type]

    def _refresh(self) -> None:
        for part in self._sets:
            part.refresh()
        self._actor.refresh()

    def _context(self, held: _Held, rows: np.ndarray) -> np.ndarray:
        summaries = [
            part.pool(packed, rows) for part, packed in zip(self._sets, held.sets, strict=True)
        ]
        return np.concatenate([held.features[rows], *summaries, held.states[rows]], axis=1)

    def _outputs(self, context: np.ndarray, columns: np.ndarray, room: int) -> np.ndarray:
        """`columns` has, for each item that may be picked, its place among the `room` options."""
        self._own = own = self._actor.forward_rows(context, self._order[: len(context)])
        if self._pointer is None:
            return own
        decoder, fixed = self.network.decoder, own.shape[1] - self._pointer.width
        first, outputs = decoder.pick_options.start, np.zeros((len(own), fixed + room), np.float32)
        if fixed:
            outputs[:, :first], outputs[:, first + room :] = own[:, :first], own[:, first:fixed]
        items = self._sets[decoder.picked_set].items
        self._pointer.forward(own[:, fixed:], first + columns[items], outputs)
        return outputs

    def _places(self, held: _Held) -> np.ndarray:
        """The env's own index of each item that may be picked."""
        if self._pointer is None:
            return self._order[:0]
        return held.sets[self.network.decoder.picked_set].values[:, -1].astype(np.int64)


def _blocks(held: _Held, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Parts of `rows` with few enough rows and items. One large row may be a part by itself."""
    loads = np.maximum(held.counts[rows], ITEMS_AT_ONCE // _ROWS_AT_ONCE).cumsum()
    first, done = 0, 0
    while first < len(rows):
        stop = max(int(loads.searchsorted(done + ITEMS_AT_ONCE, "right")), first + 1)
        yield rows[first:stop]
        first, done = stop, loads[stop - 1]


class PoolingActor(_Passes):
    compiled_play = None

    def __init__(self, network: Network, num_envs: int) -> None:
        super().__init__(network)
        self._sampler, table = (
            ActionSampler.of(network.decoder, num_envs),
            np.zeros((1, 1), np.float32),
        )
        self._sample = specialize(
            sample, self._sampler, 0, table, table, table > 0, table, table, table[0]
        )
        self._refresh()

    def start_rollout(self, rng: np.random.Generator, env_steps: int) -> None:
        self._refresh()

    def take_inputs_on_gpu(self, last: Inputs) -> None:
        return None

    def act(
        self, inputs: Inputs, noise: np.ndarray, raw_actions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        held, sampler = self.hold(inputs), self._sampler
        places, results = self._places(held), (noise, raw_actions, log_probs)
        for rows in _blocks(held, sampler.rows[: len(held.counts)]):
            outputs = self._outputs(self._context(held, rows), places, self.network.decoder.room)
            self._sample(sampler, rows[0], outputs, self._log_std[None], held.masks, *results)
        return sampler.values


class PoolingEngine(_Passes):
    def __init__(self, network: Network, adam: AdamState) -> None:
        super().__init__(network)
        self._critic = MlpPasses(network, self.network.critic, _ROWS_AT_ONCE)
        self._adam, self._gradient = CompiledAdam(network.weights, adam), adam.gradient.numpy()

    def values(self, inputs: _Held) -> np.ndarray:
        self._refresh()
        values = np.empty(len(inputs.counts), np.float32)
        for rows in _blocks(inputs, np.arange(len(values))):
            context = self._context(inputs, rows)
            values[rows] = self._critic.forward_rows(context, self._order[: len(rows)])[:, 0]
        return values

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        held, diagnostics = batch.inputs, np.zeros(len(Diagnostics._fields))
        batch, choices, ranks = self._among_items(batch)
        room, minibatches = int(choices.sum()) - self._other_options, len(bounds) - 1
        for shuffled in order:
            kl_before = diagnostics[APPROX_KL]
            for start, stop in pairwise(bounds.tolist()):
                self._refresh()
                self._gradient[:], share = 0, 1 / (stop - start)
                head = _Head(choices, self._log_std, np.exp(-self._log_std), self._gradient)
                for rows in _blocks(held, shuffled[start:stop]):
                    context = self._context(held, rows)
                    outputs = self._outputs(context, ranks, room)
                    results = batch, rows, share, coefficients, diagnostics
                    differentiate_policy_loss(head, outputs, np.empty_like(outputs), *results)
                    values = self._critic.forward_rows(context, self._order[: len(rows)])[:, 0]
                    errors = values - batch.value_targets[rows]
                    diagnostics[VALUE_LOSS] += share * (errors @ errors)
                    values[:] = coefficients.value_coef * share * 2 * errors
                    self._backward(outputs, room)
                diagnostics[GRAD_NORM] += self._adam.step(
                    coefficients.lr, coefficients.max_grad_norm
                )
            diagnostics[EPOCHS] += 1
            if (diagnostics[APPROX_KL] - kl_before) / minibatches > coefficients.target_kl:
                break
        diagnostics[:EPOCHS] /= diagnostics[EPOCHS] * minibatches
        return Diagnostics._make(diagnostics.tolist())

    @property
    def _other_options(self) -> int:
        return self.network.decoder.num_options - self.network.decoder.room

    def _refresh(self) -> None:
        super()._refresh()
        self._critic.refresh()

    def _among_items(self, batch: Batch) -> tuple[Batch, np.ndarray, np.ndarray]:
        """The batch and the choices where a pick's option is an item's rank, and those ranks."""
        held, decoder = batch.inputs, self.network.decoder
        raw_actions, *columns = (np.array(column, np.float32) for column in batch[2:])
        masks, choices, ranks = held.masks, decoder.choices.copy(), self._order[:0]
        if decoder.pick is not None:
            picked, places, options = (
                held.sets[decoder.picked_set],
                self._places(held),
                decoder.pick_options,
            )
            owners, ranks, choice = picked.owners, picked.ranks, decoder.pick.columns.start
            choices[choice] = picked.counts.max(initial=1)
            allowed = np.zeros((len(masks), choices[choice]), bool)
            allowed[:, 0] = True  # the one option of an empty set
            allowed[owners, ranks] = masks[owners, options.start + places]
            masks = np.hstack([masks[:, : options.start], allowed, masks[:, options.stop :]])
            acted = slice(picked.starts[len(raw_actions)])  # the last rows only bootstrap
            is_taken = places[acted] == raw_actions[owners[acted], choice]
            raw_actions[:, choice] = 0
            raw_actions[owners[acted][is_taken], choice] = ranks[acted][is_taken]
        inputs = (
            self.network.encoder.blank(1, 0)
            .without_items()
            ._replace(masks=np.ascontiguousarray(masks))
        )
        return Batch(inputs, batch.sequence_starts, raw_actions, *columns), choices, ranks

    def _backward(self, by_outputs: np.ndarray, room: int) -> None:
        """The critic's outputs hold their gradient too."""
        decoder, gradient, count = self.network.decoder, self._gradient, len(by_outputs)
        by_vectors: list[np.ndarray | None] = [None] * len(self._sets)
        if self._pointer is not None:
            first, fixed = decoder.pick_options.start, by_outputs.shape[1] - room
            by_vectors[decoder.picked_set], self._own[:, fixed:] = self._pointer.backward(
                by_outputs, gradient
            )
            self._own[:, :first], self._own[:, first:fixed] = (
                by_outputs[:, :first],
                by_outputs[:, first + room :],
            )
        pooled = slice(0, count), slice(self.network.num_features, self.network.width)
        self._actor.add_gradient(count, gradient)
        self._critic.add_gradient(count, gradient)
        by_summaries = self._actor.by_inputs(*pooled) + self._critic.by_inputs(*pooled)
        for part, own in zip(self._sets, by_vectors, strict=True):
            part.backward(by_summaries[:, : part.width], own, gradient)
            by_summaries = by_summaries[:, part.width :]
