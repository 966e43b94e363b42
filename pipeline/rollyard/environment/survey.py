"""Running an env with random actions, to measure it and to find its faults."""

import contextlib
import time
from dataclasses import dataclass, field

import numpy as np
from gymnasium.vector import VectorEnv

from rollyard.environment.batch import EnvBatch
from rollyard.environment.check import design_notices
from rollyard.environment.inspector import Breach, Inspector
from rollyard.environment.python_batch import PythonBatch
from rollyard.environment.report import never_counted
from rollyard.environment.seeds import Episodes, global_generators_seeded
from rollyard.environment.source import EnvSource
from rollyard.environment.vector_batch import VectorBatch
from rollyard.errors import RunError

_SECONDS, _MOST_STEPS, _MOST_FAILURES = 3.0, 5000, 20
_REPLAY_STEPS = 200


@dataclass
class Survey:
    """Lengths and returns are those of the episodes that ended."""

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

    @property
    def can_train(self) -> bool:
        return not any(breach.fatal for breach in self.breaches)


def survey(source: EnvSource) -> Survey:
    env = source.make()
    inspector = None if isinstance(env, VectorEnv) else Inspector(env)
    plain = PythonBatch([env], source.reading) if inspector else VectorBatch(env, source.reading)
    envs = PythonBatch([inspector], source.reading) if inspector else plain
    found = Survey(str(envs.encoder.space), str(envs.decoder.space))
    with contextlib.closing(envs):
        _explore(envs, inspector, found)
        report = envs.take_report()
        found.action_masks, found.notices = envs.mask_source, design_notices(envs) | report.notices
        counted = {name.rpartition("/")[0] for name in report.tallies}
        for key in source.reading.info_keys:
            if key not in counted:
                found.notices.setdefault(f"info {key}", never_counted(key))
        if inspector:  # it has said these more fully
            found.notices = beside_breaches(found.notices)
            found.breaches += inspector.breaches.values()
        if found.can_train:
            _replay(plain, found)
    if found.can_train and not found.episode_lengths and envs.time_limit is None:
        found.notices["endless"] = (
            f"No episode ended in {found.steps // envs.size:,} steps of random actions, and the "
            "env declares no time limit. If it can go on for ever, set max_episode_steps."
        )
    found.breaches.sort(key=lambda breach: (not breach.fatal, breach.step))
    return found


def beside_breaches(notices: dict[str, str]) -> dict[str, str]:
    """Without those on what an `Inspector` lists."""
    listed = ("bounds of", "last observation")
    return {subject: text for subject, text in notices.items() if not subject.startswith(listed)}


def _explore(envs: EnvBatch, inspector: Inspector | None, found: Survey) -> None:
    """After a failure the env is reset, to find whatever else is wrong."""
    rng, deadline = np.random.default_rng(0), time.monotonic() + _SECONDS
    failures: dict[str, Breach] = {}
    seconds = 0.0
    for attempt in range(_MOST_FAILURES):
        returns, lengths = np.zeros(envs.size), np.zeros(envs.size, int)
        try:
            envs.reset([attempt])
            while not found.steps or (found.steps < _MOST_STEPS and time.monotonic() < deadline):
                values, before = envs.random_values(rng), time.perf_counter()
                envs.step(values)
                seconds += time.perf_counter() - before
                found.steps += int(envs.real.sum())
                found.rewards += envs.rewards[envs.real].tolist()
                returns, lengths = returns + envs.rewards, lengths + envs.real
                ended = envs.terminated | envs.truncated
                found.episode_returns += returns[ended].tolist()
                found.episode_lengths += lengths[ended].tolist()
                returns[ended] = lengths[ended] = 0
            break
        except RunError as error:
            if inspector is None or inspector.last_fatal_step != envs.steps_taken:
                kind = type(error.__cause__).__name__ if error.__cause__ else "fault"
                breach = Breach("env", kind, envs.steps_taken, str(error), fatal=True, count=0)
                failures.setdefault(kind, breach).count += 1
        if inspector is None or time.monotonic() > deadline:  # a vector env may have lost a worker
            break
    found.breaches += failures.values()
    if found.steps:
        found.steps_per_second = found.steps / (inspector.seconds if inspector else seconds)


def _replay(envs: EnvBatch, found: Survey) -> None:
    """See whether a seed repeats what it does."""
    # A slow env gets as many steps as it takes in a fraction of a second.
    steps = max(1, min(_REPLAY_STEPS, found.steps // envs.size // 10))

    def trace(seed: int) -> list[bytes]:
        rng, seen = np.random.default_rng(0), []
        envs.reset([seed])
        for _ in range(steps):
            seen += [part.tobytes() for part in (*envs.inputs, envs.rewards)]
            envs.step(envs.random_values(rng))
        return [*seen, envs.rewards.tobytes()]

    def trace_with_global_seed() -> list[bytes]:
        with global_generators_seeded(0, Episodes.REPORT):
            return trace(0)

    try:
        first, again, other = trace(0), trace(0), trace(1)
        if first == again:
            found.seeding = "no randomness" if first == other else "works"
        else:
            repeats = trace_with_global_seed() == trace_with_global_seed()
            found.seeding = "global generators" if repeats else "broken"
    except RunError as error:
        found.breaches.append(Breach("env", "fault", envs.steps_taken, str(error), fatal=True))
