"""When a trial is evaluated, which of its policies is the best so far, and how that should act."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from rollyard.environment.batch import EnvBatch
from rollyard.environment.seeds import Episodes, episode_seeds, global_generators_seeded
from rollyard.environment.source import EnvSource
from rollyard.experiment.schema import Experiment
from rollyard.policy.episodes import Played, acting_as_deployed, play
from rollyard.policy.policy import Policy, read_policy
from rollyard.policy.score import MAX_PARALLEL_ENVS, mean_interval, require_same_spaces

POLICY_DIR = "policy"
# Unless `evaluation.every` is set, evaluating may take this many env steps for each training step.
_ALLOWANCE, _COMPILED_ALLOWANCE = 0.1, 0.5
_FREE_STEPS = 10_000
# Where sampling leads but not clearly, this many times the episodes decide.
_MORE_EPISODES = 5


@dataclass
class _Standing:
    best_return: float | None = None
    steps_spent: int = 0


class Selection:
    """Every evaluation plays the same seeds, so that luck differs as little as it can."""

    def __init__(self, experiment: Experiment) -> None:
        self.best: Policy | None = None
        self._experiment, self._settings = experiment, experiment.evaluation
        self._source = EnvSource.of(experiment).beside_training(experiment)
        self._standing = _Standing()
        self._envs: EnvBatch | None = None
        with self._opened() as envs:
            self.env_kind, self.time_limit = envs.kind, envs.time_limit

    @property
    def best_return(self) -> float | None:
        return self._standing.best_return

    def is_affordable(self, env_steps: int) -> bool:
        allowance = (_COMPILED_ALLOWANCE if self.env_kind == "compiled" else _ALLOWANCE) * env_steps
        within = self._standing.steps_spent < max(_FREE_STEPS, allowance)
        return within or self._settings.every is not None

    def consider(
        self, policy: Policy, is_exact: bool = False, training_return: float | None = None
    ) -> dict[str, float]:
        """Evaluate `policy`, and keep it if none did better; on a tie the later one wins.

        One that is the exact optimum is kept in any case, since only luck could beat it. Training
        samples its actions, so sampling is tried too where `training_return` is clearly higher.
        """
        standing = self._standing
        if self._settings.actions != "auto":
            policy = policy._acting(sampled=self._settings.actions == "sampled")
        with self._opened() as envs:
            require_same_spaces(policy, envs, self._source)
            played = self._play(policy, envs)
            standing.steps_spent += int(played.lengths.sum())
            is_promising = training_return is not None and _is_clear(
                training_return - played.returns
            )
            if is_promising and self._may_choose(policy):
                sampling = policy._acting(sampled=True)
                with_sampling = self._play(sampling, envs)
                if _is_clear(with_sampling.returns - played.returns):
                    policy, played = sampling, with_sampling
        mean = float(played.returns.mean())
        if is_exact or standing.best_return is None or mean >= standing.best_return:
            self.best, standing.best_return = policy, mean
        return {
            "eval/return_mean": mean,
            "eval/return_std": float(played.returns.std()),
            "eval/episode_length_mean": float(played.lengths.mean()),
        }

    def score_again(self) -> None:
        """After a resume. On an env that has changed meanwhile, the old score would stand."""
        if self.best is not None:
            with self._opened() as envs:
                require_same_spaces(self.best, envs, self._source)
                self._standing.best_return = float(self._play(self.best, envs).returns.mean())

    def choose_actions(self, training_return: float | None) -> None:
        """At the end: the best policy samples only if that is clearly better than being greedy."""
        best, experiment = self.best, self._experiment
        if best is None or self.best_return is None or not self._may_choose(best):
            return
        trained_elsewhere = experiment.env_config != self._source.config or experiment.schedule
        is_ruled_out = training_return is not None and training_return <= self.best_return
        if is_ruled_out and not (best.sampled or trained_elsewhere):
            return
        with self._opened() as envs:
            for times in (1, _MORE_EPISODES):
                sampled, greedy = (
                    self._play(best._acting(sampled), envs, times) for sampled in (True, False)
                )
                lead = sampled.returns - greedy.returns
                if lead.mean() <= 0 or _is_clear(lead):
                    break
        self.best = best._acting(sampled=_is_clear(lead))

    def save(self, folder: Path) -> None:
        (folder / "selection.json").write_text(json.dumps(asdict(self._standing)))
        if self.best is not None:
            self.best.save(folder / POLICY_DIR)

    def load(self, folder: Path) -> None:
        self._standing = _Standing(**json.loads((folder / "selection.json").read_bytes()))
        self.best = read_policy(folder / POLICY_DIR) if (folder / POLICY_DIR).is_dir() else None

    def close(self) -> None:
        if self._envs is not None:
            envs, self._envs = self._envs, None
            envs.close()

    def _may_choose(self, policy: Policy) -> bool:
        return self._settings.actions == "auto" and policy._can_sample

    @contextlib.contextmanager
    def _opened(self) -> Iterator[EnvBatch]:
        """The envs stay open for the next time, unless training needs their place."""
        if self._envs is None:
            with global_generators_seeded(self._experiment.seed, Episodes.SELECTION):
                size = min(self._settings.periodic_episodes, MAX_PARALLEL_ENVS)
                self._envs = self._source.fastest_batch(size, self._experiment.params.num_envs)
        yield self._envs
        if self._source.copies == "one_at_a_time":
            self.close()

    def _play(self, policy: Policy, envs: EnvBatch, times: int = 1) -> Played:
        seed, count = self._experiment.seed, times * self._settings.periodic_episodes
        seeds = episode_seeds(seed, Episodes.SELECTION, range(count))
        with global_generators_seeded(seed, Episodes.SELECTION):
            decide = acting_as_deployed(policy, envs, seeds[0])
            return play(envs, decide, seeds, self._settings.max_steps)


def _is_clear(lead: np.ndarray) -> bool:
    """Whether the mean of these differences is above zero by more than luck."""
    return len(lead) > 1 and mean_interval(lead)[0] > 0
