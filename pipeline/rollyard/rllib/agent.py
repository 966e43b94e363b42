"""PPO, A2C and REINFORCE as a trial runs them."""

from pathlib import Path
from typing import Any

from rollyard.experiment.schema import Experiment
from rollyard.policy.policy import Policy
from rollyard.policy.to_ppo import starting_tensors
from rollyard.rllib.algorithm import PPO
from rollyard.rllib.config import config_for
from rollyard.rllib.results import env_steps_in, metrics_in


class OwnAgent:
    is_finished = False

    def __init__(self, experiment: Experiment, spacing: int, storage: Any) -> None:
        self._experiment = experiment
        # Without the storage, RLlib would make itself a folder under the user's home.
        self.algorithm = PPO(config_for(experiment, spacing), storage=storage)
        self.found = self.algorithm._found

    def start_from(self, policy: Policy) -> None:
        tensors = starting_tensors(policy, self._experiment.policy)
        for reply in self.algorithm.learner_group.foreach_learner(
            lambda learner: learner.trainer.start_from(tensors)
        ):
            snapshot = reply.get()
        self.algorithm._network.load_snapshot(snapshot)
        self.found.masked = policy.masked

    def iterate(self) -> tuple[int, dict[str, float]]:
        result = self.algorithm.train()
        return env_steps_in(result), metrics_in(result)

    def to_policy(self) -> Policy:
        policy = self.algorithm.to_policy()
        policy.algorithm = self._experiment.algorithm
        return policy

    def facts(self) -> dict[str, str]:
        """Where several learners differ, as in their node, each one's is listed."""
        replies = self.algorithm.learner_group.foreach_learner(lambda learner: learner.facts())
        each = [reply.get() for reply in replies]
        facts = {name: ", ".join(dict.fromkeys(one[name] for one in each)) for name in each[0]}
        collector = self.algorithm.env_runner.collector  # none where remote runners sample
        if collector is not None and collector.envs.processes > 1:
            facts["env_processes"] = str(collector.envs.processes)
        return facts

    def save(self, folder: Path) -> None:
        self.algorithm.save_checkpoint(str(folder))

    def load(self, folder: Path) -> None:
        self.algorithm.load_checkpoint(str(folder))

    def close(self) -> None:
        self.algorithm.stop()
