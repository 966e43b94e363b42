"""What follows for a run when a used copy of its env does not repeat an episode from its seed."""

import contextlib

import gymnasium

from rollyard.config.changes import changed
from rollyard.core.records import Checked, Refusal
from rollyard.environment.batch.python import PythonBatch
from rollyard.environment.batch.tracing import difference_in
from rollyard.environment.episode_order import DecidedBy, EpisodeOrder
from rollyard.environment.loading.normalizing_wrappers import layers_of
from rollyard.environment.recipe import EnvRecipe
from rollyard.environment.source import EnvSource
from rollyard.seeds import Episodes, global_generators_seeded

_STEPS = 200


def note_order(checked: Checked, source: EnvRecipe, order: EpisodeOrder) -> None:
    checked.notices |= _notices(source, order)
    if order.decided_by is DecidedBy.CYCLE:
        checked.experiment = changed(checked.experiment, {"resources.env_has_cycle": True}, "env")


def _notices(source: EnvRecipe, order: EpisodeOrder) -> dict[str, str]:
    if order.decided_by is DecidedBy.CYCLE:
        return {
            "episode order": f"The env walks through a cycle of {order.length:,} episodes, "
            "whatever its seed. The training copies are spread over that cycle, and so are the "
            "episodes of a score. To be scored on data that training has not seen, set "
            "evaluation.env_config."
        }
    if order.decided_by is not DecidedBy.PAST or source.keeps_normalizers:
        return {}
    if (wrapper := _wrapper_that_remembers(source)) is None and not order.settles:
        return {
            "episode order": "The env's episodes depend on the earlier ones, and not only on the "
            "seed. If all copies start alike, they all train on the same episodes. Let `reset` "
            "choose with self.np_random."
        }
    return {
        "episode order": Refusal(
            f"{wrapper or 'env'}: a used copy and a new one give other numbers for the same seed "
            "and actions, as under running statistics. A saved policy would not have those, so its "
            "score would be wrong. Remove that scaling, since params.normalize_observations and "
            "params.normalize_rewards do its job, or set keep_normalizers=true to train with it."
        )
    }


def _wrapper_that_remembers(source: EnvRecipe) -> str | None:
    """A wrapper that only transforms observations or rewards, around an env that does repeat."""
    if not isinstance(source, EnvSource) or source.is_isolated:
        return None
    reading = source.for_whole_episodes().batch_reading

    def repeats(env: gymnasium.Env[object, object]) -> bool:
        return difference_in(PythonBatch([env], reading).trace, _STEPS) is None

    with global_generators_seeded(0, Episodes.REPORT), contextlib.closing(source.make()) as env:
        for layer in reversed(layers_of(env)):
            is_transform = isinstance(layer, gymnasium.ObservationWrapper | gymnasium.RewardWrapper)
            if is_transform and repeats(layer.env) and not repeats(layer):
                return f"wrappers: {type(layer).__name__}"
    return None
