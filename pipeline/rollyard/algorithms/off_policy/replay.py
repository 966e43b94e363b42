"""The replay buffer: a ring of steps for each env, and a sum tree to draw from them.

Row `slot * envs + env` holds one observation, and what was done there. The next observation is that
env's next row, and the older frames of a stack are its earlier rows, so each is stored once. An
episode's last observation takes a row of its own, unless it terminated and nothing needs it.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rollyard.environment.spaces.inputs import Inputs
from rollyard.kernels import kernel, kernel_inlined, specialize
from rollyard.sampling.rollout import Rollout

if TYPE_CHECKING:
    from rollyard.sampling.costs import Costs

# What came of a row's observation.
NO_STEP, WENT_ON, TERMINATED = range(3)
# Schaul et al. (2016), arXiv:1511.05952. The floor keeps every step within reach.
_PRIORITY_POWER, _LEAST_ERROR = 0.6, 1e-4


class Columns(NamedTuple):
    """[rows, ...] arrays."""

    features: np.ndarray  # of the newest frame alone, and not normalised
    pixels: np.ndarray
    masks: np.ndarray
    raw_actions: np.ndarray
    rewards: np.ndarray
    bonuses: np.ndarray
    outcomes: np.ndarray
    ages: np.ndarray  # how many rows of its episode come before it
    costs: np.ndarray  # [rows, bounds]
    serials: np.ndarray  # [rows, 1] if there are sets: which of its rollout's observations it is


class Rings(NamedTuple):
    columns: Columns
    frames: int
    written: np.ndarray  # [envs]: rows so far, the overwritten ones included
    lengths: np.ndarray  # [envs]: of the episode in flight
    # Node i is the sum of nodes 2i and 2i + 1, and the second half are the rows' priorities. A row
    # that is no whole transition has none. Node 0 is spare, and holds the highest priority so far.
    tree: np.ndarray


class Minibatch(NamedTuple):
    """The target of a row is `rewards + discounts * value(next_inputs)`."""

    inputs: Inputs
    raw_actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_inputs: Inputs
    weights: np.ndarray  # of importance sampling
    rows: np.ndarray
    next_rows: np.ndarray

    def at(self, rows: slice) -> "Minibatch":
        """Views of those rows."""
        return Minibatch._make(
            part.at(rows) if isinstance(part, Inputs) else part[rows] for part in self
        )

    def without_items(self) -> "Minibatch":
        inputs, next_inputs = self.inputs.without_items(), self.next_inputs.without_items()
        return self._replace(inputs=inputs, next_inputs=next_inputs)


class Returns(NamedTuple):
    """How the steps that follow a row add up."""

    n_step: int = 1
    gamma: float = 1.0
    reward_weight: float = 1.0
    bonus_weight: float = 0.0
    reward_level: float = 0.0  # is subtracted from each reward
    prices: np.ndarray = np.zeros(0)  # of the costs


class ReplayBuffer:
    """`frame` gives the widths of one observation. Rows that are still empty take no memory."""

    def __init__(
        self, size: int, envs: int, frame: Inputs, actions: int, frames: int, bounds: int = 0
    ) -> None:
        # Beside its steps, a ring holds the newest observation and the oldest step's frames.
        rows = envs * (-(-size // envs) + frames)
        self._frame, self._actions = frame, actions
        features, pixels, masks, _, self._items = frame.map(
            lambda part: np.zeros((rows, part.shape[1]), part.dtype)
        )
        rewards, bonuses = np.zeros(rows, np.float32), np.zeros(rows, np.float32)
        outcomes, ages = np.zeros(rows, np.int8), np.zeros(rows, np.int32)
        widths = actions, bounds, min(frame.items.shape[1], 1)
        raw, costs, serials = (np.zeros((rows, width), np.float32) for width in widths)
        columns = Columns(
            features, pixels, masks, raw, rewards, bonuses, outcomes, ages, costs, serials
        )
        tree = np.zeros(2 << (rows - 1).bit_length())
        tree[0] = 1
        written, lengths = np.zeros((2, envs), np.int64)
        self.rings = Rings(columns, frames, written, lengths, tree)
        batch, doubles = self.blank(1).without_items(), np.zeros(1)
        rollout = Rollout.blank(batch.inputs, actions, 1)
        outputs = rollout.lengths
        self._add = specialize(
            _add, self.rings, rollout, rollout.is_transition, doubles[None], 0, 1.0, outputs
        )
        self._draw = specialize(fill_minibatch, self.rings, doubles, Returns(), 0, batch)

    @property
    def is_empty(self) -> bool:
        return bool(self.rings.tree[1] == 0)

    def blank(self, size: int) -> Minibatch:
        frames, (features, pixels, masks, _, items) = self.rings.frames, self._frame
        inputs, next_inputs = (
            Inputs(
                np.zeros((size, frames * features.shape[1]), np.float32),
                np.zeros((size, frames * pixels.shape[1]), np.uint8),
                np.ones((size, masks.shape[1]), bool),
                np.zeros((size, 0), np.float32),
                np.zeros((size, items.shape[1]), items.dtype),
            )
            for _ in range(2)
        )
        rewards, discounts, weights = np.ones((3, size), np.float32)
        raw_actions = np.zeros((size, self._actions), np.float32)
        rows, next_rows = np.zeros((2, size), np.int64)
        return Minibatch(
            inputs, raw_actions, rewards, discounts, next_inputs, weights, rows, next_rows
        )

    def add(
        self, rollout: Rollout, bonuses: np.ndarray, first_env: int, reward_limit: float
    ) -> np.ndarray:
        """The rollout of the envs from `first_env` on. Its steps get the highest priority.

        Returns the row of each step, as [time, env], with -1 for a step that is no transition.
        """
        rows = np.full(rollout.is_transition.shape, -1)
        rest = rollout.has_final, bonuses, first_env, reward_limit, rows
        if not self._items.size:
            self._add(self.rings, rollout, *rest)
            return rows
        # The kernel stores a number in place of each observation's sets.
        shown, finals, written = rollout.inputs, rollout.final_inputs, self.rings.written
        items = np.concatenate([shown.items.reshape(-1, self._items.shape[1]), finals.items])
        serials, before = np.arange(len(items), dtype=np.float32)[:, None], written.copy()
        first_final = len(items) - len(finals.items)
        numbered = rollout._replace(
            inputs=shown._replace(items=serials[:first_final].reshape(*shown.items.shape[:2], 1)),
            final_inputs=finals._replace(items=serials[first_final:]),
        )
        self._add(self.rings, numbered, *rest)
        for env, slots in enumerate(map(np.arange, before, written)):
            new = (slots * len(written) + env) % len(self._items)
            self._items[new] = items[self.rings.columns.serials[new, 0].astype(np.int64)]
        return rows

    def keep_costs(self, rows: np.ndarray, costs: "Costs") -> None:
        """Refund what those rows were charged, since each draw charges the prices of its time."""
        columns, is_stored = self.rings.columns, rows >= 0
        columns.costs[rows[is_stored]] = costs.steps[is_stored]
        columns.rewards[rows[is_stored]] += costs.charges[is_stored]

    def draw(
        self, uniforms: np.ndarray, returns: Returns, batch: Minibatch, single_steps: int = 0
    ) -> None:
        """Fill `batch` with a step for each of `uniforms`, drawn in proportion to priority.

        The first `single_steps` of them look only one step ahead. It overwrites `uniforms`.
        """
        if not self._items.size:
            self._draw(self.rings, uniforms, returns, single_steps, batch)
            return
        self._draw(self.rings, uniforms, returns, single_steps, batch.without_items())
        batch.inputs.items[:] = self._items[batch.rows]
        batch.next_inputs.items[:] = self._items[batch.next_rows]

    def weigh(self, batch: Minibatch, power: float) -> None:
        """Set its weights to undo the priorities: wholly at a `power` of 1. The largest is 1."""
        tree = self.rings.tree
        priorities = tree[len(tree) // 2 + batch.rows]
        batch.weights[:] = (priorities.min() / priorities) ** power

    def prioritize(self, rows: np.ndarray, errors: np.ndarray) -> None:
        _prioritize(self.rings.tree, rows, errors)

    def later_rows(self, rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """For each of `rows`, one of the later observations of its episode, all equally likely."""
        later = np.empty_like(rows)
        _find_later_rows(self.rings, rows, uniforms, later)
        return later

    def get_state(self) -> dict[str, Any]:
        """Views of the rows that are in use."""
        columns, _, written, lengths, tree = self.rings
        used = min(int(written.max()) * len(written), len(columns.rewards))
        rings = [written, lengths, tree[len(tree) // 2 :][:used], tree[0]]
        return {name: column[:used] for name, column in columns._asdict().items()} | {
            "rings": rings,
            "items": self._items[:used],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """For a buffer of the same shape, which has held no other steps."""
        columns, _, written, lengths, tree = self.rings
        if self._items.size:
            if state["masks"].shape[1] != columns.masks.shape[1]:
                return  # a later stage has room for another number of items, and starts empty
            self._items[: len(state["items"])] = state["items"]
        for name, column in columns._asdict().items():
            if column.size:
                column[: len(state[name])] = state[name]
        written[:], lengths[:], priorities, tree[0] = state["rings"]
        first, nodes = len(tree) // 2, priorities
        while first:
            tree[first : first + len(nodes)] = nodes
            first, nodes = first // 2, np.add.reduceat(nodes, np.arange(0, len(nodes), 2))


@kernel
def _add(
    rings: Rings,
    rollout: Rollout,
    has_final: np.ndarray,
    bonuses: np.ndarray,
    first_env: int,
    reward_limit: float,
    rows: np.ndarray,
) -> None:
    columns, finals = rings.columns, 0
    features, pixels, masks, _, serials = rollout.inputs
    last = rollout.final_inputs
    for t in range(len(has_final)):
        for i in range(has_final.shape[1]):
            if not rollout.is_transition[t, i]:
                continue
            env, length = first_env + i, rollout.lengths[t, i]
            # Otherwise the step follows on from this env's newest row.
            if length == 1 or length != rings.lengths[env] + 1:
                _append(rings, env, features[t, i], pixels[t, i], masks[t, i], serials[t, i], 0)
            rows[t, i] = row = _newest_row(rings, env)
            _copy(columns.raw_actions[row], rollout.raw_actions[t, i])
            columns.rewards[row] = min(max(rollout.rewards[t, i], -reward_limit), reward_limit)
            columns.bonuses[row] = bonuses[t, i]
            columns.outcomes[row] = TERMINATED if rollout.terminated[t, i] else WENT_ON
            age, rings.lengths[env] = columns.ages[row] + 1, 0
            # Where the start of an episode is missing, so are the frames of the next few steps.
            if age >= min(length, rings.frames):
                _set_priority(rings.tree, row, rings.tree[0])
            if has_final[t, i]:
                _append(
                    rings,
                    env,
                    last[0][finals],
                    last[1][finals],
                    last[2][finals],
                    last[4][finals],
                    age,
                )
                finals += 1
            elif not rollout.terminated[t, i]:
                then = t + 1, i
                _append(rings, env, features[then], pixels[then], masks[then], serials[then], age)
                rings.lengths[env] = length


@kernel
def _append(
    rings: Rings,
    env: int,
    features: np.ndarray,
    pixels: np.ndarray,
    mask: np.ndarray,
    serial: np.ndarray,
    age: int,
) -> None:
    """Write the newest frame of these stacks over the env's oldest row."""
    columns, envs = rings.columns, len(rings.written)
    rings.written[env] += 1
    row = _newest_row(rings, env)
    _copy(columns.features[row], features[len(features) - columns.features.shape[1] :])
    _copy(columns.pixels[row], pixels[len(pixels) - columns.pixels.shape[1] :])
    _copy(columns.masks[row], mask)
    _copy(columns.serials[row], serial)
    columns.outcomes[row], columns.ages[row] = NO_STEP, age
    # The last of the rows whose stacks may have held the old frame. The others went before it.
    _set_priority(rings.tree, (row + (rings.frames - 1) * envs) % len(columns.ages), 0.0)


