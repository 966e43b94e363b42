"""What `rollyard serve --log` adds: exploring, and keeping each decision with its probability."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from rollyard.core.errors import InputError
from rollyard.data import columns
from rollyard.data.served import MASK_COLUMN, DecisionLog
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.policy.logs import LogsPolicy
from rollyard.policy.player import probability_of
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.tasks.logs.parts import layout_of

Logged = SingleAgentPolicy | LogsPolicy


class LoggingPlayer:
    """`share` of its choices are made at random, and its amounts get noise in that proportion."""

    def __init__(self, policy: Any, folder: Path, share: float = 0.0) -> None:
        try:
            self._layout = layout = layout_of(policy)
        except InputError as error:
            raise InputError(f"--log: {error}") from None
        if share and isinstance(policy, SingleAgentPolicy) and policy._network.head == "recalled":
            raise InputError("--explore: this policy remembers its own actions. Leave this out.")
        self._share, self._rng, self._is_masked = share, np.random.default_rng(), policy.masked
        both = layout.observations + layout.actions
        self.log = DecisionLog(
            folder,
            {
                "observation": [column.name for column in layout.observations],
                "action": [column.name for column in layout.actions],
                "categorical": [column.name for column in both if column.categories],
                "continuous": [column.name for column in both if not column.categories],
            },
        )

    def answer(
        self, policy: Logged, observation: Any, mask: Any, session: str | None, starts: bool
    ) -> dict[str, Any]:
        """The action, its probability and its id. It returns only once they are on the disk."""
        layout, decoder = self._layout, self._layout.decoder
        if isinstance(policy, LogsPolicy):
            values, flags = policy.read(observation, mask)
            player = policy.player_at(values[None], flags[None])
            decided = player.decide(True, self._rng if policy.sampled else None)
            cells = {c.name: c.cells_of(values[[i]])[0] for i, c in enumerate(layout.observations)}
        else:
            decided = decoder.values_of(policy.act(observation, action_mask=mask))[None]
            player, flags = policy._player, policy._latest.masks[0]
            observed = columns.observed(policy._encoder, policy._latest.features, "obs")
            cells = {name: column.item() for name, column in observed.items()}
        chances = player.probabilities(policy.sampled)
        raw_actions, probability = explored(
            decoder, decoder.to_raw_actions(decided), chances, flags[None], self._share, self._rng
        )
        if decoder.num_continuous and policy.sampled:  # its own noise is clipped or squashed
            probability = None
        for column, own in zip(layout.actions, layout.action_values(raw_actions).T, strict=True):
            cells[column.name] = column.cells_of(own)[0]
        if self._is_masked or not flags.all():
            cells |= self._mask_cells(flags)
        name = self.log.add_decision(cells, probability, session, starts)
        if isinstance(policy, LogsPolicy):
            action = policy.actions_of(raw_actions)[0]
        else:
            action = decoder.to_actions(decoder.to_values(raw_actions))[0]
        return {"action": action, "id": name, "probability": probability}

    def _mask_cells(self, flags: np.ndarray) -> dict[str, Any]:
        if self._layout.env_spaces is not None:
            return {f"{columns.MASK[0]}_{index}": flag for index, flag in enumerate(flags.tolist())}
        options = zip(self._layout.actions[0].categories or (), flags, strict=False)
        return {MASK_COLUMN: "|".join(str(option) for option, flag in options if flag) + "|"}


def explored(
    decoder: ActionDecoder,
    raw_actions: np.ndarray,
    chances: np.ndarray,
    masks: np.ndarray,
    share: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, float | None]:
    """One decision after exploring, and its probability.

    `chances` are those of the policy's own options. With amounts the probability is a density in
    the action's units, which an amount without noise does not have.
    """
    choices, raw_actions = len(decoder.choices), raw_actions.copy()
    if rng.random() < share:
        raw_actions[:, :choices] = decoder.random_decisions(rng, masks)[:, :choices]
    allowed = [flags.sum() for flags in np.split(masks[0], decoder.option_starts[1:])[:-1]]
    own = float(probability_of(decoder, chances, raw_actions)[0])
    probability = (1 - share) * own + share / float(np.prod(allowed))
    if not decoder.num_continuous:
        return raw_actions, probability
    if not share:
        return raw_actions, None
    # A normal distribution that is cut off at the bounds. Decisions span -1 to 1.
    means, deviation = raw_actions[0, choices:].copy(), 2 * share
    bounds = decoder.to_raw_actions(np.array([decoder.scaling.low, decoder.scaling.high]))
    low, high = scipy.special.ndtr((bounds[:, choices:] - means) / deviation)
    noise = scipy.special.ndtri(rng.uniform(low, high))
    raw_actions[0, choices:] = means + deviation * noise
    scales = deviation * decoder.scaling.scale[choices:] * math.sqrt(math.tau) * (high - low)
    is_free = scales > 0
    return raw_actions, probability * float(
        (np.exp(-0.5 * noise**2)[is_free] / scales[is_free]).prod()
    )
