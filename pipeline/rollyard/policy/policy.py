"""A trained policy on its own: raw observations in, the env's own actions out."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import Space

from rollyard import __version__
from rollyard.core import interfaces
from rollyard.core.errors import InputError
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import MASK_KEY, ObservationError
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.masks import (
    IN_OBSERVATION,
    observes_mask,
    require_an_option,
    write_mask,
)
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.picking import allow_only_items, room_for, with_an_index
from rollyard.environment.spaces.structure import describe, rebuild
from rollyard.policy.batches import (
    OBSERVATION_KEY,
    as_batch,
    count_rows,
    refuse_one_observation,
    rows_of,
    write_columns,
)
from rollyard.policy.files import as_pair, lowest_version, read_network, read_pair
from rollyard.policy.player import ExportedNetwork, Player, option_probabilities
from rollyard.policy.reward import REWARD_FILE, LearnedReward
from rollyard.policy.searching_networks import AlphaZeroNetwork
from rollyard.policy.stored_code import SOURCE_DIR, remember_code_of

# `act_batch` goes through a batch in parts that stay in the processor's cache.
_MOST_ROWS_AT_ONCE, _MOST_INPUTS_AT_ONCE = 1024, 2**21
_MOST_SETS_AT_ONCE = 64


class SingleAgentPolicy(interfaces.Policy):
    """`rollyard.Policy`, as `rollyard.load_policy` returns it. It knows nothing of its algorithm.

    Attributes:
        observation_space, action_space: those of the env that it was trained on.
        masked: whether that env gave action masks.
        sampled: whether it acts by sampling, unless `act` is told otherwise.
        algorithm, env_steps: what trained it, and for how long.
    """

    kind = "single_agent"
    # On the class, so that a pickled policy which lacks them has them too.
    sampled = False
    _reward: LearnedReward | None = None
    # A sample of the fingerprints of the logged episodes that trained or chose it.
    seen: tuple[int, ...] = ()
    critic_only: tuple[str, ...] = ()  # the fields of its env that are not in `observation_space`

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        network: ExportedNetwork,
        masked: bool,
        algorithm: str,
        env_steps: int,
        sampled: bool = False,
        reward: LearnedReward | None = None,
        huge_bound: float | None = None,
    ) -> None:
        self.sampled, self._reward = sampled, reward
        self.observation_space, self.action_space = observation_space, action_space
        self.masked, self.algorithm, self.env_steps = masked, algorithm, env_steps
        self._network = network
        self._encoder = ObservationEncoder(observation_space)
        self._decoder = ActionDecoder(action_space, huge_bound)
        self._latest = self._encoder.blank(1, self._decoder.num_options)
        self._player = Player(network, self._decoder, self._latest)
        self._rng = np.random.default_rng()
        self._is_first_step = True

    def reset(self, seed: int | None = None) -> None:
        """Call at the start of each episode: it clears the memory and the stacked frames.

        A `seed` makes sampled actions repeatable.
        """
        self._is_first_step = True
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(
        self,
        observation: Any,
        *,
        action_mask: Any = None,
        sample: bool | None = None,
        env: Any = None,
    ) -> Any:
        """The action for one observation: sampled or the most likely, by default as it was scored.

        A policy that was trained with masks outside its observation needs `action_mask`. The two
        may also come in one dict, as {"observation": ..., "action_mask": ...}. With the live `env`,
        AlphaZero searches from its position. A policy that has no use for it ignores it.
        """
        self._read(observation, action_mask)
        return self._decide(sample, env)

    def act_batch(
        self, observations: Any, action_masks: Any = None, *, sample: bool | None = None
    ) -> Any:
        """The action for each of many independent observations, as `act` gives after `reset`.

        They come as an array, a list, a DataFrame, or a dict with a batch for each field. The
        actions are an array, or a list if the action space is a Dict or a Tuple. The memory of an
        episode that `act` is playing stays as it is.
        """
        batch = as_batch(observations, self.observation_space)
        masks = None if action_masks is None else as_batch(action_masks)
        if masks is None and isinstance(batch, Mapping) and MASK_KEY in batch:
            batch, masks = self._split_off_mask(batch)
        refuse_one_observation(batch, self.observation_space)
        count, encoder, decoder = count_rows(batch), self._encoder, self._decoder
        if masks is not None and count_rows(masks) != count:
            raise InputError(
                f"There are {count:,} observations and {count_rows(masks):,} action masks. Give "
                "one mask for each observation."
            )
        rng = self._rng if (self.sampled if sample is None else sample) else None
        width = encoder.num_features + encoder.num_pixels + decoder.num_outputs
        at_once = min(_MOST_INPUTS_AT_ONCE // width + 1, _MOST_ROWS_AT_ONCE)
        at_once = min(at_once, _MOST_SETS_AT_ONCE) if encoder.sets else at_once
        values = np.empty((count, decoder.size))
        for start in range(0, count, at_once):
            part = slice(start, start + at_once)
            read = self._read_sets if encoder.sets else self._read_rows
            inputs = read(rows_of(batch, part), rows_of(masks, part), start)
            values[part] = Player(self._network, decoder, inputs).decide(True, rng)
        if isinstance(self.action_space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
            return decoder.to_actions(values)
        return decoder.to_batched_action(values)

    def probabilities(
        self, observation: Any, action_mask: Any = None, *, sample: bool | None = None
    ) -> np.ndarray:
        """For one discrete action, the probability with which `act` would now take each option.

        Unless it samples, that is 1 for the most likely option. The episode does not move on.
        """
        self._read(observation, action_mask)
        return self._probabilities(self._player, self._is_first_step, sample)

    def _probabilities(
        self, player: Player, is_first_step: bool, sample: bool | None
    ) -> np.ndarray:
        if self._decoder.size > 1 or self._decoder.num_continuous:
            raise InputError("`probabilities` is for a policy with one discrete action.")
        is_sampled = (self.sampled if sample is None else sample) and self._network.head != "values"
        outputs = player.peek(is_first_step)
        return option_probabilities(self._decoder, outputs, player.shown.masks, is_sampled)[0]

    @property
    def has_memory(self) -> bool:
        """Whether an action depends on the episode's earlier steps, as with stacked frames."""
        return self._network.frames > 1 or self._network.memory_width > 0

    def reward(
        self, observation: Any, action: Any, *, terminated: bool = False, gamma: float = 0.99
    ) -> float:
        """What AIRL's recovered reward pays for that action.

        If it `terminated` the episode, this includes the time after the end, discounted by `gamma`.
        """
        if self._reward is None:
            raise InputError(f"{self.algorithm} recovers no reward. Train with algorithm=airl.")
        seen = self._encoder.blank(1, 0)
        self._write(observation, seen.at(0))
        try:
            raw_actions = self._decoder.to_raw_actions(self._decoder.values_of(action)[None])
        except ValueError as error:
            raise InputError(f"{error}.") from None
        ends = np.array([bool(terminated)])
        return float(self._reward(self._decoder, seen.features, raw_actions, ends, gamma)[0])

    def _read(self, observation: Any, action_mask: Any) -> Any:
        """The observation without any mask that came with it.

        It changes no memory, so bad input costs an episode nothing.
        """
        if action_mask is None and isinstance(observation, Mapping) and MASK_KEY in observation:
            observation, action_mask = self._split_off_mask(observation)
        self._write(observation, self._latest.at(0))
        self._read_mask(observation, action_mask)
        return observation

    def _read_rows(self, batch: Any, masks: Any, first_row: int) -> Inputs:
        inputs = self._encoder.blank(count_rows(batch), self._decoder.num_options)
        is_observed = self.masked and observes_mask(self.observation_space)
        if masks is None and is_observed and isinstance(batch, Mapping):
            masks = batch.get(MASK_KEY)
        # Only `_read` finds a mask within a row, or says that one is missing.
        is_by_row = masks is None and (self.masked or _has_mask_in_a_row(batch))
        if is_by_row or not write_columns(self._encoder, self._decoder, batch, masks, inputs):
            for row in range(len(inputs.features)):
                inputs.put(row, self._read_row(batch, masks, row, first_row))
        return inputs

    def _read_sets(self, batch: Any, masks: Any, first_row: int) -> Inputs:
        """Each row's mask is widened to the most items among the rows."""
        places = range(count_rows(batch))
        rows = [self._read_row(batch, masks, row, first_row).map(np.copy) for row in places]
        inputs = self._encoder.blank(len(rows), max(len(row.masks) for row in rows))
        for place, row in enumerate(rows):
            if missing := inputs.masks.shape[1] - len(row.masks):
                stop = self._decoder.fitting(row.masks).pick_options.stop
                parts = row.masks[:stop], np.zeros(missing, bool), row.masks[stop:]
                row = row._replace(masks=np.concatenate(parts))
            inputs.put(place, row)
        return inputs

    def _read_row(self, batch: Any, masks: Any, row: int, first_row: int) -> Inputs:
        try:
            self._read(rows_of(batch, row), rows_of(masks, row))
        except InputError as error:
            raise InputError(f"In row {first_row + row:,} of the batch: {error}") from None
        return self._latest.at(0)

    def _split_off_mask(self, given: Mapping[Any, Any]) -> tuple[Any, Any]:
        """A row of an MLflow model's input has the mask beside the observation or its fields."""
        space = self.observation_space
        if observes_mask(space) or not self._decoder.num_options:
            return given, None
        fields = space.keys() if isinstance(space, gymnasium.spaces.Dict) else ()
        is_pair = given.keys() == {OBSERVATION_KEY, MASK_KEY}
        if is_pair and (OBSERVATION_KEY not in fields or len(fields) > 1):
            return given[OBSERVATION_KEY], given[MASK_KEY]
        return given, given[MASK_KEY]

    def _write(self, observation: Any, row: Inputs) -> None:
        try:
            self._encoder.write(observation, row)
        except ObservationError as error:
            raise InputError(
                f"{error}. `act` takes one observation, as the env and its wrappers give it."
            ) from None
        if not (is_finite := np.isfinite(row.features)).all():
            column = int(is_finite.argmin())
            raise InputError(f"{self._encoder.feature_name(column)} is {row.features[column]}.")

    def _decide(self, sample: bool | None, env: Any = None) -> Any:
        sample = self.sampled if sample is None else sample
        if env is not None and isinstance(self._network, AlphaZeroNetwork):
            values = self._searched(self._latest, [env])
        else:
            values = self._player.decide(self._is_first_step, self._rng if sample else None)
        self._is_first_step = False
        return self._decoder.to_actions(values)[0]

    def _searched(self, inputs: Inputs, envs: list[Any]) -> np.ndarray:
        """[envs, 1] values: AlphaZero's moves in the positions of those live envs."""
        from rollyard.tree_search.rules import rules_at  # imports numba

        assert isinstance(self._network, AlphaZeroNetwork)
        rules = rules_at(envs, self._encoder, self._decoder)
        searched = self._network.search(inputs, np.zeros(inputs.masks.shape), rules)
        return self._decoder.to_values(searched.actions[:, None])

    def save(self, folder: str | os.PathLike[str]) -> None:
        self._save(folder, {})

    def _save(self, folder: str | os.PathLike[str], more: dict[str, Any]) -> None:
        """`more` is for a policy that wraps this one, to add to the description."""
        for name, content in self._files(more).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        if self._network.describe()["kind"] == "torch":
            remember_code_of(Path(folder))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Use `rollyard.load_policy`, which also takes runs and checks whose code it runs."""
        description, weights = read_pair(folder)
        both = rebuild(description["observation_space"]), rebuild(description["action_space"])
        policy = cls(
            *both,
            read_network(folder, description, weights, both),
            description.get("masked", False),
            description["algorithm"],
            description["env_steps"],
            description.get("sampled", False),
            LearnedReward.load(folder / REWARD_FILE) if "reward" in description else None,
            description.get("huge_bound"),
        )
        policy.seen = tuple(int(each, 16) for each in description.get("seen", "").split())
        policy.critic_only = tuple(description.get("critic_only", ()))
        return policy

    def with_sampling(self, sampled: bool | None) -> Self:
        if sampled is None or sampled == self.sampled:
            return self
        if self._network.head == "values":
            raise InputError(
                f"sample: {self.algorithm} learns action values, so it has no distribution to "
                "sample. Leave this out."
            )
        return self._copy(sampled)

    def _copy(self, sampled: bool) -> Self:
        """The copy shares the weights, and has an episode's memory of its own."""
        parts = self.observation_space, self.action_space, self._network, self.masked
        huge_bound = self._decoder.huge_bound
        copy = type(self)(*parts, self.algorithm, self.env_steps, sampled, self._reward, huge_bound)
        copy.seen, copy.critic_only = self.seen, self.critic_only
        return copy

    def _files(self, more: dict[str, Any] | None = None) -> dict[str, bytes]:
        network, decoder = self._network, self._decoder
        has_huge_bound = not decoder.is_same_under(None)
        description: dict[str, Any] = {
            "format_version": lowest_version(network.describe(), self.sampled, has_huge_bound),
            "kind": self.kind,
            "algorithm": self.algorithm,
            "env_steps": self.env_steps,
            "observation_space": describe(self.observation_space),
            "action_space": describe(self.action_space),
            "masked": self.masked,
            "sampled": self.sampled,
            "network": network.describe(),
            "source_files": sorted(network.files),
            "versions": {
                "rollyard": __version__,
                "gymnasium": gymnasium.__version__,
                "numpy": np.__version__,
            },
        }
        if has_huge_bound:
            description["huge_bound"] = decoder.huge_bound
        if self.seen:
            description["seen"] = " ".join(f"{each:x}" for each in self.seen)
        if self.critic_only:
            description["critic_only"] = list(self.critic_only)
        description |= more or {}
        files = {f"{SOURCE_DIR}/{name}": text for name, text in network.files.items()}
        if self._reward is not None:
            description["reward"], files[REWARD_FILE] = REWARD_FILE, self._reward.as_bytes()
        return files | as_pair(description, network.tensors)

    def _read_mask(self, observation: Any, mask: Any) -> None:
        source = "action_mask"
        if mask is None and self.masked and observes_mask(self.observation_space):
            source, mask = IN_OBSERVATION, observation[MASK_KEY]
        if mask is None and self.masked and self._decoder.num_options:
            raise InputError(
                "action_mask is missing. This policy was trained with masks, and without one it "
                "would choose illegal actions. Call act(observation, action_mask=...), or give "
                '{"observation": ..., "action_mask": ...}. Where all is allowed, give all ones.'
            )
        if self._decoder.pick is not None:
            mask = with_an_index(self._decoder, mask)
            self._make_room(room_for(self._encoder, self._decoder, self._latest.at(0), mask))
        masks = self._latest.masks
        try:
            if mask is None:
                masks[:] = True
            else:
                write_mask(self._decoder, mask, masks[0], source)
            if self._decoder.pick is not None:
                allow_only_items(self._encoder, self._decoder, self._latest.at(0))
            if mask is not None:
                require_an_option(self._decoder, masks, source)
        except ObservationError as error:
            raise InputError(f"{error}.") from None

    def _make_room(self, room: int) -> None:
        if room != self._decoder.room:
            self._decoder = self._decoder.with_room(room)
            self._latest = self._latest._replace(
                masks=np.ones((1, self._decoder.num_options), bool)
            )
            self._player.use_masks(self._latest.masks)


Policy = SingleAgentPolicy  # its public name, `rollyard.Policy`


def _has_mask_in_a_row(batch: Any) -> bool:
    return type(batch) is list and any(
        isinstance(row, Mapping) and MASK_KEY in row for row in batch
    )


def require_single_agent(policy: interfaces.Policy, command: str) -> SingleAgentPolicy:
    if not isinstance(policy, SingleAgentPolicy):
        raise InputError(
            f"{command} takes the policy of one agent in an env, and this one is of the kind "
            f"{policy.kind}."
        )
    return policy
