"""An exported table of action values."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollyard.environment.inputs import Inputs
from rollyard.environment.states import States


@dataclass
class TableNetwork:
    """`tensors` has "values", [states, actions]."""

    tensors: dict[str, np.ndarray]
    states: States
    head: str = field(default="values", init=False)
    frames: int = field(default=1, init=False)
    memory_width: int = field(default=0, init=False)
    files: dict[str, bytes] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if len(self.tensors["values"]) != self.states.size:
            raise ValueError(f"the table does not fit {self.states.size} states")

    def describe(self) -> dict[str, Any]:
        return {"kind": "table"}

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        return self.tensors["values"][self.states.numbers(inputs.features)], np.zeros(0)
