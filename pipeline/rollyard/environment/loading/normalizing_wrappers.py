"""Taking off wrappers that normalise by running statistics, which a saved policy would not have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import vector

from rollyard.core.errors import InputError
from rollyard.environment.loading.vector_adapters import BatchedEnv, Sb3Env

OBSERVATIONS, REWARDS = "observations", "rewards"

_NORMALIZERS: dict[str, Any] = {
    OBSERVATIONS: (wrappers.NormalizeObservation, vector.NormalizeObservation),
    REWARDS: (wrappers.NormalizeReward, vector.NormalizeReward),
}
_STATISTICS, _UPDATES = {OBSERVATIONS: "obs_rms", REWARDS: "return_rms"}, "update_running_mean"
# Wrappers that may count on the scale of what passes through them.
_TRANSFORMS: dict[str, Any] = {
    OBSERVATIONS: (gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper),
    REWARDS: (gymnasium.RewardWrapper, gymnasium.vector.VectorRewardWrapper),
}
_SHAPE_ONLY = (
    *("DtypeObservation", "FilterObservation", "FlattenObservation", "ReshapeObservation"),
    *("DelayObservation", "TimeAwareObservation"),
)


def without_normalizers(env: Any) -> tuple[Any, set[str]]:
    """`env` without them or the clipping that goes with them, and what they normalised."""
    layers, removed = layers_of(env), set[str]()
    result = layers.pop()
    if isinstance(result, Sb3Env) and type(sb3 := result.inner).__name__ == "VecNormalize":
        if sb3.training:
            result.inner = sb3.venv
            normalized = {OBSERVATIONS: sb3.norm_obs, REWARDS: sb3.norm_reward}
            removed |= {what for what, is_on in normalized.items() if is_on}
    elif isinstance(result, gymnasium.vector.SyncVectorEnv):
        for index, copy in enumerate(result.envs):
            result.envs[index], removed = without_normalizers(copy)
    elif isinstance(result, AsyncVectorEnv) and (removed := _normalized_in_workers(result)):
        result = _rebuilt_without_normalizers(result)
    for layer in reversed(layers):
        if what := _normalized_by(layer):
            removed.add(what)
        elif not any(_is_clipping(layer, what) for what in removed):
            if layer.env is not result:
                layer.env = result
            result = layer
    return result, removed


def has_normalizer(env: Any) -> bool:
    return any(map(_normalized_by, layers_of(env)))


def layers_of(env: Any) -> list[Any]:
    """The wrappers from the outermost inwards, and then the env itself."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | gymnasium.vector.VectorWrapper | BatchedEnv):
        layers.append(layers[-1].env)
    return layers


def _normalized_in_workers(env: AsyncVectorEnv) -> set[str]:
    def any_has(name: str) -> bool:
        return any(env.call("has_wrapper_attr", name))

    normalized = {what for what, name in _STATISTICS.items() if any_has(name)}
    is_frozen = (
        normalized and all(env.call("has_wrapper_attr", _UPDATES)) and not any(env.call(_UPDATES))
    )
    return set() if is_frozen else normalized


def _rebuilt_without_normalizers(env: AsyncVectorEnv) -> AsyncVectorEnv:
    """The wrappers in its worker processes are out of reach, so it gets new workers."""
    env.close()
    return AsyncVectorEnv(
        [partial(_made_without_normalizers, make) for make in env.env_fns],
        shared_memory=env.shared_memory,
        copy=env.copy,
        context=env.context,
        daemon=env.daemon,
        worker=env.worker,
        autoreset_mode=env.autoreset_mode,
    )


def _made_without_normalizers(make: Callable[[], Any]) -> Any:
    return without_normalizers(make())[0]


def _normalized_by(layer: Any) -> str | None:
    """What a wrapper normalises. One with frozen statistics is alike in every copy, and stays."""
    for what, kinds in _NORMALIZERS.items():
        if isinstance(layer, kinds) and layer.update_running_mean:
            return what
    return None


def _is_clipping(layer: Any, what: str) -> bool:
    """Whether a wrapper outside a normaliser only clips. Left in place, it would cut raw values."""
    if not isinstance(layer, _TRANSFORMS[what]):
        # A wrapper of the user's with its own `step` may do anything to what it is handed.
        if type(layer).step.__module__.partition(".")[0] not in ("gymnasium", "rollyard"):
            raise _cannot_take_off(layer, what, "may change")
        return False
    if type(layer).__name__ in _SHAPE_ONLY:
        return False
    is_vector = isinstance(layer, gymnasium.vector.VectorWrapper)
    if what == OBSERVATIONS:
        transform = layer.observations if is_vector else layer.observation
        ones: Any = np.ones(layer.env.observation_space.shape or ())
    else:
        transform = layer.rewards if is_vector else layer.reward
        ones = np.ones(layer.num_envs) if is_vector else np.float64(1)
    if all(np.array_equal(transform(small * ones), small * ones) for small in (-0.5, 0.25)):
        return not np.array_equal(transform(1e9 * ones), 1e9 * ones)
    raise _cannot_take_off(layer, what, "changes")


def _cannot_take_off(layer: Any, what: str, verb: str) -> InputError:
    return InputError(
        f"wrappers: {type(layer).__name__} {verb} {what} that a wrapper inside it has normalised "
        "by running statistics. A saved policy would not have those, so its score would mean "
        f"little. Remove the normaliser, since params.normalize_{what} does its job, or set "
        "keep_normalizers=true to train with it anyway."
    )
