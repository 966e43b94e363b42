"""Options (Sutton, Precup and Singh, 1999): a policy that chooses among other policies and rules.

The chooser is asked at every env step, and while an option runs, its mask allows only that one. So
any algorithm that keeps to masks can train it, and discounts by the env steps that have passed.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from rollyard import __version__
from rollyard.core.errors import InputError
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.structure import describe, rebuild
from rollyard.nn.sources import SourceImports, Sources, are_imported
from rollyard.policy.files import read_description, read_source_files
from rollyard.policy.loading import DESCRIPTION_FILE, read_policy
from rollyard.policy.policy import SingleAgentPolicy, require_single_agent
from rollyard.policy.rules import RuleCaller
from rollyard.policy.stored_code import SOURCE_DIR, remember_code_of

FORMAT_VERSION = 1
_CHOOSER_DIR, _OPTIONS_DIR = "chooser", "options"

# From the observation, the mask and the env to an action, or to None where the option has ended.
Running = Callable[[Any, np.ndarray, Any], Any]


class RuleOption:
    """A rule that runs from a copy of its source, unless that very source has been imported.

    A copy has classes of its own, which would differ from those of an env in the same file.
    """

    def __init__(self, name: str, sources: Sources) -> None:
        self._name, self.sources = name, sources
        self._imports: SourceImports | None = None

    @functools.cached_property
    def _rule(self) -> RuleCaller:
        """Found at first use, by when the env has been made."""
        reference, files = self.sources
        self._imports = None if are_imported(files) else SourceImports(files)
        with self._imports or contextlib.nullcontext():
            return RuleCaller(reference, f"options.{self._name}", ("action_mask", "env"))

    def start(self) -> Running:
        rule = self._rule
        with self._running():
            function = rule.for_an_episode()

        def act(observation: Any, mask: np.ndarray, env: Any) -> Any:
            if env is None and rule.asks_for("env"):
                raise InputError(f"{rule.name} reads the env. Call act(observation, env=env).")
            offered = {"action_mask": mask.copy(), "env": getattr(env, "unwrapped", env)}
            with self._running():
                return rule.ask(function, observation=observation, **offered)

        return act

    def _running(self) -> contextlib.AbstractContextManager[None]:
        imports = self._imports
        return imports if imports and imports.has_late_imports else contextlib.nullcontext()


Options = Mapping[str, SingleAgentPolicy | RuleOption]


def chooser_space(observation_space: Space[Any], count: int, option_steps: int) -> spaces.Dict:
    return spaces.Dict(
        observation=observation_space,
        action_mask=spaces.Box(0, 1, (count,), np.int8),
        option_steps=spaces.Box(0, option_steps, (1,)),
    )


class Execution:
    """The options at work in one env, in training and in the exported policy alike."""

    def __init__(self, options: Options, option_steps: int, decoder: ActionDecoder) -> None:
        self.names, self._most_steps, self._decoder = list(options), option_steps, decoder
        self._options = [
            each._copy(each.sampled) if isinstance(each, SingleAgentPolicy) else each
            for each in options.values()
        ]
        self._started, self._steps = list[Running](), 0
        self.reset(None)

    def reset(self, seed: int | None) -> None:
        self.running: int | None = None
        for index, option in enumerate(self._options):
            if isinstance(option, SingleAgentPolicy) and seed is not None:
                option.reset(seed * len(self._options) + index)

    def show(self, observation: Any, mask: np.ndarray, env: Any) -> dict[str, Any]:
        """What the chooser sees. An option may be chosen if it has an action to propose."""
        proposals = [None] * len(self._options)
        if self.running is not None and self._steps < self._most_steps:
            proposals[self.running] = self._started[self.running](observation, mask, env)
        if all(each is None for each in proposals):
            self._started, self._steps = list(map(_start, self._options)), 0
            proposals = [each(observation, mask, env) for each in self._started]
        self._proposals = proposals
        allowed = np.array([each is not None for each in proposals], np.int8)
        if not allowed.any():
            raise InputError(
                f"options: all of them returned None for the observation {observation!r:.200}. "
                "Add one that can act anywhere."
            )
        return {
            "observation": observation,
            MASK_KEY: allowed,
            "option_steps": np.array([self._steps], np.float32),
        }

    def action_of(self, choice: int) -> Any:
        """In the types of the action space, whatever a rule has returned."""
        self.running, self._steps = choice, self._steps + 1
        try:
            values = self._decoder.values_of(self._proposals[choice])
        except ValueError as error:
            name = self.names[choice]
            raise InputError(f"options.{name} must return an action or None: {error}.") from None
        return self._decoder.to_actions(values[None])[0]


def _start(option: SingleAgentPolicy | RuleOption) -> Running:
    if isinstance(option, RuleOption):
        return option.start()
    option.reset()
    return lambda seen, mask, env: option.act(
        seen, action_mask=mask if mask.size else None, env=env
    )


@dataclass
class _ManyNetworks:
    """Tells the code that wants one network, such as ONNX's, that this policy is not one."""

    tensors: dict[str, np.ndarray]
    head: str = "options"
    frames: int = 1
    memory_width: int = 1  # the running option
    files: dict[str, bytes] = field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        return {"kind": "options"}

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        raise InputError("A policy with options cannot play in a game. Name a rule that calls it.")


