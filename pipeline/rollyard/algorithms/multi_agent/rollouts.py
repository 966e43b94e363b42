"""From the steps of a game to each agent's own transitions, in the form that one agent has them.

An agent's transition runs from one of its decisions to its next, or to the end of its episode. Its
reward is the sum of all that the agent got in between, and it is discounted as one step. Where the
env pays an agent that has left, its last transition lasts until the whole game is over.
"""

import copy
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollyard.algorithms.multi_agent.collector import Record
from rollyard.algorithms.multi_agent.identity import Identities
from rollyard.algorithms.multi_agent.states import StateTable, pointing_to
from rollyard.environment.spaces.inputs import Inputs
from rollyard.kernels import kernel
from rollyard.sampling.collector import tally
from rollyard.sampling.rollout import Rollout


class Rollouts(Protocol):
    """Turns records into what a learner takes, and may carry something over to the next."""

    def of(self, record: Record, states: StateTable) -> Rollout: ...

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


class _Turns(NamedTuple):
    """The part of a `Record` for one policy, as [time, columns]."""

    acting: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class _Waiting(NamedTuple):
    """For each column, a decision whose transition had not ended when the last rollout did."""

    is_open: np.ndarray
    rewards: np.ndarray  # so far
    inputs: Inputs
    raw_actions: np.ndarray
    log_probs: np.ndarray
    states: Any  # of the open columns alone
    has_left: np.ndarray | None  # None unless the env pays late


class AgentRollouts:
    """The rollouts of the policy `index`, with a column for each of its agents in each env.

    A column's transitions lie at the end of the rollout, after rows that hold none. With
    `with_states`, a row's last feature is the place of its state in the `StateTable`.
    """

    def __init__(
        self,
        index: int,
        places: slice,
        identities: Identities,
        gamma: float,
        reward_limit: float,
        with_states: bool,
    ) -> None:
        self._index, self._places, self._with_states = index, places, with_states
        self._identities, self._gamma, self._reward_limit = identities, gamma, reward_limit
        self._waiting: _Waiting | None = None
        self._sums = np.zeros((0, 3))  # as in a `Collector`

    def of(self, record: Record, states: StateTable) -> Rollout:
        inputs, raw_actions, log_probs, final_inputs = record.policies[self._index]
        steps, columns = log_probs.shape
        agents, envs = np.divmod(everyone := np.arange(columns), record.ended.shape[1])
        turns = _Turns._make(
            part[:, self._places].reshape(-1, columns).copy() for part in record[1:5]
        )
        waiting = self._waiting_before(record)
        is_open, rewards, has_left = waiting.is_open, waiting.rewards, waiting.has_left
        if has_left is None and record.pays_late:
            has_left = np.zeros(columns, bool)
        if has_left is not None:
            _postpone_ends(turns, record.ended[:, envs], has_left)
        waiting_rows = np.zeros(columns, np.int64)
        waiting_rows[is_open] = states.add(waiting.states)
        # In these, time 0 is the decision that was waiting.
        inputs = Inputs._make(map(_after, waiting.inputs, inputs))
        raw_actions, log_probs = (
            _after(waiting.raw_actions, raw_actions),
            _after(waiting.log_probs, log_probs),
        )

        rollout = Rollout.blank(inputs.at(0), raw_actions.shape[2], steps)
        times, end_times = np.zeros((2, steps + 1, columns), np.int64)
        _find_transitions(turns, is_open, rewards, rollout.without_items(), times, end_times)
        chosen, cut = (times[:-1], everyone), rollout.truncated.nonzero()[1]
        ends = end_times[:-1][rollout.truncated]
        shown = self._identities.added_to(inputs.at((times, everyone)), agents)
        finals = self._identities.added_to(final_inputs.at((ends, cut)), agents[cut])
        rows = np.where(times, (times - 1) * record.ended.shape[1] + envs, waiting_rows)
        if self._with_states:
            shown = pointing_to(shown, rows)
            finals = pointing_to(finals, states.finals[ends, envs[cut]])
        rollout = rollout._replace(
            inputs=shown,
            raw_actions=raw_actions[chosen],
            log_probs=log_probs[chosen],
            final_inputs=finals,
        ).contiguous()
        last = np.where(is_open, times[-1], 0), everyone
        open_actions = inputs.at(last), raw_actions[last], log_probs[last]
        open_states = states.at(rows[-1, is_open])
        self._waiting = _Waiting(is_open, rewards, *open_actions, open_states, has_left)
        tally(rollout.without_items(), self._sums, self._gamma, self._reward_limit)
        return rollout

    def get_state(self) -> Any:
        return copy.deepcopy((self._waiting and tuple(self._waiting), self._sums))

    def set_state(self, state: Any) -> None:
        waiting, self._sums = copy.deepcopy(state)
        self._waiting = waiting and _Waiting._make(waiting)

    def _waiting_before(self, record: Record) -> _Waiting:
        inputs, raw_actions, log_probs, _ = record.policies[self._index]
        if (waiting := self._waiting) is None:
            self._sums = np.zeros((columns := log_probs.shape[1], 3))
            blank = inputs.at(0), raw_actions[0], log_probs[0], record.states[0, :0], None
            return _Waiting(np.zeros(columns, bool), np.zeros(columns), *blank)
        if inputs.items.size:
            return waiting
        # A checkpoint from before there were sets has no such part.
        return waiting._replace(inputs=waiting.inputs._replace(items=inputs.items[0]))


