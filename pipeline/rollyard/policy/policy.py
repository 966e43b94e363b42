"""A trained policy on its own: raw observations in, the env's own actions out."""

import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from gymnasium import Space

from rollyard.environment import spaces
from rollyard.environment.actions import ActionDecoder
from rollyard.environment.observations import ObservationEncoder, ObservationError
from rollyard.errors import InputError
from rollyard.policy.mlp import MlpNetwork

FORMAT_VERSION = 1
DESCRIPTION_FILE = "policy.json"
WEIGHTS_FILE = "weights.safetensors"


class Policy:
    """Made by `rollyard.load_policy`. It knows nothing of the algorithm that trained it.

    Attributes:
        observation_space, action_space: those of the env that it was trained on.
        algorithm, env_steps: what trained it, and for how long.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        network: MlpNetwork,
        log_std: np.ndarray,
        algorithm: str,
        env_steps: int,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.algorithm, self.env_steps = algorithm, env_steps
        self._network, self._log_std = network, log_std
        self._encoder = ObservationEncoder(observation_space)
        self._decoder = ActionDecoder(action_space)
        self._rng = np.random.default_rng()

    def reset(self, seed: int | None = None) -> None:
        """Call at the start of each episode. A `seed` makes sampled actions repeatable."""
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(self, observation: Any, *, sample: bool = False) -> Any:
        """The most likely action for one observation, or with `sample` a random draw."""
        features = np.empty((1, self._encoder.size), np.float32)
        try:
            self._encoder.write(observation, features[0])
        except ObservationError as error:
            raise InputError(
                f"{error}. `act` takes one observation, as the env gives it."
            ) from None
        for column in np.flatnonzero(~np.isfinite(features)).tolist():
            raise InputError(f"{self._encoder.feature_name(column)} is {features[0, column]}.")
        return self._decoder.to_actions(self._decoder.to_values(self._decide(features, sample)))[0]

    def save(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        description = {
            "format_version": FORMAT_VERSION,
            "algorithm": self.algorithm,
            "env_steps": self.env_steps,
            "observation_space": spaces.describe(self.observation_space),
            "action_space": spaces.describe(self.action_space),
            "network": {"kind": "mlp", **self._network.describe()},
            "versions": {name: version(name) for name in ("rollyard", "gymnasium", "numpy")},
        }
        tensors = self._network.tensors | {"log_std": self._log_std}
        (folder / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors))
        (folder / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2) + "\n")

    def _decide(self, features: np.ndarray, sample: bool = False) -> np.ndarray:
        """[rows, features] to [rows, actions] decisions."""
        outputs, choices = self._network(features), self._decoder.choices
        decisions = np.empty((len(features), self._decoder.size))
        start = 0
        for index, options in enumerate(choices.tolist()):
            scores = outputs[:, start : start + options]
            if sample:  # the largest of logits plus Gumbel noise is a draw from their softmax
                scores = scores + self._rng.gumbel(size=scores.shape)
            decisions[:, index] = scores.argmax(axis=1)
            start += options
        means = outputs[:, start:]
        if sample:
            means = self._rng.normal(means, np.exp(self._log_std))
        decisions[:, len(choices) :] = means
        return decisions


def read_policy(folder: Path) -> Policy:
    try:
        description = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        if description["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} holds a policy of format {description['format_version']}, and this "
                f"Rollyard reads up to format {FORMAT_VERSION}. Upgrade Rollyard."
            )
        tensors = safetensors.numpy.load((folder / WEIGHTS_FILE).read_bytes())
        log_std = tensors.pop("log_std")
        network = dict(description["network"])
        if (kind := network.pop("kind")) != "mlp":
            raise ValueError(f"unknown kind of network {kind!r}")
        return Policy(
            spaces.rebuild(description["observation_space"]),
            spaces.rebuild(description["action_space"]),
            MlpNetwork(tensors, **network),
            log_std,
            description["algorithm"],
            description["env_steps"],
        )
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"The policy in {folder} is damaged or incomplete ({type(error).__name__}: {error}). "
            f"Copy both {DESCRIPTION_FILE} and {WEIGHTS_FILE} again from the run."
        ) from None
