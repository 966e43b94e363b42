"""What a file of Stable-Baselines3's VecNormalize holds, over a policy's features."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollyard.core.errors import InputError
from rollyard.policy.sb3_files import name_of, unpickled
from rollyard.policy.sb3_spaces import ModelField

_VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"


class Statistics(NamedTuple):
    """A VecNormalize file. Its arrays are over the policy's features."""

    file: Path
    mean: np.ndarray
    std: np.ndarray
    is_normalized: np.ndarray
    clip: float
    steps: int
    observations: float  # how many `mean` and `std` are of
    is_training: bool
    latest: np.ndarray | None  # [envs, features], raw

    def normalize(self, raw: np.ndarray) -> np.ndarray:
        clipped = ((raw - self.mean) / self.std).clip(-self.clip, self.clip)
        return np.where(self.is_normalized, clipped, raw)


def features_of(observations: Any, fields: list[ModelField]) -> np.ndarray | None:
    """A vector env's observations as [envs, features], with zeros for any field but a Box."""
    try:
        parts = [np.asarray(field.of(observations), float) for field in fields]
        features = np.zeros((len(parts[0]), sum(len(field.columns) for field in fields)))
        for field, part in zip(fields, parts, strict=True):
            if field.is_box:
                features[:, field.columns] = part.reshape(len(features), -1)
    except (LookupError, TypeError, ValueError):  # as where none was saved
        return None
    return features


def read_statistics(file: Path, fields: list[ModelField]) -> Statistics:
    width = sum(len(field.columns) for field in fields)
    mean, std, is_normalized, count = np.zeros(width), np.ones(width), np.zeros(width, bool), 0.0
    try:
        saved = unpickled(file.read_bytes(), file)
        if name_of(type(saved)) != _VEC_NORMALIZE:
            raise TypeError(f"it holds a {name_of(type(saved))}")
        by_key = {field.key: field for field in fields if field.is_box}
        all_moments = saved.obs_rms if saved.norm_obs else {}
        if not isinstance(all_moments, dict):
            all_moments = {None: all_moments}
        for key, moments in all_moments.items():
            if key is not None and key not in getattr(saved, "norm_obs_keys", all_moments):
                continue
            _, space, columns, _ = by_key[key]
            if moments.mean.shape != space.shape:
                raise ValueError(f"it is for the shape {moments.mean.shape}")
            mean[columns] = moments.mean.ravel()
            std[columns] = np.sqrt(moments.var + saved.epsilon).ravel()
            is_normalized[columns], count = True, float(moments.count)
        if not (np.isfinite(mean) & np.isfinite(std) & (std > 0)).all():
            raise ValueError("some are not finite")
        steps, latest = round(saved.ret_rms.count), getattr(saved, "old_obs", None)
        facts = float(saved.clip_obs), steps, count, bool(saved.training)
    except InputError:
        raise
    except (OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} does not hold the VecNormalize statistics of this env's observations "
            f"({error!r:.200}). Name the right file with --vec-normalize."
        ) from None
    return Statistics(file, mean, std, is_normalized, *facts, features_of(latest, fields))
