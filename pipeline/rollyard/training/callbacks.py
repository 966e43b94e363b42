"""The user's callbacks in one trial: calling them, and keeping their state in its checkpoints."""

import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from rollyard.config.schema import Experiment
from rollyard.core.errors import RunError, Stop, user_traceback
from rollyard.core.pickles import require_nested
from rollyard.environment.loading.references import make_callback
from rollyard.seeds import Episodes, global_generators_seeded
from rollyard.storage import migrations

_FILE = "callbacks.pkl"


class Callbacks:
    def __init__(self, experiment: Experiment, notify: Callable[[str], None]) -> None:
        self._seed, self._notify = experiment.seed, notify
        self._made = [(name, make_callback(name)) for name in experiment.callbacks]
        self.has_stopped = False

    def call(self, hook: str, env_steps: int, *arguments: Any) -> dict[str, float]:
        """Returns the metrics that they give. One that raises `Stop` sets `has_stopped`."""
        metrics: dict[str, float] = {}
        for name, callback in self._made:
            if not hasattr(callback, hook):
                continue
            try:
                # An env may draw from the global generators, and a callback must not move them.
                with global_generators_seeded(self._seed + env_steps, Episodes.RECORDING):
                    returned = getattr(callback, hook)(*arguments)
            except Stop as stop:
                self.has_stopped, returned = True, None
                self._notify(f"{type(callback).__name__} stopped the training. {stop}".strip())
            except Exception as error:
                text = f"callbacks: {hook} of {name} failed:\n{user_traceback(error)}"
                raise RunError(text) from error
            metrics |= self._metrics_in(returned, f"{hook} of {type(callback).__name__}")
        return metrics

    def save(self, folder: Path) -> None:
        if self._made:
            states = [self._state_of(callback) for _, callback in self._made]
            (folder / _FILE).write_bytes(cloudpickle.dumps(states))

    def load(self, folder: Path) -> None:
        if not (folder / _FILE).is_file():
            return
        states = cloudpickle.loads((folder / _FILE).read_bytes())
        for (_, callback), state in zip(self._made, states, strict=False):
            for name, pickled in state.items():
                try:
                    setattr(callback, name, migrations.unpickle(require_nested(pickled)))
                except Exception:  # its class may have been edited since
                    self._notify(f"{type(callback).__name__}.{name} was not restored.")

    def _state_of(self, callback: object) -> dict[str, bytes]:
        """Each attribute apart, so that one open file does not cost the rest."""
        state = {}
        for name, value in getattr(callback, "__dict__", {}).items():
            try:
                state[name] = cloudpickle.dumps(value)
            except Exception:
                self._notify(
                    f"{type(callback).__name__}.{name} cannot be pickled, so after a resume it is "
                    "as the constructor sets it."
                )
        return state

    def _metrics_in(self, returned: Any, who: str) -> dict[str, float]:
        if not isinstance(returned, Mapping | None):
            self._notify(f"{who} returned a {type(returned).__name__}. Only a dict is recorded.")
            return {}
        metrics = {}
        for key, value in (returned or {}).items():
            number = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
            if isinstance(number, numbers.Real):
                metrics[f"custom/{key}"] = float(number)
            else:
                self._notify(f"{who} gave a {type(value).__name__} as {key}. Only numbers count.")
        return metrics
