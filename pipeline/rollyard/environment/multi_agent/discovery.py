"""Finding out from random play what an env does not declare: its agents, and who comes back."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollyard.core.errors import InputError, RunError, is_users_failure, user_traceback
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.games import MAX_AGENTS, ParallelGame, in_order
from rollyard.environment.multi_agent.python import PythonGames
from rollyard.environment.multi_agent.seating import Stay, seats_for
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.masks import write_mask
from rollyard.seeds import Episodes, global_generators_seeded

_EPISODES, _STEPS, _STEPS_TO_AN_END, _SECONDS = 8, 300, 3000, 3


def find_seats(env: Any, time_limit: int | None) -> dict[str, int]:
    """`agents.seats` for an RLlib env that lists no agents."""
    rng = np.random.default_rng(0)
    try:
        with global_generators_seeded(0, Episodes.REPORT):
            episodes = [_stays(env, seed, time_limit, rng) for seed in range(_EPISODES)]
    except BaseException as error:
        if isinstance(error, InputError) or not is_users_failure(error):
            raise
        raise InputError(
            "env: it lists no possible_agents, and playing it to find its agents failed:\n"
            f"{user_traceback(error)}"
        ) from error
    if isinstance(env.observation_space, spaces.Dict):
        keys = list(map(str, env.observation_space))
        if all(stays.keys() <= set(keys) for stays in episodes):  # the spaces are by agent
            return dict.fromkeys(in_order(keys), 1)
    seats = seats_for(episodes, MAX_AGENTS)
    named = in_order(each for each in seats if "*" not in each)
    return dict.fromkeys(named, 1) | seats


def _stays(
    env: Any, seed: int, time_limit: int | None, rng: np.random.Generator
) -> dict[str, Stay]:
    observations, infos = env.reset(seed=seed)
    stays = dict.fromkeys(map(str, observations), Stay(0, 0))
    acting, present, decoders = list(observations), set(observations), dict[int, ActionDecoder]()
    for step in range(1, 1 + min(time_limit or _STEPS, _STEPS)):
        actions = {}
        for agent in acting:
            if id(space := env.get_action_space(agent)) not in decoders:
                decoders[id(space)] = ActionDecoder(space)
            shown = observations[agent], infos.get(agent)
            actions[agent] = _random_action(decoders[id(space)], shown, rng)
        observations, rewards, terminations, truncations, infos = env.step(actions)
        present.update(observations)
        for name in map(str, present | {agent for agent, paid in rewards.items() if paid}):
            stays[name] = Stay(stays[name].first if name in stays else step, step)
        if terminations.get("__all__") or truncations.get("__all__"):
            break
        present = {a for a in present if not (terminations.get(a) or truncations.get(a))}
        acting = [agent for agent in observations if agent in present]
    return stays


def _random_action(decoder: ActionDecoder, shown: tuple[Any, Any], rng: np.random.Generator) -> Any:
    masks = np.ones((1, decoder.num_options), bool)
    for holder in shown:
        if masks.size and isinstance(holder, Mapping) and holder.get(MASK_KEY) is not None:
            write_mask(decoder, holder[MASK_KEY], masks[0], MASK_KEY)
    return decoder.to_actions(decoder.to_values(decoder.random_decisions(rng, masks)))[0]


def find_respawning(envs: PythonGames) -> bool | None:
    """`agents.respawn` for a batch of one Parallel env. None if nothing shows it."""
    (game,) = envs.games
    assert isinstance(game, ParallelGame)
    for _ in _random_steps(envs, _STEPS):
        if game.respawns:
            break
    if not (game.respawns or game.keeps_ended_agents):
        return None
    # Where all end at once and stay in `agents`, only playing on shows whether that was the end.
    came_back_alone, game.respawns = bool(game.respawns), True
    all_ended = went_on = False
    emptied: list[bool] = []
    envs.at_last_step = lambda: emptied.append(not game.env.agents)
    with contextlib.suppress(RunError):  # an env need not take a step after its end
        for _ in _random_steps(envs, _STEPS_TO_AN_END):
            if emptied:
                break
            went_on |= all_ended and not envs.terminated.any()
            all_ended |= bool(envs.acting.any() and (envs.terminated >= envs.acting).all())
    if came_back_alone and (emptied or not all_ended):
        return True
    if came_back_alone or (went_on and any(emptied)):
        raise InputError(
            "agents.respawn: this env terminated all its agents at once and kept them in `agents`, "
            "so it is unclear whether its episode was over. Set this to true if they play on until "
            "`agents` is empty, or to false if an agent's termination is final."
        )
    return None


def _random_steps(envs: GameBatch, most: int) -> Iterator[None]:
    rng, deadline = np.random.default_rng(0), time.monotonic() + _SECONDS
    envs.reset([0])
    for _ in range(most):
        envs.step_at_random(rng)
        yield
        if time.monotonic() > deadline:
            return
