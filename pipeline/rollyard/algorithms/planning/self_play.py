"""The sampler of AlphaZero and MuZero: search each position, and play the move."""

from typing import NamedTuple

import numpy as np

from rollyard.algorithms.planning.arenas import Arena, MoveOutcome
from rollyard.algorithms.planning.params import SearchParams
from rollyard.algorithms.planning.replay import Steps
from rollyard.environment.report import EnvReport, Episode
from rollyard.policy.searching_networks import AlphaZeroNetwork, MuZeroNetwork
from rollyard.sampling.collector import rollout_length
from rollyard.sampling.sampler import Experience, Sampler, SamplerState
from rollyard.seeds import Draws, Episodes, episode_seeds, generator
from rollyard.training.learner import LearnerSettings

SearchingNetwork = AlphaZeroNetwork | MuZeroNetwork


class SearchedSteps(NamedTuple):
    steps: list[Steps]  # one step of each env at a time
    follows_a_reset: bool


class SelfPlay(Sampler):
    def __init__(self, arena: Arena, settings: LearnerSettings[SearchParams]) -> None:
        self.arena, self._settings, self._report = arena, settings, EnvReport()
        # For each episode in flight: the first player's return, the length, and 1 or -1 for
        # whether that player is to move. It is None until the envs have been reset.
        self._in_flight: np.ndarray | None = None

    def describe(self) -> Arena:
        return self.arena

    def collect(self, weights: SearchingNetwork, env_steps: int) -> list[Experience[SearchedSteps]]:
        params, seed = self._settings.params, self._settings.seed
        envs, searched = range(params.num_envs), SearchedSteps([], self._in_flight is None)
        if self._in_flight is None:
            self.arena.reset(episode_seeds(seed, Episodes.TRAINING, envs, env_steps))
            self._in_flight = np.tile([0.0, 0.0, 1.0], (params.num_envs, 1))
        rng = generator(seed, Draws.ACTIONS, env_steps)
        experience = Experience(searched, envs, 0, [], [])
        for time in range(rollout_length(params, env_steps, self._settings.budget)):
            step, outcome = self._play(weights, rng)
            searched.steps.append(step)
            ended = self._ended_episodes(outcome, self._in_flight)
            experience.episodes += ended
            experience.ending_times += [time] * len(ended)
            experience.env_steps += int(outcome.is_transition.sum())
        return [experience]

    def take_report(self) -> EnvReport:
        report, self._report = self._report, EnvReport()
        report.absorb(self.arena.take_report())
        return report

    def get_state(self) -> SamplerState:
        arena = None if self._in_flight is None else self.arena.get_state()
        return {0: {"in_flight": self._in_flight, "arena": arena}}

    def set_state(self, state: SamplerState) -> None:
        goes_on = state[0]["arena"] is not None and self.arena.set_state(state[0]["arena"])
        self._in_flight = state[0]["in_flight"] if goes_on else None

    def close(self) -> None:
        self.arena.close()

    def _play(
        self, network: SearchingNetwork, rng: np.random.Generator
    ) -> tuple[Steps, MoveOutcome]:
        inputs = self.arena.inputs.map(np.copy)
        gumbel = rng.gumbel(size=inputs.masks.shape)
        if isinstance(network, AlphaZeroNetwork):
            search = network.search(inputs, gumbel, self.arena.rules())
        else:
            search = network.search(inputs, gumbel)
        # Random moves show it positions that it would not reach, and that a rival might.
        any_move = np.where(inputs.masks, rng.random(gumbel.shape), -1).argmax(axis=1)
        explores = rng.random(len(gumbel)) < self._settings.params.epsilon
        actions = np.where(explores, any_move, search.actions)
        outcome = self.arena.step(actions)
        rewards, signs, is_cut, is_transition = map(
            np.copy, outcome
        )  # an arena may reuse its arrays
        position = inputs.features, search.policies, search.values * network.reward_scale
        is_random = actions != search.actions
        return Steps(*position, actions, rewards, signs, is_cut, is_random, is_transition), outcome

    def _ended_episodes(self, outcome: MoveOutcome, in_flight: np.ndarray) -> list[Episode]:
        (rewards, signs, is_cut, is_transition), (returns, lengths, sides) = outcome, in_flight.T
        returns += sides * rewards
        lengths += is_transition
        sides *= signs
        ended = (signs == 0) | is_cut
        episodes = [(total, int(length)) for total, length, _ in in_flight[ended].tolist()]
        in_flight[ended] = 0, 0, 1
        if is_transition.any():
            self._report.count_rewards(
                float(rewards[is_transition].min()), float(rewards[is_transition].max())
            )
        return episodes
