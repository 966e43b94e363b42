"""Which VecNormalize file belongs to a Stable-Baselines3 model, and whether it needs one.

A model holds no statistics, but two observations. `_last_obs` is the latest, as its network saw it.
`_last_original_obs` is raw, and what it is depends on the model:

                  behind VecNormalize          without
    on-policy     the first of `learn`         None
    off-policy    the latest                   the one before the latest
"""

from pathlib import Path

import numpy as np
from gymnasium import spaces

from rollyard.core.errors import InputError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.spaces.structure import bounds_of
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.sb3_files import SavedModel
from rollyard.policy.sb3_spaces import ModelField, is_image
from rollyard.policy.sb3_steps import is_a_step_of_the_env, is_seen_only_raw
from rollyard.policy.sb3_vec_normalize import Statistics, features_of, read_statistics

NO_FILE = Path("none")
_SAY_WHICH = (
    "Name the file that `VecNormalize.save` wrote with --vec-normalize, or give "
    "--vec-normalize none if its observations were not normalised."
)
# These are in standard deviations.
_ROUNDING = 1e-4
_MOST_DRIFT = 0.3  # of statistics that went on after the model was saved
_DEFAULT_CLIP = 10
_LONGEST_COLLECTION = 1000  # the steps between an off-policy model's updates


def statistics_for(
    model: SavedModel,
    fields: list[ModelField],
    named: Path | None,
    envs: EnvBatch,
    without: SingleAgentPolicy,
) -> tuple[Statistics | None, list[str]]:
    """Also what was not carried over. `without` is the policy as it acts with no statistics."""
    evidence, chosen, remarks = _Evidence(model, fields), None, []
    if named not in (None, NO_FILE):
        chosen = read_statistics(named, fields)
        if reason := evidence.against(chosen):
            raise InputError(f"{named} does not belong to {model.file}: {reason}. {_SAY_WHICH}")
    elif named is None and not evidence.had_no_wrapper and evidence.fields_in_doubt():
        chosen = _statistics_beside(evidence, envs, without)
    for field in fields:
        is_normalized = chosen is not None and chosen.is_normalized[field.columns].all()
        if field.needs_statistics and not is_normalized:
            raise InputError(
                f"{model.file} was trained on normalised observations. Name the file that "
                "`VecNormalize.save` wrote with --vec-normalize."
            )
        if is_normalized and is_image(field.space):
            raise InputError(
                f"{model.file} reads an image as bytes, and not as VecNormalize gives it. "
                "Give --vec-normalize none."
            )
    is_other = chosen is not None and chosen.steps != model.steps and not evidence.proves(chosen)
    if chosen is not None and is_other and chosen.is_normalized.any():
        remarks.append(
            f"The statistics at the model's step {model.steps:,}. Those of {chosen.file} are from "
            f"step {chosen.steps:,}."
        )
    return chosen, remarks


