"""The loop of GAIL and AIRL: after each rollout the discriminator learns, and then pays for it."""

import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.imitation.discriminator import (
    Discriminator,
    Transitions,
    absorbed_share,
    log_odds_of_the_end,
)
from rollyard.algorithms.imitation.params import AIRLParams, GAILParams
from rollyard.algorithms.ppo.trainer import PPOTrainer, actor_for
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy
from rollyard.core.records import Progress
from rollyard.data.reading import read_dataset
from rollyard.nn.network import InputTensors
from rollyard.nn.normalizers import RunningMoments
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.reward import steps_after_the_end
from rollyard.sampling.collector import Collector
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Draws, generator

FORMAT_VERSION, _STATE_FILE = 1, "imitation.pkl"
_PAST_STEPS, _NEWEST_SHARE = 20_000, 0.2
_UNTRAINED_STEPS = 8_000
_FIRST_UPDATES = 100  # so that the policy does not start by chasing the reward of random weights


class ImitationTrainer(PPOTrainer):
    """The discriminator also sees a sample of all the policy's past steps.

    Once the policy acts like the teacher, its newest steps would teach it nothing about what is
    bad, and the reward would forget that.
    """

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        super().__init__(experiment, device)
        assert isinstance(experiment.params, GAILParams)
        self._own_params, envs = experiment.params, self._envs
        try:
            logged = read_dataset(
                str(experiment.dataset), envs.encoder, envs.decoder, has_rewards=False
            )
        except BaseException:
            self.close()
            raise
        columns = logged.features, logged.decisions, logged.next_features, logged.terminated
        self._teachers = Transitions(*columns)
        self._past, self._metrics = self._teachers.at(slice(0)), dict[str, float]()
        self.discriminator = Discriminator(
            self._own_params,
            envs.decoder,
            self._scales_of(self._teachers),
            self._log_probability,
            generator(experiment.seed, Draws.DISCRIMINATOR),
        )
        self._levels = 0.0, 0.0  # what is added to each step's reward, and that after the end

    def train_until(self, step: int) -> Progress:
        is_airl = isinstance(self._own_params, AIRLParams)
        if is_airl and self._experiment.init_from is not None and self._env_steps == 0:
            self._watch_an_untrained_policy()
        progress = super().train_until(step)
        return replace(progress, metrics=progress.metrics | self._metrics)

    def export_policy(self) -> Policy:
        policy = super().export_policy()
        assert isinstance(policy, SingleAgentPolicy)
        if isinstance(self._own_params, AIRLParams):
            policy._reward = self.discriminator.exported(*self._levels)
        return policy

    def save(self, folder: Path) -> None:
        super().save(folder)
        state = {
            "format_version": FORMAT_VERSION,
            "discriminator": self.discriminator.get_state(),
            "past": list(self._past),
            "levels": self._levels,
        }
        (folder / _STATE_FILE).write_bytes(pickle.dumps(state))

    def load(self, folder: Path) -> None:
        state = pickle.loads((folder / _STATE_FILE).read_bytes())
        if state["format_version"] > FORMAT_VERSION:
            raise InputError("This run was saved by a newer Rollyard. Upgrade it to restore this.")
        super().load(folder)
        self.discriminator.set_state(state["discriminator"])
        self._past = Transitions._make(state["past"])
        self._levels = state["levels"]

    def _learned_rewards(self, rollout: Rollout) -> np.ndarray:
        params, real = self._own_params, rollout.real
        self._discriminate(newest := _transitions_of(rollout))

        steps = self._envs.decoder, newest.features, newest.decisions
        reward = self.discriminator.exported(*self._levels)
        earned = reward(*steps, np.zeros_like(newest.terminated), params.gamma)
        absorbed = reward.after_the_end
        if not isinstance(params, AIRLParams):  # -log(1 - D), where D is the odds as a probability
            earned, absorbed = np.logaddexp(0, earned), np.logaddexp(0, absorbed)
        self._metrics["train/learned_reward"] = float(earned.mean())
        rewards = np.zeros(real.shape)
        rewards[real] = earned + absorbed * steps_after_the_end(params.gamma) * newest.terminated
        return rewards

    def _watch_an_untrained_policy(self) -> None:
        """Give the discriminator bad steps to learn from, which a trained policy does not take.

        Without them, the reward could pay for a failure that only the teacher has shown.
        """
        envs, experiment = self._envs, self._experiment
        length = math.ceil(min(_UNTRAINED_STEPS, experiment.steps / 10) / envs.size)
        actor = actor_for(self._params, self._new_network(), envs.size)
        rollout = Collector(envs, actor, experiment.seed).collect(length, self._params, 0)
        self._discriminate(_transitions_of(rollout))
        self._env_steps += rollout.env_steps

    def _discriminate(self, newest: Transitions) -> None:
        """Train the discriminator on the teacher's steps, and on the policy's new and past ones."""
        params, updates = self._own_params, self._own_params.discriminator_updates
        rng = generator(self._experiment.seed, Draws.DISCRIMINATOR, self._env_steps)
        if not len(self._past.features):
            self.discriminator.scales = self._scales_of(self._teachers.followed_by(newest))
            updates += _FIRST_UPDATES
        self._remember(newest, rng)

        def some(steps: Transitions, count: int) -> Transitions:
            return steps.at(rng.integers(len(steps.features), size=count))

        size = params.minibatch_size
        new = math.ceil(_NEWEST_SHARE * size)
        for _ in range(updates):
            learners = some(newest, new).followed_by(some(self._past, size - new))
            self._metrics = self.discriminator.update(some(self._teachers, size), learners)
        of_teacher, of_newest, of_past = (
            absorbed_share(steps.terminated, params.gamma)
            for steps in (self._teachers, newest, self._past)
        )
        of_policy = _NEWEST_SHARE * of_newest + (1 - _NEWEST_SHARE) * of_past
        absorbed, shift = log_odds_of_the_end(of_teacher, of_policy)
        if isinstance(params, AIRLParams):  # its r is of the size of a log probability
            shift -= float(self._log_probability(newest).mean())
        self._levels = shift, absorbed

    def _remember(self, newest: Transitions, rng: np.random.Generator) -> None:
        """Each doubling of the run gets about as much room, so the first, poor policies stay."""
        count, held = len(newest.features), len(self._past.features)
        if held + count > _PAST_STEPS:
            rollouts = 1 + self._env_steps / count
            kept = min(math.ceil(_PAST_STEPS / rollouts / (1 + math.log(rollouts))), count)
            newest = newest.at(rng.permutation(count)[:kept])
            self._past = self._past.at(rng.permutation(held)[: _PAST_STEPS - kept])
        self._past = self._past.followed_by(newest)

    def _scales_of(self, steps: Transitions) -> tuple[np.ndarray, np.ndarray]:
        moments, measured = RunningMoments.of(steps.features), self._envs.encoder.measured()
        mean, std = np.where(measured, moments.mean, 0), np.where(measured, moments.std(), 1)
        return mean.astype(np.float32), std.astype(np.float32)

    @torch.no_grad()
    def _log_probability(self, steps: Transitions) -> Tensor:
        """Under the policy half the time, and otherwise at random, which stands for its past.

        It uses no masks, since a dataset has none.
        """
        network = self._on_cpu
        blank = network.encoder.blank(len(steps.features), network.decoder.num_options)
        inputs = InputTensors.of(blank._replace(features=steps.features))
        distribution = network.distribution(network.embed(inputs)[0], inputs.masks)
        of_policy = distribution.log_prob(torch.from_numpy(steps.decisions))
        decoder = network.decoder
        at_random = -np.log(decoder.choices).sum() - decoder.num_continuous * math.log(2)
        return torch.logaddexp(of_policy, torch.tensor(float(at_random))) - math.log(2)


def _transitions_of(rollout: Rollout) -> Transitions:
    reached = rollout.inputs.features[1:].copy()
    reached[rollout.truncated] = rollout.final_inputs.features
    columns = rollout.inputs.features[:-1], rollout.decisions, reached, rollout.terminated
    return Transitions(*columns).at(rollout.real)
