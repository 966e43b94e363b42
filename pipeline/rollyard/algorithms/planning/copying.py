"""Whether AlphaZero may look ahead in a game by copying it."""

from typing import Any

import numpy as np

from rollyard.core.errors import user_traceback
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.tree_search.rules import compiled_version, copy_of, move_in, read

# A few long games try the copies. Many short ones find two deals that look the same to a player.
_LONG_GAMES, _LONG_MOVES, _SHORT_GAMES, _SHORT_MOVES = 5, 100, 200, 4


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

    known: dict[tuple[bytes, tuple[int, ...]], tuple[float, int, bytes]] = {}
    for seed in range(_LONG_GAMES + _SHORT_GAMES):
        env.reset(seed=seed)
        is_long, moves = seed < _LONG_GAMES, tuple[int, ...]()
        rng = np.random.default_rng(1000 + (seed if is_long else seed % _LONG_GAMES))
        for _ in range(_LONG_MOVES if is_long else _SHORT_MOVES):
            before, mask = shown(env)
            moves += (int(rng.choice(np.flatnonzero(mask))),)
            copied = None
            if is_long and compiled_version(env) is None:
                try:
                    copied = outcome(copy_of(env), moves[-1])
                except Exception as error:
                    return f"that failed:\n{user_traceback(error)}\n"
                if shown(env)[0] != before:
                    return "a move in the copy changed the env itself, so the two share their state"
            found = outcome(env, moves[-1])
            if copied not in (None, found):
                return f"after the moves {list(moves)!s:.200}, the copy and the env differ"
            if known.setdefault((before, moves), found) != found:
                return (
                    "the same moves from the same observation led to different results. So the "
                    "game has chance or hidden information, which a copy would give away"
                )
            if not found[1]:
                break
    return None
