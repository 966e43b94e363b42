"""Any observation as flat rows, with a table of items for each of its sets."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollyard.core.errors import InputError
from rollyard.environment.spaces.fields import MASK_KEY, Field, Writer, image_layout
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.marks import Pick
from rollyard.environment.spaces.sets import SetField, Table, set_fields
from rollyard.environment.spaces.structure import (
    FieldPath,
    Leaf,
    describe,
    leaves,
    nest,
)

MAX_FEATURES = 2**20
MAX_PIXELS = 2**22
DRAWS = "(draws)"  # the field in which training observes the draws of `randomize`


def form_of(space: Space[Any], kind: str) -> list[object]:
    """What two "observation" or "action" spaces must have in common to suit one policy.

    The bounds of an observed quantity play no part in acting, and nor does the size of a set.
    """

    def of_leaf(leaf: Leaf) -> object:
        if kind == "observation" and isinstance(leaf, spaces.Box):
            return leaf.shape, image_layout(leaf)
        return leaf.set_index if isinstance(leaf, Pick) else describe(leaf)

    arrays: list[object] = [(path, of_leaf(leaf)) for path, leaf in leaves(space, kind)]
    tables = (table for each in set_fields(space) for table in each.tables)
    return arrays + [
        (table.path, [of_leaf(f.space) for f in table.fields], table.paths) for table in tables
    ]


class ObservationEncoder:
    # On the class, so that a pickled encoder which lacks them has them too.
    sets: Sequence[SetField] = ()
    tables: Sequence[Table] = ()  # those of all the sets, as in `Inputs.items`

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.num_features = self.num_pixels = 0
        self.fields: list[Field] = []
        for path, leaf in leaves(space, "observation"):
            self.fields.append(field := Field(path, leaf, self.num_features, self.num_pixels))
            if field.image:
                self.num_pixels = field.columns.stop
            else:
                self.num_features = field.columns.stop
        self.images = [field for field in self.fields if field.image]
        self.others = [field for field in self.fields if not field.image]
        self.sets = set_fields(space)
        self.tables = [table for each in self.sets for table in each.tables]
        if self.num_features + self.num_pixels + len(self.sets) == 0:
            raise InputError(f"The observation space {space} leaves nothing to observe.")
        for count, limit, what in (
            (self.num_features, MAX_FEATURES, "features (a Discrete(n) counts as n)"),
            (self.num_pixels, MAX_PIXELS, "bytes of images"),
        ):
            if count > limit:
                raise InputError(
                    f"The observation space makes {count:,} {what}, past the limit of {limit:,}."
                )

    @property
    def item_columns(self) -> list[slice]:
        """Where each table's features lie in a network's `item_mean` and `item_std`."""
        edges = accumulate((table.width for table in self.tables), initial=0)
        return [slice(*each) for each in pairwise(edges)]

    def blank(self, rows: int, num_options: int) -> Inputs:
        return Inputs(
            np.zeros((rows, self.num_features), np.float32),
            np.zeros((rows, self.num_pixels), np.uint8),
            np.ones((rows, num_options), bool),
            np.zeros((rows, 0), np.float32),
            np.zeros((rows, len(self.tables)), object if self.tables else np.float32),
        )

    def write(self, observation: Any, row: Inputs) -> None:
        """Copy `observation` into `row`; the env may reuse its own arrays afterwards."""
        for field in self.fields:
            field.write(observation, row)
        for each in self.sets:
            each.write(observation, row.items)

    def writer(self, row: Inputs) -> Writer:
        """`write` into one row, for a caller that does so at every step."""
        writers = [field.writer(row) for field in self.fields]
        writers += [partial(each.write, items=row.items) for each in self.sets]

        def write(observation: Any) -> None:
            for each in writers:
                each(observation)

        return writers[0] if len(writers) == 1 else write

    def write_batch(self, observations: Any, inputs: Inputs, rows: np.ndarray) -> None:
        """Copy the given `rows` of a vector env's observations."""
        size = len(inputs.features)
        for field in self.fields:
            values = field.read(observations, (size,)).reshape(size, -1)
            field.write_rows(values[rows], inputs, rows)
        for each in self.sets:
            for row in rows.tolist():
                each.write(observations, inputs.items[row], row)

    def nest(self, values: dict[FieldPath, Any]) -> Any:
        """One value for each field, in the dicts and tuples of the space."""
        return nest(self.space, values)

    def measured(self) -> np.ndarray:
        """Which features are quantities, to be normalised, rather than 0-or-1 indicators."""
        measured = np.zeros(self.num_features, bool)
        for field in self.others:
            is_mask = MASK_KEY in field.path
            measured[field.columns] = isinstance(field.space, spaces.Box) and not is_mask
        return measured

    def seen_by_policy(self, critic_only: Collection[str]) -> np.ndarray:
        """Which features are not for a critic alone."""
        is_seen = np.ones(self.num_features, bool)
        for field in self.others:
            is_seen[field.columns] = not field.path or field.path[0] not in (DRAWS, *critic_only)
        return is_seen

    def field_of(self, column: int) -> Field:
        return next(field for field in self.others if column < field.columns.stop)

    def feature_name(self, column: int) -> str:
        field = self.field_of(column)
        return field.element_name(column - field.columns.start)
