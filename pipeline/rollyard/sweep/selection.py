"""When a trial is evaluated, and which of its policies is the best so far."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from rollyard.environment.seeds import Episodes, episode_seeds, global_generators_seeded
from rollyard.environment.source import EnvSource
from rollyard.experiment.schema import Experiment
from rollyard.policy.episodes import acting, play
from rollyard.policy.policy import Policy, read_policy
from rollyard.policy.score import MAX_PARALLEL_ENVS, require_same_spaces

POLICY_DIR = "policy"
# Unless `evaluation.every` is set, evaluating may take this many env steps for each training step.
_ALLOWANCE, _COMPILED_ALLOWANCE = 0.1, 0.5
_FREE_STEPS = 10_000


@dataclass
class _Standing:
    best_return: float | None = None
    steps_spent: int = 0


class Selection:
    """Every evaluation plays the same seeds, so that luck differs as little as it can."""

    def __init__(self, experiment: Experiment) -> None:
        self.best: Policy | None = None
        self._settings = settings = experiment.evaluation
        count = settings.periodic_episodes
        self._seeds = episode_seeds(experiment.seed, Episodes.SELECTION, range(count))
        self._seed = experiment.seed
        self.source = EnvSource.of(experiment).for_evaluation(experiment)
        with global_generators_seeded(self._seed, Episodes.SELECTION):
            size = min(count, MAX_PARALLEL_ENVS)
            self._envs = self.source.fastest_batch(size, experiment.params.num_envs)
        self._standing = _Standing()

    @property
    def env_kind(self) -> str:
        return self._envs.kind

    @property
    def time_limit(self) -> int | None:
        return self._envs.time_limit

    @property
    def best_return(self) -> float | None:
        return self._standing.best_return

    def is_affordable(self, env_steps: int) -> bool:
        allowance = (_COMPILED_ALLOWANCE if self.env_kind == "compiled" else _ALLOWANCE) * env_steps
        within = self._standing.steps_spent < max(_FREE_STEPS, allowance)
        return within or self._settings.every is not None

    def consider(self, policy: Policy, is_exact: bool = False) -> dict[str, float]:
        """Evaluate `policy`, and keep it if none did better; on a tie the later one wins.

        One that is the exact optimum is kept in any case, since only luck could beat it.
        """
        require_same_spaces(policy, self._envs, self.source)
        with global_generators_seeded(self._seed, Episodes.SELECTION):
            played = play(
                self._envs, acting(policy, self._envs), self._seeds, self._settings.max_steps
            )
        mean, standing = float(played.returns.mean()), self._standing
        standing.steps_spent += int(played.lengths.sum())
        if is_exact or standing.best_return is None or mean >= standing.best_return:
            self.best, standing.best_return = policy, mean
        return {
            "eval/return_mean": mean,
            "eval/return_std": float(played.returns.std()),
            "eval/episode_length_mean": float(played.lengths.mean()),
        }

    def save(self, folder: Path) -> None:
        (folder / "selection.json").write_text(json.dumps(asdict(self._standing)))
        if self.best is not None:
            self.best.save(folder / POLICY_DIR)

    def load(self, folder: Path) -> None:
        self._standing = _Standing(**json.loads((folder / "selection.json").read_bytes()))
        self.best = read_policy(folder / POLICY_DIR) if (folder / POLICY_DIR).is_dir() else None

    def close(self) -> None:
        self._envs.close()
