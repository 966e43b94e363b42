"""The names of a dataset's columns, and the env's own numbers that they hold."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rollyard.environment.spaces.actions import ActionDecoder, ActionField
from rollyard.environment.spaces.fields import Field
from rollyard.environment.spaces.layout import LARGEST, Column, Layout
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.structure import bounds_of, size_of

FORMAT_VERSION, VERSION_KEY = 1, b"rollyard_dataset_version"

# Each role's names: Rollyard's, and then those of D4RL, Tianshou, RLlib, Minari and SB3.
ACTION, REWARD = ("action", "act"), ("reward", "rew")
NEXT_OBS = "next_obs", "obs_next", "new_obs"
TERMINATED = "terminated", "terminals", "terminal", "terminateds", "terminations", "termination"
TRUNCATED = (
    *("truncated", "timeouts", "timeout", "truncateds", "truncations", "truncation"),
    *(f"{info}TimeLimit.truncated" for info in ("", "info.", "infos.")),
)
PROBABILITY = "probability", "propensity", "action_prob", "pscore"
DONE = "done", "dones"
MASK = (
    *(f"{place}action_mask" for place in ("", "info.", "infos.", "obs.")),
    *("action_masks", "mask", "masks", "obs.mask", "avail_actions", "available_actions"),
)

_SPELLINGS = {"observation": "obs", "observations": "obs", "actions": "action", "rewards": "reward"}


class SpaceColumns(NamedTuple):
    """One entry for each number of an observation or an action."""

    names: list[str]
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray


def loosely(name: str) -> str:
    """The same for `obs_0`, `Obs 0`, `obs[0]` and `observation0`."""
    words = re.findall(r"[^\W\d_]+|\d+", name.casefold())
    return "_".join(_SPELLINGS.get(word, word) for word in words)


def stem_of(name: str) -> str:
    """The same for all the numbers of one array."""
    return re.sub(r"(_\d+)+$", "", loosely(name))


def may_hold_arrays(name: str) -> bool:
    key = loosely(name)
    is_action = key.startswith("action") or key.partition("_")[0] in ACTION
    return is_action or key.startswith(("obs", *NEXT_OBS)) or key in map(loosely, MASK)


def observation_columns(encoder: ObservationEncoder, root: str = "obs") -> SpaceColumns:
    """Images have none. Envs overstep the bounds of a Box, so only discrete fields have any."""
    parts = [
        (*bounds_of(field.space), np.ones(size_of(field.space), bool))
        if field.one_hot
        else tuple(np.full(size_of(field.space), each) for each in (-np.inf, np.inf, False))
        for field in encoder.others
    ]
    return SpaceColumns(
        _names(root, encoder.others), *map(np.concatenate, zip(*parts, strict=True))
    )


def action_columns(decoder: ActionDecoder, root: str = "action") -> SpaceColumns:
    return SpaceColumns(_names(root, decoder.fields), *decoder.scaling[2:])


def layout_of_env(encoder: ObservationEncoder, decoder: ActionDecoder) -> Layout:
    """The columns that `record` writes. Their features and decisions are the env's own."""

    def columns_of(wanted: SpaceColumns, choices: np.ndarray) -> tuple[Column, ...]:
        return tuple(
            Column(name, tuple(range(int(low), int(high) + 1)))
            if is_choice
            else Column(
                name, None, None, max(float(low), -LARGEST), min(float(high), LARGEST), bool(whole)
            )
            for name, low, high, whole, is_choice in zip(*wanted, choices, strict=True)
        )

    observed = observation_columns(encoder)
    actions = columns_of(action_columns(decoder), np.arange(decoder.size) < len(decoder.choices))
    both = encoder.space, decoder.space
    return Layout(columns_of(observed, observed.whole), actions, None, both, decoder.huge_bound)


def named(wanted: SpaceColumns, values: np.ndarray) -> dict[str, np.ndarray]:
    """[rows, numbers] as a column for each name."""
    each = zip(wanted.names, wanted.whole, values.T, strict=True)
    return {name: column.astype(np.int64 if whole else np.float32) for name, whole, column in each}


def to_features(encoder: ObservationEncoder, values: np.ndarray) -> np.ndarray:
    inputs, first = encoder.blank(len(values), 0), 0
    for field in encoder.fields:
        last = first + size_of(field.space)
        field.write_rows(values[:, first:last], inputs, np.arange(len(values)))
        first = last
    return inputs.features


def from_features(encoder: ObservationEncoder, features: np.ndarray) -> np.ndarray:
    return np.hstack([field.values_in(features) for field in encoder.others])


def observed(
    encoder: ObservationEncoder, features: np.ndarray | None, root: str
) -> dict[str, np.ndarray]:
    """[rows, features] as columns whose names begin with `root`."""
    if features is None or not encoder.num_features:
        return {}
    return named(observation_columns(encoder, root), from_features(encoder, features))


def _names(root: str, fields: Iterable[Field | ActionField]) -> list[str]:
    names = []
    for field in fields:
        name, size = ".".join(map(str, (root, *field.path))), size_of(field.space)
        names += [name] if size == 1 else [f"{name}_{index}" for index in range(size)]
    return names


def observed_sets(
    encoder: ObservationEncoder, items: np.ndarray | None, root: str
) -> dict[str, np.ndarray]:
    """Rows of `Inputs.items` as columns, whose cells are arrays with an entry for each item."""
    lists = {}
    for index, table in enumerate(() if items is None else encoder.tables):
        assert items is not None
        (values, starts), stem = (
            table.packed(items[:, index]),
            ".".join(map(str, (root, *table.path))),
        )
        flat: dict[str, np.ndarray] = {}
        for path, field in zip(table.paths, table.fields, strict=True):
            names = _names(".".join(map(str, (stem, *path))), [field])
            numbers = field.values_in(values).astype(np.int64 if field.one_hot else np.float32)
            flat |= dict(zip(names, numbers.T, strict=True))
        indices = values[:, table.width :].astype(np.int64).T
        ends = ["source", "target"] if table.is_edges else ["index"]
        flat |= {f"{stem}.{end}": column for end, column in zip(ends, indices, strict=True)}
        for name, column in flat.items():
            lists[name] = np.fromiter(np.split(column, starts[1:-1]), object, len(items))
    return lists
