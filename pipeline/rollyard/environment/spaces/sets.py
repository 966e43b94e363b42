"""The fields of an observation that hold any number of items, each read into tables of its own."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollyard.core.errors import InputError
from rollyard.environment.spaces.fields import Field, ObservationError
from rollyard.environment.spaces.inputs import Packed
from rollyard.environment.spaces.marks import PaddedRows, SetSpace
from rollyard.environment.spaces.structure import FieldPath, Leaf, all_fields, field_name, pick

MAX_ITEMS, MAX_EDGES = 50_000, 1_000_000


class Table:
    """The form of a float32 array with a row for each item: `width` features, and then indices.

    An item has one index, its place in the env's field. An edge has two, those of its ends.
    """

    def __init__(self, path: FieldPath, item: Space[Any] | None, is_edges: bool = False) -> None:
        self.path, self.name, self.is_edges = path, field_name("observation", path), is_edges
        self.paths: list[FieldPath] = []  # of the `fields`, within an item
        self.fields: list[Field] = []
        self.width = 0
        for inner, leaf in () if item is None else all_fields(item):
            name = field_name(self.name, inner)
            if not isinstance(leaf, Leaf) or (field := Field((), leaf, self.width, 0)).image:
                raise InputError(
                    f"{name} has items of the space {leaf}. An item may have Box, Discrete, "
                    "MultiDiscrete and MultiBinary fields, but no image, text or further set."
                )
            field.name, self.width = name, field.columns.stop
            self.paths.append(inner)
            self.fields.append(field)
        self.num_columns = self.width + (2 if is_edges else 1)
        self.empty = np.zeros((0, self.num_columns), np.float32)

    def of(self, columns: Sequence[Any], indices: np.ndarray) -> np.ndarray:
        """`columns` has a batch for each field, with a row for each of the `indices`."""
        if not (count := len(indices)):
            return self.empty
        if count > (limit := MAX_EDGES if self.is_edges else MAX_ITEMS):
            raise ObservationError(f"{self.name} has {count:,} items, past the limit of {limit:,}")
        table = np.empty((count, self.num_columns), np.float32)
        for field, column in zip(self.fields, columns, strict=True):
            is_ready = type(column) is np.ndarray and column.dtype.kind == "f" and column.ndim == 2
            is_ready = is_ready and column.shape == (count, *field.shape)  # as most envs give it
            values = column if is_ready else field.read(column, (count,)).reshape(count, -1)
            if field.one_hot:
                field.write_one_hot(values, table, np.arange(count))
            else:
                table[:, field.columns] = values
        table[:, self.width :] = indices.reshape(count, -1)
        if np.count_nonzero(is_finite := np.isfinite(table)) < table.size:
            item, column = np.argwhere(~is_finite)[0]
            place = item if self.is_edges else indices[item]
            raise ObservationError(f"item {place} of {self.name} holds {table[item, column]}")
        return table

    def packed(self, tables: np.ndarray) -> Packed:
        """`tables` is a column of `Inputs.items`."""
        arrays = [each if type(each) is np.ndarray else self.empty for each in tables.tolist()]
        starts = np.array([0, *map(len, arrays)]).cumsum()
        return Packed(np.concatenate([self.empty, *arrays]), starts)

    def measured(self) -> np.ndarray:
        """Which features are quantities, to be normalised, rather than 0-or-1 indicators."""
        measured = np.zeros(self.width, bool)
        for field in self.fields:
            measured[field.columns] = isinstance(field.space, spaces.Box)
        return measured


class SetField(abc.ABC):
    """Its `tables` lie at `own` among all those of the observation. The first has its items."""

    def __init__(self, path: FieldPath, space: Any, first_table: int) -> None:
        self.path, self.space, self.name = path, space, field_name("observation", path)
        self.tables = self._new_tables()
        self.own = slice(first_table, first_table + len(self.tables))

    def write(self, observation: Any, items: np.ndarray, env: int | None = None) -> None:
        """Fill one row of `Inputs.items`. With `env`, the observation is a vector env's."""
        try:
            tables = self._read(observation, () if env is None else (env,))
        except ObservationError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            if isinstance(error, KeyError) and error.args[0] not in self.path:
                raise ObservationError(f"{self.name} or an item of it lacks {error}") from None
            raise ObservationError(
                f"{self.name} is missing, or is not in {self.space}, in {observation!r:.200}"
            ) from None
        for index, table in enumerate(tables, self.own.start):
            items[index] = table

    @abc.abstractmethod
    def _new_tables(self) -> list[Table]: ...

    @abc.abstractmethod
    def _read(self, observation: Any, env: FieldPath) -> list[np.ndarray]: ...


