"""Playing a game with random actions, to measure each agent and to find breaches of the API."""

import contextlib
import time
from dataclasses import replace

import numpy as np

from rollyard.core.errors import RunError
from rollyard.environment.checks.survey import (
    MOST_STEPS,
    SECONDS,
    AgentSurvey,
    Breach,
    Findings,
    Survey,
    check_seeding,
)
from rollyard.environment.multi_agent.python import PythonGames
from rollyard.environment.multi_agent.source import GameSource


def survey(source: GameSource) -> Survey:
    with contextlib.closing(source.plain_batch(game := source.game(), 1)) as envs:
        agents = {
            name: AgentSurvey(str(seen), str(done)) for name, (seen, done) in envs.spaces.items()
        }
        result = Survey("", "", api=game.api, agents=agents)
        findings = [Findings(seat.encoder.space) for seat in envs.seats]
        try:
            _explore(envs, result, findings)
            check_seeding(envs, result)
        except RunError as error:
            result.breaches.append(Breach("env", "fault", envs.steps_taken, str(error), fatal=True))
        if result.can_train:
            _look_at_state(envs, result)
    result.breaches += [
        Breach("env", subject, 0, f"{text}.", fatal=False)
        for subject, text in game.breaches.items()
    ]
    for name, own in zip(envs.agents, findings, strict=True):
        agents[name].action_masks = envs.mask_sources.get(name)
        result.breaches += [
            replace(each, field=f"{name}: {each.field}", text=f"for {name}, {each.text}")
            for each in own.breaches.values()
        ]
    if result.can_train:
        _add_notices(envs, result)
    result.breaches.sort(key=lambda breach: (not breach.fatal, breach.step))
    return result


def _explore(envs: PythonGames, result: Survey, findings: list[Findings]) -> None:
    rng, deadline, seconds = np.random.default_rng(0), time.monotonic() + SECONDS, 0.0
    envs.reset([0])
    while not result.steps or (result.steps < MOST_STEPS and time.monotonic() < deadline):
        for place in envs.acting[:, 0].nonzero()[0].tolist():
            own = findings[place]
            own.step = result.steps
            own.note(own.in_observation(envs.raw(place, 0).observation, is_used=True))
            result.agents[envs.agents[place]].decisions += 1
        envs.decide_at_random(rng)
        before = time.perf_counter()
        envs.step()
        seconds += time.perf_counter() - before
        result.steps += 1
        result.steps_per_second = result.steps / seconds
        result.rewards += envs.rewards[:, 0].tolist()
        for _, returns, length in envs.finished:
            result.episode_lengths.append(length)
            took_part = np.flatnonzero(~np.isnan(returns)).tolist()
            result.episode_returns.append(float(returns[took_part].sum()) / max(len(took_part), 1))
            for place in took_part:
                result.agents[envs.agents[place]].episode_returns.append(float(returns[place]))


def _look_at_state(envs: PythonGames, result: Survey) -> None:
    try:
        state = envs.games[0].state()
    except Exception as error:
        text = f"state() raised {error!r:.200}. Only mappo, qmix and maddpg call it."
        result.breaches.append(Breach("env", "state", result.steps, text, fatal=False))
    else:
        result.state_size = None if state is None else len(state)


def _add_notices(envs: PythonGames, result: Survey) -> None:
    if idle := [name for name, agent in result.agents.items() if not agent.decisions]:
        result.notices["idle"] = f"These never acted in random play: {', '.join(idle):.300}."
    if not result.episode_lengths and envs.time_limit is None:
        result.notices["endless"] = (
            f"No episode ended in {result.steps:,} steps of random actions. If the env can go on "
            "for ever, set max_episode_steps."
        )