class _Evidence:
    """`raw` and `seen` are the model's two observations as [envs, features], or None."""

    def __init__(self, model: SavedModel, fields: list[ModelField]) -> None:
        self.model, self.fields = model, fields
        self._saved = [model.get(key) for key in ("_last_original_obs", "_last_obs")]
        raw, seen = (features_of(each, fields) for each in self._saved)
        is_pair = raw is not None and seen is not None and raw.shape == seen.shape
        self.raw, self.seen = raw, seen if is_pair else None
        self.is_off_policy = "buffer_size" in model.attributes
        self.num_envs = int(model.get("n_envs") or 1)
        has_begun = model.steps > 0 or self._saved[1] is not None
        is_saved_as_none = model.attributes.get("_last_original_obs", "excluded") is None
        # Whether it is certain that the model learned without VecNormalize.
        self.had_no_wrapper = has_begun and is_saved_as_none

    def fields_in_doubt(self) -> list[ModelField]:
        """Those that the network may have seen normalised."""
        return [field for field in self.fields if field.is_box and not self._is_raw(field)]

    def shows_normalizing(self) -> bool:
        """Whether a field has changed its dtype or left its bounds, which no step would do."""
        assert self.seen is not None
        dtypes = ({np.asarray(f.of(each)).dtype for each in self._saved} for f in self.fields)
        return any(len(each) > 1 for each in dtypes) or bool(self._past_bounds(self.seen).any())

    def proves(self, statistics: Statistics) -> bool:
        """Whether they turn the latest raw observation into the one that the network saw."""
        latest = self.raw if self.is_off_policy else statistics.latest
        if latest is None or self.seen is None or latest.shape != self.seen.shape:
            return False
        return np.allclose(statistics.normalize(latest), self.seen, _ROUNDING, _ROUNDING)

    def against(self, statistics: Statistics) -> str | None:
        """Why they cannot be the model's, even if the user says so."""
        if self.proves(statistics):
            return None
        if self.had_no_wrapper and statistics.is_normalized.any():
            return "the model was trained without VecNormalize"
        if self.is_off_policy and self.raw is not None and self.seen is not None:
            is_far = self._misfit(statistics) > 3 * _MOST_DRIFT
            return "it does not fit the model's last observation" if is_far else None
        # None of n numbers lies more than the root of n deviations from their mean.
        farthest = max(np.sqrt(statistics.observations), _DEFAULT_CLIP)
        if self._deviations_of_raw(statistics) > farthest:
            return "the model's first observation cannot be among those that it has counted"
        return None

    def suggests(self, statistics: Statistics) -> bool:
        """Whether they are from the model's own step, or from the end of its training."""
        model, slack = self.model, 2 * self.num_envs
        steps_ahead, (first_end, last_end) = statistics.steps - model.steps, self._planned_end()
        has_ended = model.steps >= first_end
        if abs(steps_ahead) <= slack:
            # Only a callback saves them a step ahead of the model. Otherwise they would be proved.
            is_checkpoint = statistics.file.stem.replace("_vecnormalize", "") == model.file.stem
            should_be_proved = has_ended and statistics.is_training and self.seen is not None
            is_in_time = is_checkpoint or not should_be_proved
        else:
            is_in_time = not has_ended and first_end <= statistics.steps <= last_end + slack
        if self.raw is None or not is_in_time:
            return False
        if self.is_off_policy and self.seen is not None:
            new_share = (steps_ahead + 2 * slack) / max(statistics.steps, 1)
            return self._misfit(statistics) < min(3 * new_share, _MOST_DRIFT)
        is_usual = self._deviations_of_raw(statistics) < _DEFAULT_CLIP
        return is_usual and self._is_within_bounds(statistics)

    def _planned_end(self) -> tuple[int, int]:
        """The first and the last step at which its `learn` could return."""
        total = int(self.model.get("_total_timesteps") or 0)
        if self.is_off_policy:
            return total, total + _LONGEST_COLLECTION * self.num_envs
        end = total + -total % (self.num_envs * int(self.model.get("n_steps") or 1))
        return end, end

    def _misfit(self, statistics: Statistics) -> float:
        assert self.raw is not None
        assert self.seen is not None
        errors = np.abs(statistics.normalize(self.raw) - self.seen) / (1 + np.abs(self.seen))
        return float(errors.max())

    def _deviations_of_raw(self, statistics: Statistics) -> float:
        if self.raw is None:
            return 0.0
        deviations = np.abs(self.raw - statistics.mean) / statistics.std
        return float(deviations.max(initial=0, where=statistics.is_normalized))

    def _is_within_bounds(self, statistics: Statistics) -> bool:
        """Whether their mean, and the last observation in the env's units, can be the env's."""
        margins = statistics.std * statistics.is_normalized
        # Their count starts at 1e-4 with a mean of 0.
        bias = _ROUNDING * np.abs(statistics.mean)
        if (self._past_bounds(statistics.mean[None]) > bias)[:, statistics.is_normalized].any():
            return False
        if self.seen is None:
            return True
        restored = self.seen * statistics.std + statistics.mean
        return not (self._past_bounds(restored) > margins).any()

    def _past_bounds(self, features: np.ndarray) -> np.ndarray:
        """How far each lies outside the declared bounds. It is 0 for one whose raw value does."""
        excess = np.zeros_like(features)
        for _, space, columns, has_other_bounds in self.fields:
            if isinstance(space, spaces.Box) and not has_other_bounds and self.raw is not None:
                values, raw, ends = features[:, columns], self.raw[:, columns], bounds_of(space)
                is_kept = (raw == raw.clip(*ends)).all(axis=0)
                excess[:, columns] = np.abs(values - values.clip(*ends)) * is_kept
        return excess

    def _is_raw(self, field: ModelField) -> bool:
        """Whether the network saw something in that field that normalising cannot give."""
        is_since_release_2 = not self.model.version.startswith(("0", "1"))
        if is_image(field.space) and is_since_release_2:
            return True  # since release 2, at the latest, a normalised image is declared as floats
        if self.raw is None or self.seen is None:
            return False
        dtype = np.asarray(field.of(self._saved[1])).dtype
        if dtype != np.float32 and is_since_release_2:
            return True  # and what is normalised is float32
        raw, seen = self.raw[:, field.columns], self.seen[:, field.columns]
        is_unchanged = (seen == raw) & (seen != 0) & (np.abs(seen) != _DEFAULT_CLIP)
        is_as_large = (np.abs(seen) > _DEFAULT_CLIP) & (np.abs(seen - raw) < np.abs(raw) / 2)
        return bool((is_unchanged | is_as_large).any())


