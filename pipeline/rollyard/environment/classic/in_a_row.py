"""Tic-tac-toe and Connect Four, with the observations and the moves of PettingZoo's."""

import numba
import numpy as np
from gymnasium import spaces

from rollyard.environment.compiled import CompiledGame


class InARow(CompiledGame):
    """The state is the observation: for each cell, whether the mover and the opponent have it.

    Where pieces `fall`, a move is a column. Otherwise it is a cell.
    """

    def __init__(self, rows: int = 6, columns: int = 7, length: int = 4, fall: bool = True) -> None:
        super().__init__(
            observation_space=spaces.Box(0, 1, (rows, columns, 2), np.int8),
            moves=columns if fall else rows * columns,
            state_size=2 * rows * columns,
            reset=reset,
            move=move,
            parameters=[rows, columns, length, fall],
        )


@numba.njit(cache=True)
def reset(
    state: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observation: np.ndarray,
    mask: np.ndarray,
) -> None:
    mask[:] = True


@numba.njit(cache=True)
def move(
    state: np.ndarray,
    action: int,
    parameters: np.ndarray,
    observation: np.ndarray,
    mask: np.ndarray,
) -> tuple[float, bool]:
    rows, columns, cell = int(parameters[0]), int(parameters[1]), action
    while parameters[3] and cell + columns < rows * columns and _is_free(state, cell + columns):
        cell += columns
    state[2 * cell] = 1
    has_won = _longest_line(state, rows, columns, cell) >= parameters[2]
    for own in range(0, len(state), 2):  # now it is the other player's view
        state[own], state[own + 1] = state[own + 1], state[own]
        observation[own], observation[own + 1] = state[own], state[own + 1]
    is_full = True
    for option in range(len(mask)):  # a column's number is also that of its top cell
        mask[option] = _is_free(state, option)
        is_full = is_full and not mask[option]
    return (1.0 if has_won else 0.0), has_won or is_full


@numba.njit(cache=True)
def _is_free(state: np.ndarray, cell: int) -> bool:
    return bool(state[2 * cell] + state[2 * cell + 1] == 0)


@numba.njit(cache=True)
def _longest_line(state: np.ndarray, rows: int, columns: int, cell: int) -> int:
    """Of the mover's pieces, through that cell."""
    longest = 0
    for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
        count = 1
        for way in (1, -1):
            row, column = cell // columns + way * down, cell % columns + way * right
            while 0 <= row < rows and 0 <= column < columns and state[2 * (row * columns + column)]:
                count, row, column = count + 1, row + way * down, column + way * right
        longest = max(longest, count)
    return longest
