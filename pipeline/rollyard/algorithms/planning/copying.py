"""Whether AlphaZero may look ahead in a game by copying it."""

import pickle
from typing import Any

import numpy as np

from rollyard.core.errors import user_traceback
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.seeds import generators_of, global_generators_mark
from rollyard.tree_search.rules import compiled_version, copy_of, move_in, read

# A few long games try the copies. Many short ones find two deals that look the same to a player.
_LONG_GAMES, _LONG_MOVES, _SHORT_GAMES, _SHORT_MOVES = 6, 100, 300, 4
_UNFAIR = "So the game has chance or hidden information, which a copy would give away"


def why_it_cannot_look_ahead(
    env: Any, encoder: ObservationEncoder, decoder: ActionDecoder
) -> str | None:
    """Found from random play. It changes `env`."""

    def shown(each: Any) -> tuple[bytes, np.ndarray]:
        row = encoder.blank(1, decoder.num_options).at(0)
        read(each, encoder, decoder, row)
        return row.features.tobytes() + row.masks.tobytes(), row.masks

    def outcome(each: Any, option: int) -> tuple[float, int, bytes]:
        (action,) = decoder.to_actions(decoder.to_values(np.array([[option]])))
        reward, sign = move_in(each, action)
        return reward, sign, shown(each)[0] if sign else b""

    # By all that a player has seen and done, up to and with a move.
    known: dict[tuple[Any, ...], tuple[float, int, bytes]] = {}
    for seed in range(_LONG_GAMES + _SHORT_GAMES):
        env.reset(seed=seed)
        is_long, moves = seed < _LONG_GAMES, list[int]()
        histories: dict[Any, tuple[Any, ...]] = {agent: (agent,) for agent in env.possible_agents}
        rng = np.random.default_rng([1, seed // 2])  # two deals in a row get the same moves
        for _ in range(_LONG_MOVES if is_long else _SHORT_MOVES):
            mover, (before, mask) = env.agent_selection, shown(env)
            moves.append(int(rng.choice(np.flatnonzero(mask))))
            histories[mover] += before, moves[-1]
            copied = None
            if is_long and compiled_version(env) is None:
                try:
                    copied = outcome(copy_of(env), moves[-1])
                except Exception as error:
                    return f"making a copy failed:\n{user_traceback(error).rstrip()}"
                if shown(env)[0] != before:
                    return "a move in the copy changed the env itself, so the two share their state"
            luck = _state_of_generators(env) if is_long else None
            result = outcome(env, moves[-1])
            if is_long and luck != _state_of_generators(env):
                return f"a move drew a random number. {_UNFAIR}"
            if copied not in (None, result):
                return f"after the moves {moves!s:.200}, the copy and the env differ"
            if known.setdefault(histories[mover], result) != result:
                return f"a player saw and did the same in two games, with other results. {_UNFAIR}"
            if not result[1]:
                break
    return None


def _state_of_generators(env: Any) -> tuple[bytes, int]:
    core = getattr(env, "unwrapped", env)
    own = [vars(core)[name] for name in generators_of(core)]
    return pickle.dumps(own), global_generators_mark()
