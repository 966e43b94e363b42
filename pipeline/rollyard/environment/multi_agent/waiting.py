"""What the env is given for an agent whose mask allows nothing, in training and by a team."""

from typing import Any

import numpy as np

from rollyard.environment.spaces.actions import ActionDecoder


def passing_action(decoder: ActionDecoder) -> Any:
    """The first option of each choice, as Gymnasium's `sample` gives for an empty mask."""
    return decoder.to_actions(decoder.to_values(np.zeros((1, decoder.size))))[0]
