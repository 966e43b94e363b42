"""What the agents that keep a table have in common."""

import json
from pathlib import Path

import numpy as np

from rollyard.environment.batch import EnvBatch
from rollyard.environment.episodes import RecentEpisodes
from rollyard.environment.report import EnvReport
from rollyard.environment.states import states_of
from rollyard.experiment.schema import Experiment
from rollyard.policy.policy import Policy
from rollyard.policy.table import TableNetwork


class TableAgent:
    is_finished = False

    def __init__(self, experiment: Experiment, envs: EnvBatch) -> None:
        self._experiment, self._envs, self.found = experiment, envs, EnvReport()
        envs.reset([0])  # only then is it known whether there are masks
        self._states = states_of(envs.encoder)
        self._table = np.zeros((self._states.size, envs.decoder.num_options))
        self._steps, self._episodes = 0, RecentEpisodes()

    def to_policy(self) -> Policy:
        envs, name = self._envs, self._experiment.algorithm
        network = TableNetwork({"values": self._table.copy()}, self._states)
        masked = envs.mask_source is not None
        return Policy(envs.encoder.space, envs.decoder.space, network, masked, name, self._steps)

    def facts(self) -> dict[str, str]:
        return {"engine": "table", "device": "cpu"}

    def save(self, folder: Path) -> None:
        np.save(folder / "table.npy", self._table)
        (folder / "agent.json").write_text(json.dumps([self._steps, self._episodes.arguments()]))

    def load(self, folder: Path) -> None:
        self._table = np.load(folder / "table.npy")
        self._steps, episodes = json.loads((folder / "agent.json").read_bytes())
        self._episodes = RecentEpisodes(**episodes)

    def close(self) -> None:
        self._envs.close()