@kernel_inlined
def _newest_row(rings: Rings, env: int) -> int:
    row: int = ((rings.written[env] - 1) * len(rings.written) + env) % len(rings.columns.ages)
    return row


@kernel_inlined
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def _set_priority(tree: np.ndarray, row: int, priority: float) -> None:
    node = len(tree) // 2 + row
    if tree[node] != priority:
        tree[node] = priority
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def _prioritize(tree: np.ndarray, rows: np.ndarray, errors: np.ndarray) -> None:
    for i in range(len(rows)):
        priority = (abs(errors[i]) + _LEAST_ERROR) ** _PRIORITY_POWER
        if priority < np.inf:  # training is about to stop for a loss that is not finite
            _set_priority(tree, rows[i], priority)
            tree[0] = max(tree[0], priority)


@kernel
def fill_minibatch(
    rings: Rings, uniforms: np.ndarray, returns: Returns, single_steps: int, batch: Minibatch
) -> None:
    """Each part is a short loop over all the rows, so the processor waits for many at once."""
    columns, envs, rows = rings.columns, len(rings.written), batch.rows
    _find_rows(rings.tree, uniforms, rows)
    for i in range(len(rows)):
        row, total, discount = rows[i], 0.0, 1.0
        for _ in range(1 if i < single_steps else returns.n_step):
            total += discount * returns.reward_weight * columns.rewards[row]
            if returns.reward_level:
                total -= discount * returns.reward_weight * returns.reward_level
            for bound in range(len(returns.prices)):
                charge = returns.prices[bound] * columns.costs[row, bound]
                total -= discount * returns.reward_weight * charge
            if returns.bonus_weight:
                total += discount * returns.bonus_weight * columns.bonuses[row]
            has_terminated = columns.outcomes[row] == TERMINATED
            discount = 0.0 if has_terminated else discount * returns.gamma
            row += envs if row + envs < len(columns.ages) else envs - len(columns.ages)
            # A time limit leaves such a row too, and the return then bootstraps from it.
            if has_terminated or columns.outcomes[row] == NO_STEP:
                break
        batch.rewards[i], batch.discounts[i], batch.next_rows[i] = total, discount, row
    _gather(rings, columns.raw_actions, rows, batch.raw_actions)
    for at, inputs in ((rows, batch.inputs), (batch.next_rows, batch.next_inputs)):
        _gather(rings, columns.features, at, inputs.features)
        _gather(rings, columns.pixels, at, inputs.pixels)
        _gather(rings, columns.masks, at, inputs.masks)


