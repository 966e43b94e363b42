"""The defaults that follow from logged steps, with an env or without one."""

from typing import TYPE_CHECKING, Any

from rollyard.config.schema import Experiment

if TYPE_CHECKING:
    from rollyard.data.dataset import OfflineDataset

# By default each row is drawn this often, within the other two limits.
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 60, 400_000, 20_000_000
# Values spread back through an episode at about one step for this many rows.
_ROWS_A_STEP, _LONGEST_HORIZON = 40_000, 100
# In a long episode of control, one action changes the return by less than the critics' errors, and
# the errors of an imprecise imitation add up.
_LONG_EPISODE, _FOR_LONG_CONTROL = 50, {"params.beta": 0.5, "params.weight_decay": 0.03}


def defaults_from(
    steps: "OfflineDataset", has_controls: bool, experiment: Experiment
) -> dict[str, Any]:
    """Values for those keys that are still undecided."""
    rows, chosen = len(steps.rewards), dict[str, Any]()
    length = rows / steps.ends.sum()
    if not experiment.schedule:
        horizon = min(length, _LONGEST_HORIZON)
        budget = max(_EPOCHS * rows, _LEAST_STEPS + _ROWS_A_STEP * (horizon - 1))
        chosen["steps"] = int(min(float(f"{budget:.2g}"), _MOST_STEPS))
    if has_controls and length > _LONG_EPISODE:
        chosen |= _FOR_LONG_CONTROL
    return {key: value for key, value in chosen.items() if key in experiment.undecided}
