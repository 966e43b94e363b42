"""Notices of settings that are valid, but that other settings leave without effect."""

from collections.abc import Callable

from rollyard.experiment.changes import UNSET, setting_of
from rollyard.experiment.schema import Experiment

# A setting, the one that it depends on, and the value of that one under which it does nothing.
_DEPENDENCIES = (
    ("policy.memory_size", "policy.memory", "none"),
    ("params.entropy_schedule", "params.entropy_coef", 0),
    ("params.value_limit", "params.atoms", 1),
    ("params.sequence_steps", "policy.memory", "none"),
)


def unused_settings(experiment: Experiment, was_given: Callable[[str], bool]) -> list[str]:
    """A stored experiment gives every key, so one at its default is never remarked on."""
    notices = []
    changing = {key for stage in experiment.schedule.values() for key in stage}
    for key, needed, off in _DEPENDENCIES:
        section, _, name = key.partition(".")
        field = type(getattr(experiment, section)).model_fields.get(name)
        if field is None or not was_given(key) or setting_of(experiment, key) == field.default:
            continue
        if key == "params.sequence_steps" and experiment.family != "own":  # DreamerV3 has its own
            continue
        may_change = needed in changing or experiment.search is not None
        if setting_of(experiment, needed) == off and not may_change:
            notices.append(f"{key} does nothing while {needed} is {off}.")
    for step in experiment.schedule:
        if step >= experiment.steps:
            notices.append(
                f"schedule.{step} does nothing: training ends at step {experiment.steps:,}."
            )
    starts = setting_of(experiment, "params.learning_starts")
    if starts is not UNSET and starts >= experiment.steps:
        notices.append(
            f"params.learning_starts is {starts:,} and training ends at step "
            f"{experiment.steps:,}, so next to nothing is learned. Lower it, or raise steps."
        )
    return notices
