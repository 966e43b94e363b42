"""A copy of a run's metrics for TensorBoard."""

from pathlib import Path

from tensorboardX import SummaryWriter

from rollyard.storage.journal import Event


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._writer = SummaryWriter(str(folder))

    def write(self, events: list[Event]) -> None:
        for event in events:
            for name, value in event.get("values", {}).items():
                if isinstance(value, int | float):  # a population also logs settings that are text
                    self._writer.add_scalar(name, value, event["step"], event["time"])
        self._writer.flush()  # after a crash, these steps are not recorded again

    def close(self) -> None:
        self._writer.close()
