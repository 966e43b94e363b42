"""The trainer for logs with no env, whose policies speak the table's language."""

import functools
import json
from pathlib import Path

import torch

from rollyard.algorithms.offline.loop import OfflineLoop
from rollyard.config.schema import Experiment
from rollyard.core.interfaces import Trainer
from rollyard.core.policy import Policy
from rollyard.core.records import Progress
from rollyard.environment.spaces.layout import Layout
from rollyard.policy.logs import LogsPolicy
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.tasks.logs.parts import layout_of, parts_of

_FILE = "layout.json"


class LogsTrainer(Trainer):
    """The logs are read only when they are needed, since a checkpoint or `init_from` may first fix
    their layout: a category keeps its place in the network, whatever has been logged since.
    """

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        self._experiment, self._device = experiment, device
        self._layout: Layout | None = None
        self._seen: tuple[int, ...] = ()

    @functools.cached_property
    def loop(self) -> OfflineLoop:
        parts = parts_of(self._experiment, self._layout)
        self._layout, self._seen, steps = (
            parts.whole.layout,
            parts.seen(self._seen),
            parts.training.steps,
        )
        is_masked = bool(steps.masks.size)
        return OfflineLoop(self._experiment, self._layout.spaces, steps, is_masked, self._device)

    def train_until(self, step: int) -> Progress:
        return self.loop.train_until(step)

    def export_policy(self) -> Policy:
        policy = self.loop.export_policy()
        assert isinstance(policy, SingleAgentPolicy)
        assert self._layout is not None
        policy.seen = self._seen
        return policy if self._layout.env_spaces else LogsPolicy(self._layout, policy)

    def facts(self) -> dict[str, str]:
        return self.loop.facts()

    def start_from(self, policy: Policy) -> None:
        inner = policy._inner if isinstance(policy, LogsPolicy) else policy
        assert isinstance(inner, SingleAgentPolicy)
        self._layout, self._seen = layout_of(policy), inner.seen
        self.loop.start_from(inner)
        self.loop.env_report.masked |= inner.masked

    def save(self, folder: Path) -> None:
        self.loop.save(folder)
        assert self._layout is not None
        (folder / _FILE).write_text(
            json.dumps({"layout": self._layout.describe(), "seen": self._seen})
        )

    def load(self, folder: Path) -> None:
        saved = json.loads((folder / _FILE).read_bytes())
        self._layout, self._seen = Layout.from_description(saved["layout"]), tuple(saved["seen"])
        self.loop.load(folder)
