"""From an experiment to the loop that reads its logs and learns from them."""

from typing import Any

import numpy as np
import torch

from rollyard.algorithms.offline.learner import OfflineLearner
from rollyard.algorithms.offline.minibatches import LogReader, transitions_of
from rollyard.algorithms.offline.params import CriticParams, MarwilParams
from rollyard.config.schema import Experiment
from rollyard.data.dataset import OfflineDataset
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.training.learner import LearnerSettings, Spaces
from rollyard.training.loop import Loop

_CHANGED = "The dataset has changed since the checkpoint. The run goes on with the new one."


class OfflineLoop(Loop):
    """With `is_masked`, the policy acts under masks, and learns under any that the logs have."""

    def __init__(
        self,
        experiment: Experiment,
        spaces: Spaces,
        dataset: OfflineDataset,
        is_masked: bool,
        device: torch.device,
    ) -> None:
        settings = LearnerSettings.of(experiment)
        params, masks = settings.params, dataset.masks
        if not (is_masked and masks.size):
            masks = np.ones((len(masks), ActionDecoder(spaces[1]).num_options), bool)
        gamma = params.gamma if isinstance(params, CriticParams) else 0.0
        transitions = transitions_of(dataset, masks, gamma, isinstance(params, MarwilParams))
        sizes = params.minibatch_size, experiment.seed, experiment.steps, experiment.point_spacing
        learner = OfflineLearner(spaces, settings, dataset, device)
        super().__init__(LogReader(transitions, *sizes), learner)
        self.env_report.masked, self._digest = is_masked, dataset.digest()

    def start_from(self, policy: Any) -> None:
        self.learner.start_from(policy)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"digest": self._digest}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state | {"masked": self.env_report.masked})
        if state["digest"] != self._digest:
            self.env_report.note("changed dataset", _CHANGED)
