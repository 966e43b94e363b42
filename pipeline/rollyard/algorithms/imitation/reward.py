"""The reward of GAIL and AIRL: the discriminator learns from each rollout, and then scores it."""

import math
from typing import Any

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
from rollyard.algorithms.on_policy.learned_reward import LearnedRewardStep
from rollyard.data.reading import read_dataset
from rollyard.nn.network import InputTensors, Network
from rollyard.nn.normalizers import RunningMoments
from rollyard.policy.reward import LearnedReward, steps_after_the_end
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Draws, generator
from rollyard.training.learner import LearnerSettings

_PAST_STEPS, _NEWEST_SHARE = 20_000, 0.2
_FIRST_UPDATES = 100  # so that the policy does not start by chasing the reward of random weights


class DiscriminatorReward(LearnedRewardStep):
    """The discriminator also sees a sample of all the policy's past steps.

    Once the policy acts like the teacher, its newest steps would teach it nothing about what is
    bad, and the reward would forget that.
    """

    def __init__(self, network: Network, settings: LearnerSettings[GAILParams]) -> None:
        super().__init__((network.encoder.space, network.decoder.space), settings)
        self._network, self._params, self._seed = network, settings.params, settings.seed
        logged = read_dataset(str(settings.dataset), self.encoder, self.decoder, has_rewards=False)
        columns = logged.features, logged.raw_actions, logged.next_features, logged.terminated
        self._teachers = Transitions(*columns)
        self._past, self._metrics = self._teachers.at(slice(0)), dict[str, float]()
        self.discriminator = Discriminator(
            self._params,
            self.decoder,
            self._scales_of(self._teachers),
            self._log_probability,
            generator(settings.seed, Draws.DISCRIMINATOR),
        )
        self._levels = 0.0, 0.0  # what is added to each step's reward, and that after the end

    def exported(self) -> LearnedReward:
        return self.discriminator.exported(*self._levels)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | self._metrics

    def get_state(self) -> dict[str, Any]:
        discriminator = self.discriminator.get_state()
        return {"discriminator": discriminator, "past": list(self._past), "levels": self._levels}

    def set_state(self, state: dict[str, Any]) -> None:
        self.discriminator.set_state(state["discriminator"])
        self._past, self._levels = Transitions._make(state["past"]), state["levels"]

    def rewards(self, rollout: Rollout, env_steps: int) -> np.ndarray:
        params, is_transition, newest = (
            self._params,
            rollout.is_transition,
            self.learn_from(rollout, env_steps),
        )
        steps = self.decoder, newest.features, newest.raw_actions
        reward = self.exported()
        earned = reward(*steps, np.zeros_like(newest.terminated), params.gamma)
        absorbed = reward.after_the_end
        if not isinstance(params, AIRLParams):  # -log(1 - D), where D is the odds as a probability
            earned, absorbed = np.logaddexp(0, earned), np.logaddexp(0, absorbed)
        self._metrics["train/learned_reward"] = float(earned.mean())
        rewards = np.zeros(is_transition.shape)
        rewards[is_transition] = (
            earned + absorbed * steps_after_the_end(params.gamma) * newest.terminated
        )
        return rewards

    def learn_from(self, rollout: Rollout, env_steps: int) -> Transitions:
        """Train the discriminator on the teacher's steps, and on the policy's new and past ones."""
        params, updates = self._params, self._params.discriminator_updates
        newest, rng = (
            _transitions_of(rollout),
            generator(self._seed, Draws.DISCRIMINATOR, env_steps),
        )
        if not len(self._past.features):
            self.discriminator.scales = self._scales_of(self._teachers.followed_by(newest))
            updates += _FIRST_UPDATES
        self._remember(newest, env_steps, rng)

        def some(steps: Transitions, count: int) -> Transitions:
            return steps.at(rng.integers(len(steps.features), size=count))

        size = params.minibatch_size
        new = math.ceil(_NEWEST_SHARE * size)
        for _ in range(updates):
            learners = some(newest, new).followed_by(some(self._past, size - new))
            self._metrics = self.discriminator.update(some(self._teachers, size), learners)
        teacher_share, newest_share, past_share = (
            absorbed_share(steps.terminated, params.gamma)
            for steps in (self._teachers, newest, self._past)
        )
        policy_share = _NEWEST_SHARE * newest_share + (1 - _NEWEST_SHARE) * past_share
        absorbed, shift = log_odds_of_the_end(teacher_share, policy_share)
        if isinstance(params, AIRLParams):  # its r is of the size of a log probability
            shift -= float(self._log_probability(newest).mean())
        self._levels = shift, absorbed
        return newest

    def _remember(self, newest: Transitions, env_steps: int, rng: np.random.Generator) -> None:
        """Each doubling of the run gets about as much room, so the first, poor policies stay."""
        count, held = len(newest.features), len(self._past.features)
        if held + count > _PAST_STEPS:
            rollouts = 1 + env_steps / count
            kept = min(math.ceil(_PAST_STEPS / rollouts / (1 + math.log(rollouts))), count)
            newest = newest.at(rng.permutation(count)[:kept])
            self._past = self._past.at(rng.permutation(held)[: _PAST_STEPS - kept])
        self._past = self._past.followed_by(newest)

    def _scales_of(self, steps: Transitions) -> tuple[np.ndarray, np.ndarray]:
        return RunningMoments.of(steps.features).normalizer(self.encoder.measured())

    @torch.no_grad()
    def _log_probability(self, steps: Transitions) -> Tensor:
        """Under the policy half the time, and otherwise at random, which stands for its past.

        It uses no masks, since a dataset has none.
        """
        network = self._network
        blank = network.encoder.blank(len(steps.features), network.decoder.num_options)
        inputs = InputTensors.of(blank._replace(features=steps.features))
        distribution = network.distribution(network.embed(inputs)[0], inputs.masks)
        log_prob = distribution.log_prob(torch.from_numpy(steps.raw_actions))
        decoder = network.decoder
        at_random = -np.log(decoder.choices).sum() - decoder.num_continuous * math.log(2)
        return torch.logaddexp(log_prob, torch.tensor(float(at_random))) - math.log(2)


def _transitions_of(rollout: Rollout) -> Transitions:
    reached = rollout.inputs.features[1:].copy()
    reached[rollout.truncated] = rollout.final_inputs.features
    columns = rollout.inputs.features[:-1], rollout.raw_actions, reached, rollout.terminated
    return Transitions(*columns).at(rollout.is_transition)
