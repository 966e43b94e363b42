"""Running an env with random actions, to measure it and to find its breaches of Gymnasium's API."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rollyard.core.errors import RunError
from rollyard.environment.batch.base import Batch, EnvBatch, declared_bounds, past_bound
from rollyard.environment.batch.python import PythonBatch
from rollyard.environment.batch.vector import VectorBatch
from rollyard.environment.checks.quick import design_notices
from rollyard.environment.report import never_counted
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.fields import Field, ObservationError
from rollyard.environment.spaces.marking import Marks
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.seeds import Episodes, global_generators_seeded

SECONDS, MOST_STEPS, _MOST_FAILURES, _REPLAY_STEPS = 3.0, 5000, 20, 200


@dataclass
class Breach:
    """The first of its kind in its field, and how often it was met. `fatal` stops training."""

    field: str
    kind: str
    step: int
    text: str
    fatal: bool
    index: list[int] | None = None
    value: str | None = None
    count: int = 1


class Findings:
    """The breaches in what one agent is given. Its owner keeps `step` up to date."""

    def __init__(self, observation_space: spaces.Space[Any]) -> None:
        self.breaches: dict[tuple[str, str], Breach] = {}
        self.last_fatal_step: int | None = None
        self.step, self._space = 0, observation_space
        self._fields = ObservationEncoder(observation_space).fields
        self._bounds = {f.name: declared_bounds(f) for f in self._fields if not f.one_hot}

    def note(self, breaches: Iterator[Breach]) -> None:
        for breach in breaches:
            first = self.breaches.setdefault((breach.field, breach.kind), breach)
            if first is not breach:
                first.count += 1
            first.fatal |= breach.fatal
            if breach.fatal:
                self.last_fatal_step = self.step

    def in_observation(self, observation: Any, is_used: bool) -> Iterator[Breach]:
        space = self._space
        if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
            for key in observation.keys() - space.keys():
                name = f"observation[{key!r}]"
                text = f"{name} is not in the space, so the policy does not see it"
                yield Breach(name, "undeclared", self.step, text, fatal=False)
        for part in self._fields:
            try:
                yield from self._in_field(part, part.read(observation), is_used)
            except ObservationError as error:
                yield Breach(part.name, "form", self.step, str(error), fatal=is_used)

    def _in_field(self, field: Field, array: np.ndarray, is_used: bool) -> Iterator[Breach]:
        def breach(kind: str, element: int, text: str, fatal: bool) -> Breach:
            index = [int(i) for i in np.unravel_index(element, field.shape)]
            return Breach(field.name, kind, self.step, text, fatal, index, str(flat[element]))

        flat = array.ravel()
        if isinstance(field.space, spaces.Box) and array.dtype != field.space.dtype:
            text = f"{field.name} is {array.dtype} and its space {field.space.dtype}; it is cast"
            yield Breach(field.name, "dtype", self.step, text, fatal=False)
        with np.errstate(over="ignore"):
            values = flat if field.one_hot else flat.astype(np.float32)
        finite = np.isfinite(values)
        if not finite.all():
            element = int(finite.argmin())
            text = f"{field.element_name(element)} is {flat[element]}"
            yield breach("not finite", element, text, fatal=True)
        low, high = (field.low, field.high) if field.one_hot else self._bounds[field.name]
        outside = (values < low) | (values > high) | (field.one_hot & (values != np.floor(values)))
        if (finite & outside).any():
            element = int((finite & outside).argmax())
            name = field.element_name(element)
            text = f"{name} holds {flat[element]}, which is not in {field.space}"
            if not field.one_hot:
                text = past_bound(name, values[element], low[element], high[element])
            yield breach("bounds", element, text, fatal=field.one_hot and is_used)

    def in_outcome(
        self, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Iterator[Breach]:
        if not _is_finite_number(reward):
            text = f"the reward is {reward!s:.200}, not one finite number"
            yield Breach("reward", "value", self.step, text, True, None, f"{reward!s:.200}")
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if not isinstance(flag, bool | np.bool_):
                text = f"{name} is {flag!r:.200}, not a bool"
                yield Breach(name, "type", self.step, text, np.size(flag) != 1, None, str(flag))
        if not isinstance(info, dict):
            yield Breach("info", "type", self.step, f"info is {info!r:.200}, not a dict", False)


class Inspector(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], marks: Marks) -> None:
        super().__init__(env)
        self.findings = Findings(marks.on(env.observation_space, env.action_space)[0])
        self.seconds = 0.0  # in the env's own `step`

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self.findings.note(self.findings.in_observation(observation, is_used=True))
        return observation, info

    def step(self, action: Any) -> Any:
        findings = self.findings
        findings.step += 1
        before = time.perf_counter()
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.seconds += time.perf_counter() - before
        findings.note(findings.in_observation(observation, is_used=not np.all(terminated)))
        findings.note(findings.in_outcome(reward, terminated, truncated, info))
        return observation, reward, terminated, truncated, info


def _is_finite_number(reward: Any) -> bool:
    try:
        return math.isfinite(reward.item() if type(reward) is np.ndarray else reward)
    except (TypeError, ValueError):
        return False


@dataclass
class AgentSurvey:
    observation_space: str
    action_space: str
    action_masks: str | None = None
    decisions: int = 0
    episode_returns: list[float] = field(default_factory=list)


@dataclass
class Survey:
    """Lengths and returns are those of the episodes that ended.

    With several `agents`, they have the spaces, and a return is the mean of theirs. A task without
    an env has `facts` to print, and `details` for the JSON.
    """

    observation_space: str
    action_space: str
    action_masks: str | None = None
    steps: int = 0
    steps_per_second: float | None = None
    episode_lengths: list[int] = field(default_factory=list)
    episode_returns: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    seeding: str | None = None
    breaches: list[Breach] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)
    api: str | None = None
    state_size: int | None = None
    agents: dict[str, AgentSurvey] = field(default_factory=dict)
    facts: list[tuple[str, str]] = field(default_factory=list)  # label and text
    details: dict[str, Any] = field(default_factory=dict)
    chosen: dict[str, Any] = field(default_factory=dict)  # the defaults that followed the env
    has_run_checks: bool = False  # whether it includes those that `train` runs at its start

    @property
    def can_train(self) -> bool:
        return not any(breach.fatal for breach in self.breaches)


def survey(source: EnvSource) -> Survey:
    env = source.make()
    inspector = None if isinstance(env, VectorEnv) else Inspector(env, source.reading.marks)
    plain = PythonBatch([env], source.reading) if inspector else VectorBatch(env, source.reading)
    envs = PythonBatch([inspector], source.reading) if inspector else plain
    result = Survey(str(envs.encoder.space), str(envs.decoder.space))
    with contextlib.closing(envs):
        _explore(envs, inspector, result)
        report = envs.take_report()
        result.action_masks = envs.mask_source
        result.notices = design_notices(envs) | report.notices
        counted = {name.rpartition("/")[0] for name in report.tallies}
        for key in source.reading.info_keys:
            if key not in counted:
                result.notices.setdefault(f"info {key}", never_counted(key))
        if inspector:  # it has said these more fully
            result.notices = beside_breaches(result.notices)
            result.breaches += inspector.findings.breaches.values()
        if result.can_train:
            check_seeding(plain, result)
    if result.can_train and not result.episode_lengths and envs.time_limit is None:
        result.notices["endless"] = (
            f"No episode ended in {result.steps // envs.size:,} steps of random actions, and the "
            "env declares no time limit. If it can go on for ever, set max_episode_steps."
        )
    result.breaches.sort(key=lambda breach: (not breach.fatal, breach.step))
    return result


def beside_breaches(notices: dict[str, str]) -> dict[str, str]:
    """The notices without those that repeat a breach that an `Inspector` lists."""
    listed = ("bounds of", "last observation", "breach: ")
    return {subject: text for subject, text in notices.items() if not subject.startswith(listed)}


def _explore(envs: EnvBatch, inspector: Inspector | None, result: Survey) -> None:
    """After a failure the env is reset, to find whatever else is wrong."""
    rng, deadline = np.random.default_rng(0), time.monotonic() + SECONDS
    failures: dict[str, Breach] = {}
    seconds = 0.0
    for attempt in range(_MOST_FAILURES):
        returns, lengths = np.zeros(envs.size), np.zeros(envs.size, int)
        try:
            envs.reset([attempt])
            while not result.steps or (result.steps < MOST_STEPS and time.monotonic() < deadline):
                values, before = envs.random_values(rng), time.perf_counter()
                envs.step(values)
                seconds += time.perf_counter() - before
                result.steps += int(envs.is_transition.sum())
                result.rewards += envs.rewards[envs.is_transition].tolist()
                returns, lengths = returns + envs.rewards, lengths + envs.is_transition
                ended = envs.terminated | envs.truncated
                result.episode_returns += returns[ended].tolist()
                result.episode_lengths += lengths[ended].tolist()
                returns[ended] = lengths[ended] = 0
            break
        except RunError as error:
            if inspector is None or inspector.findings.last_fatal_step != envs.steps_taken:
                kind = type(error.__cause__).__name__ if error.__cause__ else "fault"
                breach = Breach("env", kind, envs.steps_taken, str(error), fatal=True, count=0)
                failures.setdefault(kind, breach).count += 1
        if inspector is None or time.monotonic() > deadline:  # a vector env may have lost a worker
            break
    result.breaches += failures.values()
    if result.steps:
        result.steps_per_second = result.steps / (inspector.seconds if inspector else seconds)


def check_seeding(envs: Batch, result: Survey) -> None:
    """See whether a seed repeats what the env shows, under the same actions each time."""
    # A slow env gets as many steps as it takes in a fraction of a second.
    steps = max(1, min(_REPLAY_STEPS, result.steps // envs.size // 10))

    def trace(seed: int) -> list[bytes]:
        rng, seen = np.random.default_rng(0), []
        envs.reset([seed])
        for _ in range(steps):
            seen += envs.step_as_bytes()
            envs.step_at_random(rng)
        return [*seen, envs.step_as_bytes()[-1]]  # and the last rewards

    def trace_with_global_seed() -> list[bytes]:
        with global_generators_seeded(0, Episodes.REPORT):
            return trace(0)

    try:
        first, again, other = trace(0), trace(0), trace(1)
        if first == again:
            result.seeding = "no randomness" if first == other else "works"
        else:
            is_global = trace_with_global_seed() == trace_with_global_seed()
            result.seeding = "global generators" if is_global else "broken"
    except RunError as error:
        result.breaches.append(Breach("env", "fault", envs.steps_taken, str(error), fatal=True))
