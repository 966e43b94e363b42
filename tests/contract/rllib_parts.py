"""A user's own callbacks and connectors."""

from typing import ClassVar

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter, PrevActionsPrevRewards


class Diary(RLlibCallback):
    lengths: ClassVar[list[int]] = []

    def on_episode_end(self, *, episode, **ignored):
        self.lengths.append(episode.t)


def filtered(env, spaces, device):
    return MeanStdFilter(clip_by_value=1.5)


def with_history(env, spaces, device):
    return PrevActionsPrevRewards(n_prev_rewards=1)


class Meter(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger, **ignored):
        metrics_logger.log_value("length", episode.t, reduce="mean")


def count_iteration(*, metrics_logger, **ignored):
    metrics_logger.log_dict({"loop": {"iterations": 1}}, reduce="lifetime_sum")