def _statistics_beside(
    evidence: _Evidence, envs: EnvBatch, without: SingleAgentPolicy
) -> Statistics | None:
    """None only where the model is found to need none."""
    model, candidates, misfits = evidence.model, list[Statistics](), list[str]()
    for file in _files_beside(model.file):
        try:
            candidates.append(read_statistics(file, evidence.fields))
        except InputError:
            misfits += [file.name] if "norm" in file.name.lower() else []
    if proved := list(filter(evidence.proves, candidates)):
        return proved[0]
    likely = list(filter(evidence.suggests, candidates))
    nearest = min((each.steps for each in likely), default=0)
    if len(likely := [each for each in likely if each.steps == nearest]) == 1:
        return likely[0]
    if likely:
        names = " and ".join(str(each.file) for each in likely)
        raise InputError(f"{model.file} could have the statistics of {names:.300}. {_SAY_WHICH}")

    raw, seen = evidence.raw, evidence.seen
    misfits += [each.file.name for each in candidates]
    if raw is None and model.attributes.get("num_timesteps") == 0 and not misfits:
        return None  # `learn` has never run, so there are no statistics that it could have used
    if raw is not None and seen is not None and not evidence.shows_normalizing():
        doubted = [field.columns for field in evidence.fields_in_doubt()]
        if evidence.is_off_policy:
            if is_a_step_of_the_env(raw, seen, np.concatenate(doubted), model.steps, envs, without):
                return None
        elif all(is_seen_only_raw(seen, columns, envs, without) for columns in doubted):
            return None  # its VecNormalize changed only the rewards
    if evidence.is_off_policy and seen is not None:
        finding = "has a last observation that may be normalised"
    elif raw is not None and not evidence.is_off_policy:
        finding = "was trained behind VecNormalize"
    else:
        finding = "does not show whether it was trained behind VecNormalize"
    beside = f"{', '.join(misfits):.200} cannot be shown to fit it"
    raise InputError(
        f"{model.file} {finding}, and {beside if misfits else 'no statistics lie beside it'}. "
        f"{_SAY_WHICH}"
    )


def _files_beside(file: Path) -> list[Path]:
    """RL Zoo puts the statistics in a folder beside the model, which is named after the env."""
    nearby = sorted([*file.parent.glob("*.pkl"), *file.parent.glob("*/vecnormalize.pkl")])
    return [each for each in nearby if "buffer" not in each.name.lower()]