class SequenceField(SetField):
    """It takes a Dict's items stacked or one by one, whichever the space declares."""

    def _new_tables(self) -> list[Table]:
        return [Table(self.path, self.space.feature_space)]

    def _read(self, observation: Any, env: FieldPath) -> list[np.ndarray]:
        value, (table,) = pick(observation, self.path + env), self.tables
        is_stacked_tuple = self.space.stack and isinstance(self.space.feature_space, spaces.Tuple)
        if table.paths == [()] or isinstance(value, Mapping) or is_stacked_tuple:
            columns = [pick(value, path) for path in table.paths]
        else:
            columns = [[pick(item, path) for item in value] for path in table.paths]
        if len(counts := set(map(len, columns))) > 1:
            raise ObservationError(f"the fields of {self.name} have {counts} items, and must agree")
        return [table.of(columns, np.arange(counts.pop()))]


class PaddedField(SetField):
    def _new_tables(self) -> list[Table]:
        box = self.space.inner
        return [Table(self.path, spaces.Box(-np.inf, np.inf, box.shape[1:]))]

    def _read(self, observation: Any, env: FieldPath) -> list[np.ndarray]:
        rows, (table,) = np.asarray(pick(observation, self.path + env)), self.tables
        if rows.shape[1:] != (table.width,) and rows.shape != (0,):
            raise ObservationError(
                f"{self.name} has shape {rows.shape}, and each row needs {table.width} numbers"
            )
        if self.space.present is None:
            flags = np.logical_or.reduce(rows.reshape(-1, table.width), axis=1)
        else:
            path = (*self.path[:-1], self.space.present)
            flags = np.ravel(pick(observation, path + env))
            if len(flags) != len(rows) or np.count_nonzero(flags != flags.astype(bool)):
                raise ObservationError(
                    f"{field_name('observation', path)} must hold a 0 or a 1 for each of the "
                    f"{len(rows)} rows of {self.name}, but is {flags!r:.200}"
                )
        (places,) = flags.nonzero()
        return [table.of([rows.take(places, axis=0)], places)]


class GraphField(SetField):
    """It takes Gymnasium's `GraphInstance`, or a dict with the same three names."""

    def _new_tables(self) -> list[Table]:
        edges = Table((*self.path, "edges"), self.space.edge_space, is_edges=True)
        return [Table((*self.path, "nodes"), self.space.node_space), edges]

    def _read(self, observation: Any, env: FieldPath) -> list[np.ndarray]:
        graph, (of_nodes, of_edges) = pick(observation, self.path + env), self.tables
        if isinstance(graph, Mapping):
            if unknown := [str(key) for key in graph if key not in spaces.GraphInstance._fields]:
                raise ObservationError(
                    f"{self.name} has the key {unknown[0]}. A graph has nodes, edges (their "
                    "features) and edge_links (their ends, as [edges, 2])"
                )
            graph = graph["nodes"], graph.get("edges"), graph.get("edge_links")
        nodes, edges, links = graph
        links = np.asarray(() if links is None else links)
        if not links.size and edges is not None and np.size(edges):
            raise ObservationError(f"{self.name} has edges, and no edge_links to say their ends")
        if not links.size:
            return [of_nodes.of([nodes], np.arange(len(nodes))), of_edges.empty]
        if links.shape[1:] != (2,):
            raise ObservationError(
                f"the edge_links of {self.name} have shape {links.shape}, and must be [edges, 2]"
            )
        if not (is_node := (links >= 0) & (links < len(nodes)) & (links % 1 == 0)).all():
            raise ObservationError(
                f"{self.name} has an edge to node {links[~is_node][0]}, but only {len(nodes)} "
                "nodes, which count from 0"
            )
        features = [edges] if of_edges.fields else []
        return [of_nodes.of([nodes], np.arange(len(nodes))), of_edges.of(features, links)]


def set_fields(space: Space[Any]) -> list[SetField]:
    fields: list[SetField] = []
    for path, part in all_fields(space):
        if isinstance(part, SetSpace):
            kind: Any = PaddedField if isinstance(part, PaddedRows) else SequenceField
            kind = GraphField if isinstance(part, spaces.Graph) else kind
            fields.append(kind(path, part, fields[-1].own.stop if fields else 0))
    return fields