@kernel_inlined
def _find_rows(tree: np.ndarray, uniforms: np.ndarray, rows: np.ndarray) -> None:
    """Walk down from the root, to the left or right by where the number lies in the node's sum."""
    for i in range(len(rows)):
        rows[i], uniforms[i] = 1, uniforms[i] * tree[1]
    while rows[0] < len(tree) // 2:
        for i in range(len(rows)):
            child = np.uint64(2 * rows[i])
            left, right = tree[child], tree[child + np.uint64(1)]
            # A product and no branch, which the processor would guess wrong half of the time.
            goes_right = (uniforms[i] >= left) & (right > 0)
            uniforms[i] -= left * goes_right
            rows[i] = 2 * rows[i] + goes_right
    for i in range(len(rows)):
        rows[i] -= len(tree) // 2


@kernel_inlined
def _gather(rings: Rings, column: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Where `out` has room for several frames, stack them as `History` does."""
    width, ages, envs = column.shape[1], rings.columns.ages, len(rings.written)
    for back in range(out.shape[1] // max(width, 1)):
        first = out.shape[1] - (back + 1) * width
        for i in range(len(rows)):
            # An episode's first frame fills the older places. A negative index goes round the ring.
            source = rows[i] - min(back, ages[rows[i]]) * envs if back else rows[i]
            _copy(out[i, first:], column[source])


@kernel
def _find_later_rows(
    rings: Rings, rows: np.ndarray, uniforms: np.ndarray, later: np.ndarray
) -> None:
    ages, envs = rings.columns.ages, len(rings.written)
    for i in range(len(rows)):
        row = rows[i]
        # A binary search for the episode's last row, which is from `least` to `most` steps on.
        least, most = 1, (_newest_row(rings, row % envs) - row) % len(ages) // envs
        while least < most:
            steps = (least + most + 1) // 2
            if ages[(row + steps * envs) % len(ages)] == ages[row] + steps:
                least = steps
            else:
                most = steps - 1
        later[i] = (row + (1 + int(uniforms[i] * least)) * envs) % len(ages)
