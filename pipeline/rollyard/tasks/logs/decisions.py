"""What a policy or a rule would have decided in each logged row."""

import re
from typing import Any

import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.data.tables.logs import Logs
from rollyard.environment.spaces.layout import CellError, Column, key_of
from rollyard.policy.logs import LogsPolicy
from rollyard.policy.player import Player
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.rules import Rule, RuleCaller
from rollyard.seeds import Draws, generator

_EPISODES_AT_ONCE = 4096


def decisions_of(player: Policy | Rule, logs: Logs, seed: int, key: str) -> np.ndarray:
    """[rows, actions] raw actions, with NaN for a category that the logs lack.

    A policy that samples makes one draw in each row. `key` names a rule in an error.
    """
    if isinstance(player, Rule):
        return _of_rule(RuleCaller(player.given, key, ("action_mask",)), logs)
    policy = player._inner if isinstance(player, LogsPolicy) else player
    assert isinstance(policy, SingleAgentPolicy)
    steps, decoder, lengths = logs.steps, policy._decoder, logs.lengths
    if policy.masked and decoder.num_options and not steps.masks.size:
        raise InputError("The policy acts under action masks, and these logs have none. Add them.")
    if not policy.has_memory:
        lengths = np.ones(len(steps.rewards), int)
    rng = generator(seed, Draws.SCORED_ACTIONS) if policy.sampled else None
    values, firsts = np.empty((len(steps.rewards), decoder.size)), np.cumsum(lengths) - lengths
    for start in range(0, len(lengths), _EPISODES_AT_ONCE):
        first, length = firsts[start:][:_EPISODES_AT_ONCE], lengths[start:][:_EPISODES_AT_ONCE]
        latest = policy._encoder.blank(len(first), decoder.num_options)
        episodes = Player(policy._network, decoder, latest)
        for time in range(length.max()):
            rows = first + np.minimum(time, length - 1)
            latest.features[:] = steps.features[rows]
            if steps.masks.size:
                latest.masks[:] = steps.masks[rows]
            values[rows[time < length]] = episodes.decide(time == 0, rng)[time < length]
    return decoder.to_raw_actions(values).astype(np.float32)


def _of_rule(rule: RuleCaller, logs: Logs) -> np.ndarray:
    layout, masks = logs.layout, logs.steps.masks
    names = [column.name for column in layout.observations]
    cells = [
        each.cells_of(own) for each, own in zip(layout.observations, logs.values.T, strict=True)
    ]
    # Under the names of `record`, the rule is one for an env, and takes that env's array.
    is_array = all(re.fullmatch(r"obs_\d+", name) for name in names)
    values, function = np.empty((len(logs.values), len(layout.actions))), None
    for row, (time, own) in enumerate(zip(logs.times(), zip(*cells, strict=True), strict=True)):
        if function is None or time == 0:
            function = rule.for_an_episode()
        observation = np.array(own) if is_array else dict(zip(names, own, strict=True))
        mask = masks[row] if masks.size else np.ones(layout.decoder.num_options, bool)
        action = rule.ask(function, observation=observation, action_mask=mask.copy())
        try:
            values[row] = _values_of(action, layout.actions)
        except (CellError, LookupError, ValueError):
            wanted = ", ".join(column.name for column in layout.actions)
            raise InputError(
                f"{rule.name} must return a value of {wanted}, and returned {action!r:.200}."
            ) from None
        options = layout.decoder.option_starts[:-1] + values[row, : len(layout.decoder.choices)]
        if not mask[options[~np.isnan(options)].astype(int)].all():
            raise InputError(
                f"{rule.name} returned {action!r:.80} for {observation!r:.300}, where the mask "
                "forbids that. Give the rule an argument action_mask, which has a flag for each of "
                f"{layout.actions[0].categories!r:.200}."
            )
    return layout.raw_actions(values)


def _values_of(action: Any, columns: tuple[Column, ...]) -> list[float]:
    is_named = isinstance(action, dict)
    cells = (
        [action[each.name] for each in columns] if is_named else np.ravel(np.array(action, object))
    )
    if any(key_of(cell) == "" for cell in cells):
        raise ValueError
    return [
        column.indices.get(key_of(cell), np.nan) if column.categories else column.value_of(cell)
        for column, cell in zip(columns, cells, strict=True)
    ]
