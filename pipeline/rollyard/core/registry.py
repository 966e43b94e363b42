"""Finding an algorithm's spec and a policy's class by name.

The built-in ones are listed here, and any installed package can add more through entry points.
They are imported on first use, since they belong to higher layers than this package.
"""

import functools
import pkgutil
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points

from rollyard.core.interfaces import AlgorithmSpec, Policy

_FAMILIES = (
    *("ppo", "off_policy", "rllib_builtin", "tabular"),
    *("multi_agent", "planning", "imitation", "language"),
)
_POLICY_KINDS = {
    "single_agent": "rollyard.policy.policy:SingleAgentPolicy",
    "options": "rollyard.policy.options:OptionsPolicy",
    "multi_agent": "rollyard.policy.team:Team",
    "language": "rollyard.policy.language:LanguagePolicy",
}


class _Algorithms(Mapping[str, AlgorithmSpec]):
    @functools.cached_property
    def _specs(self) -> dict[str, AlgorithmSpec]:
        places = [f"rollyard.algorithms.{family}.spec:SPECS" for family in _FAMILIES]
        places += [entry.value for entry in entry_points(group="rollyard.algorithms")]
        return {spec.name: spec for place in places for spec in pkgutil.resolve_name(place)}

    def __getitem__(self, name: str) -> AlgorithmSpec:
        return self._specs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)


ALGORITHMS = _Algorithms()


def rllib_version(name: str) -> AlgorithmSpec | None:
    """RLlib's version of an algorithm that Rollyard also has."""
    return _other_version("rllib_builtin", name)


def _other_version(family: str, name: str) -> AlgorithmSpec | None:
    specs = pkgutil.resolve_name(f"rollyard.algorithms.{family}.spec:OTHER_VERSIONS")
    return next((spec for spec in specs if spec.name == name), None)


def spec_for(
    name: str, params: object, has_agents: bool = False, has_model: bool = False
) -> AlgorithmSpec:
    """The spec that runs these `params`, which need not have been checked.

    What release 0.1.0 stored has the key `rllib` and no `engine`, and so stays with RLlib.
    """
    if has_model:
        return _other_version("language", name) or ALGORITHMS[name]
    given = params if isinstance(params, Mapping) else {}
    engine = given.get("engine", "rllib" if "rllib" in given else "auto")
    if str(engine).lower() == "rllib" or given.get("rllib"):
        return rllib_version(name) or ALGORITHMS[name]
    if has_agents:
        for_agents = _other_version("multi_agent", name) or _other_version("planning", name)
        return for_agents or ALGORITHMS[name]
    return ALGORITHMS[name]


def algorithms_for_agents() -> list[str]:
    return [name for name in ALGORITHMS if spec_for(name, {}, has_agents=True).takes_agents]


def algorithms_for_models() -> list[str]:
    return [name for name in ALGORITHMS if spec_for(name, {}, has_model=True).takes_model]


def algorithms_using(setting: str) -> list[str]:
    """Those for an env that read it."""
    return [spec.name for spec in _specs_for(has_model=False) if setting in spec.uses]


def algorithms_with_param(param: str, has_model: bool = False) -> list[str]:
    return [spec.name for spec in _specs_for(has_model) if param in spec.params.model_fields]


def _specs_for(has_model: bool) -> list[AlgorithmSpec]:
    specs = (spec_for(name, {}, has_model=has_model) for name in ALGORITHMS)
    return [spec for spec in specs if spec.takes_model == has_model]


def policy_class(kind: str) -> type[Policy] | None:
    if kind in _POLICY_KINDS:
        built_in: type[Policy] = pkgutil.resolve_name(_POLICY_KINDS[kind])
        return built_in
    added = entry_points(group="rollyard.policies", name=kind)
    return added[kind].load() if added else None