class OptionsPolicy(SingleAgentPolicy):
    """A `rollyard.Policy` that gives the env's own actions. It needs `reset` in each episode."""

    kind = "options"

    def __init__(
        self,
        action_space: Space[Any],
        chooser: SingleAgentPolicy,
        options: Options,
        option_steps: int,
        masked: bool,
    ) -> None:
        assert isinstance(chooser.observation_space, spaces.Dict)
        both = chooser.observation_space["observation"], action_space
        network = _ManyNetworks(chooser._network.tensors)
        super().__init__(
            *both, network, masked, chooser.algorithm, chooser.env_steps, chooser.sampled
        )
        self._chooser, self._options = chooser._copy(chooser.sampled), options
        self._option_steps = option_steps
        self._execution = Execution(options, option_steps, self._decoder)

    @property
    def option(self) -> str | None:
        """The name of the option that gave the latest action."""
        running = self._execution.running
        return None if running is None else self._execution.names[running]

    def reset(self, seed: int | None = None) -> None:
        self._chooser.reset(seed)
        self._execution.reset(None if seed is None else seed + 1)

    def act(
        self,
        observation: Any,
        *,
        action_mask: Any = None,
        sample: bool | None = None,
        env: Any = None,
    ) -> Any:
        observation = self._read(observation, action_mask)
        shown = self._execution.show(
            _as_arrays(self.observation_space, observation), self._latest.masks[0], env
        )
        return self._execution.action_of(self._chooser.act(shown, sample=sample))

    def with_sampling(self, sampled: bool | None) -> Self:
        if sampled is None or sampled == self.sampled:
            return self
        return self._copy(self._chooser.with_sampling(sampled).sampled)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Each option's folder has a number, since a name may be any text."""
        self._chooser.save(Path(folder, _CHOOSER_DIR))
        listed: list[dict[str, Any]] = []
        for index, (name, option) in enumerate(self._options.items()):
            place = Path(folder, _OPTIONS_DIR, str(index))
            if isinstance(option, SingleAgentPolicy):
                option.save(place)
                listed.append({"name": name})
                continue
            reference, files = option.sources
            listed.append({"name": name, "rule": reference, "source_files": sorted(files)})
            for path, text in files.items():
                (place / SOURCE_DIR / path).parent.mkdir(parents=True, exist_ok=True)
                (place / SOURCE_DIR / path).write_bytes(text)
        description = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "algorithm": self.algorithm,
            "env_steps": self.env_steps,
            "observation_space": describe(self.observation_space),
            "action_space": describe(self.action_space),
            "masked": self.masked,
            "sampled": self.sampled,
            "options": listed,
            "option_steps": self._option_steps,
            "versions": {"rollyard": __version__},
        }
        Path(folder, DESCRIPTION_FILE).write_text(json.dumps(description, indent=2) + "\n")
        remember_code_of(Path(folder))

    @classmethod
    def load(cls, folder: Path) -> Self:
        description = read_description(folder, FORMAT_VERSION)
        options: dict[str, SingleAgentPolicy | RuleOption] = {}
        for index, option in enumerate(description["options"]):
            name, place = option["name"], folder / _OPTIONS_DIR / str(index)
            if "rule" in option:
                files = read_source_files(place, option["source_files"])
                options[name] = RuleOption(name, Sources(option["rule"], files))
            else:
                options[name] = require_single_agent(read_policy(place), f"options.{name}")
        chooser = SingleAgentPolicy.load(folder / _CHOOSER_DIR)
        settings = description["option_steps"], description["masked"]
        return cls(rebuild(description["action_space"]), chooser, options, *settings)

    def _copy(self, sampled: bool) -> Self:
        settings = self._options, self._option_steps, self.masked
        return type(self)(self.action_space, self._chooser._copy(sampled), *settings)


def _as_arrays(space: Space[Any] | None, value: Any) -> Any:
    """A rule gets arrays as the env gives them, also where `serve` was sent lists."""
    if isinstance(space, spaces.Dict):
        return {key: _as_arrays(space.spaces.get(key), part) for key, part in value.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_as_arrays, space.spaces, value))
    return np.array(value, space.dtype) if space is not None and isinstance(value, list) else value
