"""One of RLlib's algorithms, learning from Rollyard's envs."""

import contextlib
import math
import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_LEARNER_GROUP, DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as keys

from rollyard.config.schema import Experiment
from rollyard.core.errors import RollyardError
from rollyard.core.interfaces import Trainer
from rollyard.core.records import Progress
from rollyard.environment.report import EnvReport, RecentEpisodes
from rollyard.environment.source import EnvSource
from rollyard.nn.devices import training_device
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.rllib.builtin import learners
from rollyard.rllib.builtin.configs import build_config
from rollyard.rllib.builtin.dreamer_buffer import (
    buffer_state,
    restore_buffer,
    seed_buffer,
)
from rollyard.rllib.builtin.env_runner import (
    EnvPlan,
    FlatEnvRunner,
    env_state,
    restore_envs,
    seed_torch,
    take_progress,
)
from rollyard.rllib.builtin.export import export_module
from rollyard.rllib.builtin.flat_envs import (
    FlatEnvs,
    Scales,
    scales_at_random,
    waiting_batch,
)
from rollyard.rllib.builtin.hooks import custom_metrics, with_filter
from rollyard.rllib.builtin.params import RewardedParams
from rollyard.seeds import Episodes, seed_global_generators

_STATE_FILE = "stock.pkl"
# Random steps that measure the scales: at most so many, in so many envs, and a tenth of the budget.
_MEASURING_STEPS, _MEASURING_ENVS = 4000, 4


class RllibOnlineTrainer(Trainer):
    def __init__(self, experiment: Experiment, tune_storage: Any) -> None:
        params = experiment.params
        assert isinstance(params, RewardedParams)
        training_device(bool(experiment.resources.gpus))
        self._experiment, self._tune_storage = experiment, tune_storage
        self._source, self.env_report = EnvSource.of(experiment), EnvReport()
        self._steps, self._episodes = 0, RecentEpisodes()
        seed_global_generators(experiment.seed, Episodes.TRAINING)
        size = min(params.num_envs, _MEASURING_ENVS)
        with contextlib.closing(waiting_batch(self._source, size)) as envs:
            self._coders = envs.encoder, envs.decoder
            steps = math.ceil(min(_MEASURING_STEPS, experiment.steps / 10) / envs.size)
            scales = scales_at_random(envs, experiment.seed, max(steps, 2), params.gamma)
        self._scales = scales.only(params.normalize_observations, params.normalize_rewards)
        self._algorithm: Any = None

    @property
    def algorithm(self) -> Any:
        """Built on first use, since a checkpoint decides its envs' scales and seeds."""
        if self._algorithm is None:
            experiment = self._experiment
            plan = EnvPlan(self._source, self._scales, experiment.seed, self._steps)
            config = build_config(experiment, self._coders[1])
            config.environment(FlatEnvs, env_config={"plan": plan})
            config.env_runners(env_runner_cls=FlatEnvRunner)
            config.reporting(min_sample_timesteps_per_iteration=experiment.point_spacing)
            seed_torch(experiment.seed)
            with _own_cause_raised():
                self._algorithm = config.algo_class(config, storage=self._tune_storage)
        return self._algorithm

    def train_until(self, step: int) -> Progress:
        metrics = self._iterate()
        while self._steps < step:
            metrics = self._iterate()
        return self.env_report.progress(self._steps, metrics)

    def _iterate(self) -> dict[str, float]:
        algorithm, seed = self.algorithm, self._experiment.seed
        seed_torch(seed, self._steps)
        seed_buffer(algorithm, seed, self._steps)
        with _own_cause_raised(), learners.divergence_named(self.learner):
            result = algorithm.train()
        replies = algorithm.env_runner_group.foreach_env_runner(take_progress)
        for steps, episodes, report in filter(None, replies):
            self._steps += steps
            self._episodes.extend(episodes)
            self.env_report.absorb(report)
        report = result.get(keys.LEARNER_RESULTS, {}).get(DEFAULT_MODULE_ID, {})
        metrics = learners.learner_metrics(report) | {"value/reward_scale": self._scales.reward}
        return self._episodes.metrics() | metrics | custom_metrics(result)

    def export_policy(self) -> SingleAgentPolicy:
        scales, clip = with_filter(self._scales, self.algorithm.env_runner)
        module = self.learner.module[DEFAULT_MODULE_ID]
        return export_module(module, self._experiment, self._coders, scales, self._steps, clip)

    @property
    def learner(self) -> Any:
        (reply,) = self.algorithm.learner_group.foreach_learner(lambda learner: learner)
        return reply.get()

    def facts(self) -> dict[str, str]:
        return {"engine": "RLlib", "device": str(self.learner.device)}

    def save(self, folder: Path) -> None:
        state = {
            "algorithm": self.algorithm.get_state(),
            "adapted": learners.adapted_values(self.learner),
            "buffer": buffer_state(self.algorithm),
            "scales": tuple(self._scales),
            "steps": self._steps,
            "episodes": self._episodes.arguments(),
            "envs": dict(self.algorithm.env_runner_group.foreach_env_runner(env_state)),
        }
        (folder / _STATE_FILE).write_bytes(pickle.dumps(state))

    def load(self, folder: Path) -> None:
        state = pickle.loads((folder / _STATE_FILE).read_bytes())
        self.close()
        self._scales, self._steps = Scales(*state["scales"]), state["steps"]
        self._episodes = RecentEpisodes(**state["episodes"])
        algorithm = self.algorithm
        saved = state["algorithm"][COMPONENT_LEARNER_GROUP][COMPONENT_LEARNER]
        learners.restore(self.learner, saved, state["adapted"], self._steps)
        algorithm.set_state(state["algorithm"])
        # `set_state` sent the runners the step count from before its metrics were restored.
        algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.set_state({keys.NUM_ENV_STEPS_SAMPLED_LIFETIME: state["steps"]})
        )
        restore = partial(restore_envs, states=state.get("envs", {}))
        algorithm.env_runner_group.foreach_env_runner(restore)
        if text := restore_buffer(algorithm, state["buffer"]):
            self.env_report.note("replay buffer", text)

    def close(self) -> None:
        if self._algorithm is not None:
            algorithm, self._algorithm = self._algorithm, None
            algorithm.stop()


@contextlib.contextmanager
def _own_cause_raised() -> Iterator[None]:
    """RLlib wraps an env's error in one of its own, and Ray wraps that."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, RollyardError):
            inner = (each for each in cause.args if isinstance(each, Exception))
            cause = getattr(cause, "cause", None) or cause.__cause__ or next(inner, None)
        if cause is None:
            raise
        raise getattr(cause, "cause", cause) from None
