"""Envs that are named by a Gymnasium id."""

import dataclasses
import functools
import importlib
import importlib.util
import re
import sys
import warnings
from contextlib import nullcontext
from importlib.metadata import entry_points
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rollyard.core.errors import InputError
from rollyard.environment.loading.constructors import EnvConfig, construct
from rollyard.environment.loading.old_api import looks_like_an_env, with_current_api
from rollyard.environment.loading.suites import adapted_spec
from rollyard.environment.loading.switches import with_switches

# For each suite's ids: the modules that register or run them, and what to install for those.
_PROVIDERS = {
    r"ALE/.*|\w+NoFrameskip-v[04]": (["ale_py"], "ale-py opencv-python-headless"),
    r"(MiniGrid|BabyAI)-.*": (["minigrid"], "minigrid"),
    r"dm_control/.*": (["dm_control", "shimmy"], "dm-control shimmy"),
    r"MinAtar/.*": (["minatar"], "minatar"),
    r"Crafter(No)?Reward-v1": (["crafter"], "crafter"),
    # Its pin of Gymnasium is one patch release below RLlib's, and it runs on both.
    r"NetHack(Score|Staircase(Pet)?|Oracle|Gold|Eat|Scout)?-v0": (["nle"], "--no-deps nle"),
}
# The registry does not say who registered an id, and anyone may reuse Gymnasium's classes. An id
# that is missing here still works: it is sent to the other processes as a user's would be.
_GYMNASIUMS_IDS = re.compile(
    r"CartPole-v[01]|MountainCar(Continuous)?-v0|(Pendulum|Acrobot|Blackjack|FrozenLake(8x8)?)-v1"
    r"|(LunarLander(Continuous)?|BipedalWalker(Hardcore)?|CarRacing|Taxi)-v3"
    r"|CliffWalking(Slippery)?-v1|phys2d/(CartPole-v[01]|Pendulum-v0)"
    r"|tabular/(Blackjack|CliffWalking)-v0|(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Pusher"
    r"|Inverted(Double)?Pendulum|Reacher|Swimmer|Walker2d)-v[45]"
)


def find_spec(reference: str) -> EnvSpec:
    """A `module:` before the id has been imported."""
    name = reference.rpartition(":")[2]
    if provider := _provider(name):
        modules, packages = provider
        if not all(map(importlib.util.find_spec, modules)):
            raise InputError(f"env: this needs packages that are missing: pip install {packages}")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="glfw")  # that there is no screen
            for module in modules:
                importlib.import_module(module)
        if (adapted := adapted_spec(name)) is not None:
            return adapted
    # An entry point named `__root__` may register ids in any namespace.
    for namespace in (name.rpartition("/")[0], ""):
        if registered(name) is None:
            _load_plugins(namespace)
    return registered(name) or gymnasium.spec(name)  # which raises, with a suggestion


def registered(name: str) -> EnvSpec | None:
    """The id's spec in this process, from Gymnasium or old gym. With no version, the newest."""
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    specs = gymnasium.registry.values()
    if versions := [spec for spec in specs if spec.id == f"{name}-v{spec.version}"]:
        return max(versions, key=lambda spec: spec.version or 0)
    try:
        old = sys.modules["gym"].spec(name)
    except Exception:  # gym is not imported, or raises errors of its own
        return None
    keywords = getattr(old, "kwargs", None) or {}
    return EnvSpec(name, old.entry_point, max_episode_steps=old.max_episode_steps, kwargs=keywords)


def is_standard(name: str) -> bool:
    """Whether this id is Gymnasium's own, or that of a package listed above."""
    spec = registered(name)
    return _provider(name) is not None if spec is None else is_known_everywhere(spec)


def is_known_everywhere(spec: EnvSpec) -> bool:
    """Whether another process finds this id by itself."""
    return _ships_with_gymnasium(spec) or _provider(spec.id) is not None


def make_registered(spec: EnvSpec, config: EnvConfig, limit: int | None, vector_size: int) -> Any:
    """A vector env if `vector_size` is given, and otherwise a single one."""
    entry: Any = spec.entry_point or spec.vector_entry_point
    options = with_switches(entry if callable(entry) else load_env_creator(entry), config)
    options |= {"max_episode_steps": limit} if limit else {}
    if vector_size:
        options = {"num_envs": vector_size} | options
        return gymnasium.make_vec(spec, vectorization_mode="vector_entry_point", **options)
    if not is_known_everywhere(spec):
        spec = dataclasses.replace(spec, entry_point=functools.partial(_create, spec, config))
    options.setdefault("disable_env_checker", True)
    return gymnasium.make(spec, **options)


def _create(spec: EnvSpec, place: EnvConfig, /, **keywords: Any) -> Any:
    """The old API has to be adapted inside the wrappers that `gymnasium.make` adds."""
    entry: Any = spec.entry_point
    config = EnvConfig(keywords)
    vars(config).update(vars(place))
    env = construct(entry if callable(entry) else load_env_creator(entry), config)
    return with_current_api(env) if looks_like_an_env(env) else env


@functools.cache
def _load_plugins(namespace: str) -> None:
    """Packages such as MinAtar register their ids from an entry point that Gymnasium 1 ignores."""
    for plugin in entry_points(group="gymnasium.envs", name=namespace or "__root__"):
        with gymnasium.envs.registration.namespace(namespace) if namespace else nullcontext():
            if callable(register := plugin.load()):
                register()


def _provider(name: str) -> tuple[list[str], str] | None:
    return next((provider for ids, provider in _PROVIDERS.items() if re.fullmatch(ids, name)), None)


def _ships_with_gymnasium(spec: EnvSpec) -> bool:
    is_listed = _GYMNASIUMS_IDS.fullmatch(spec.id) is not None
    return is_listed and str(spec.entry_point).startswith("gymnasium.")