def _postpone_ends(turns: _Turns, is_over: np.ndarray, has_left: np.ndarray) -> None:
    """Move an agent's end to that of the game, or to the step before it joins again.

    All that it is still paid then counts, so even one that was truncated has no value left.
    """
    for t, (terminated, truncated) in enumerate(zip(*turns[2:], strict=True)):
        is_settled = is_over[t] | turns.acting[t + 1]
        has_left |= (terminated | truncated) & ~is_settled
        terminated[has_left], truncated[has_left] = is_settled[has_left], False
        has_left &= ~is_settled


@kernel
def _find_transitions(
    turns: _Turns,
    is_open: np.ndarray,
    open_rewards: np.ndarray,
    rollout: Rollout,
    times: np.ndarray,
    end_times: np.ndarray,
) -> None:
    """Go back through each column, and fill in the rollout's rewards and flags from its end.

    `times` gets 1 + the step of each row's decision, or 0 for the one that was waiting. Its last
    row is what the last transition leads to. That is a decision which is about to be made, or one
    that now waits. `end_times` gets the step that ended an episode.
    """
    steps, columns = turns.rewards.shape
    rollout.rewards[:] = rollout.terminated[:] = rollout.truncated[:] = rollout.is_transition[:] = 0
    for column in range(columns):
        was_open, earlier_rewards = is_open[column], open_rewards[column]
        is_open[column], times[steps, column] = False, steps + 1
        row, reward, end_time = steps, 0.0, 0
        is_complete, terminated, truncated = turns.acting[steps, column], False, False
        for t in range(steps - 1, -2, -1):
            if t >= 0 and (turns.terminated[t, column] or turns.truncated[t, column]):
                terminated, truncated = turns.terminated[t, column], turns.truncated[t, column]
                is_complete, reward, end_time = True, 0.0, t
            reward += turns.rewards[t, column] if t >= 0 else earlier_rewards
            if not (turns.acting[t, column] if t >= 0 else was_open):
                continue
            if is_complete:
                row -= 1
                rollout.rewards[row, column], rollout.is_transition[row, column] = reward, True
                rollout.terminated[row, column] = terminated
                rollout.truncated[row, column] = truncated
                end_times[row, column] = end_time
            else:
                is_open[column], open_rewards[column] = True, reward
            times[row, column] = t + 1
            is_complete, terminated, truncated, reward = True, False, False, 0.0


def _after(first: np.ndarray, rest: np.ndarray) -> np.ndarray:
    return np.concatenate([first[None], rest])
