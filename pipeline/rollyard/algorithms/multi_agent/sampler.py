"""Some copies of the game with all that plays them, in the trial's process or an env runner's."""

import functools
from dataclasses import replace

import numpy as np
import torch

from rollyard.algorithms.multi_agent.collector import GameCollector, TeamWeights
from rollyard.algorithms.multi_agent.identity import Identities
from rollyard.algorithms.multi_agent.states import StateTable
from rollyard.algorithms.multi_agent.team_learner import (
    Settings,
    TeamLayout,
    TeamLearner,
    TeamSteps,
)
from rollyard.config.agents import AgentSettings
from rollyard.config.schema import Experiment
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.report import EnvReport
from rollyard.policy.rules import Rule
from rollyard.sampling.collector import Actor, rollout_length
from rollyard.sampling.costs import CostMeter
from rollyard.sampling.sampler import Experience, Sampler, SamplerState
from rollyard.seeds import Episodes, seed_global_generators
from rollyard.tasks.env.multi.players import contestant_named, player_for
from rollyard.tasks.env.multi.roster import Roster
from rollyard.training.building import closed_on_failure
from rollyard.training.learner import LearnerSettings
from rollyard.training.loop import Loop
from rollyard.training.multipliers import Multipliers


class GameSampler(Sampler):
    """The sampler of a `share` of the run's envs. `worker` is 0 in the trial's own process."""

    def __init__(
        self,
        learner: type[TeamLearner],
        settings: Settings,
        agents: AgentSettings,
        source: GameSource,
        needs_state: bool,
        share: range,
        worker: int = 0,
    ) -> None:
        self._settings, self._share, self._worker = settings, share, worker
        seed_global_generators(settings.seed, Episodes.TRAINING, worker)
        named = {name: contestant_named(name, "agents.fixed") for name in agents.fixed.values()}
        source = replace(source, worker_index=worker)
        game = source.game()
        roster = Roster.of(game.spaces, game.settings)
        # A rule may look at the envs themselves, so they cannot be compiled ones.
        has_rules = any(isinstance(each, Rule) for each in named.values())
        batch_of = source.plain_batch if has_rules else source.fastest_batch
        self._envs: GameBatch = batch_of(game, len(share), roster.groups, needs_state)
        with closed_on_failure(self._envs):
            source.prepare_for_training(self._envs)
            groups = self._envs.groups[: len(roster.policies)]
            self._layout = layout = TeamLayout(
                roster,
                [(group.encoder.space, group.decoder.space) for group in groups],
                [group.places for group in groups],
                self._envs.states.shape[1],
                [
                    Identities(roster.codes_of(names), settings.policy.frames)
                    for names in roster.policies.values()
                ],
            )

            def new_actors() -> list[Actor]:
                networks = [learner.new_network(layout, settings, i) for i in range(len(groups))]
                each = zip(networks, groups, strict=True)
                return [learner.new_actor(one, len(group.values), settings) for one, group in each]

            fixed = [player_for(self._envs, a, named[name]) for a, name in roster.fixed.items()]
            self._collector = GameCollector(
                self._envs,
                roster,
                layout.identities,
                new_actors,
                fixed,
                settings.seed,
                share.start,
            )
            self._rollouts = learner.new_rollouts(layout, settings.params)
            self._points_to_states = learner.points_to_states
            self._meter = CostMeter(settings.bounds, len(share))

    def describe(self) -> TeamLayout:
        return self._layout

    def collect(self, weights: TeamWeights, env_steps: int) -> list[Experience[TeamSteps]]:
        length = rollout_length(self._settings.params, env_steps, self._settings.budget)
        record, episodes = self._collector.collect(weights, length, env_steps)
        self._envs.report.count_rewards(float(record.rewards.min()), float(record.rewards.max()))
        costs = None
        if self._settings.bounds:  # a bound is the team's, so every agent pays for any one's cost
            rewards, ended = record.rewards.mean(axis=1), record.ended
            costs = self._meter.measure(
                rewards, record.info_values, np.ones_like(ended), ended, self.prices
            )
            record = record._replace(rewards=record.rewards - costs.charges[:, None])
        states = StateTable(record, self._layout.state_size if self._points_to_states else 0)
        rollouts = [each.of(record, states) for each in self._rollouts]
        steps = TeamSteps(rollouts, states.whole(), episodes, set(self._envs.mask_sources))
        finished = (
            [(each.score, each.length) for each in episodes],
            [each.time for each in episodes],
        )
        return [Experience(steps, self._share, length * len(self._share), *finished, costs=costs)]

    def take_report(self) -> EnvReport:
        return self._envs.take_report()

    def get_state(self) -> SamplerState:
        rollouts = [each.get_state() for each in self._rollouts]
        own = {"collector": self._collector.get_state(), "rollouts": rollouts}
        return {self._worker: own | {"costs": self._meter.so_far.copy()}}

    def set_state(self, state: SamplerState) -> None:
        own = state.get(self._worker, {"collector": None})
        if self._collector.set_state(own["collector"]):
            for each, saved in zip(self._rollouts, own["rollouts"], strict=True):
                each.set_state(saved)
            self._meter.so_far[:] = own.get("costs", 0)
        elif own["collector"] is not None:
            self._envs.report.note(
                "episodes restarted",
                "The episodes in flight start anew, since the env did not repeat them from their "
                "seeds and actions.",
            )

    def close(self) -> None:
        self._envs.close()


def build_team_loop(
    experiment: Experiment, learner: type[TeamLearner], needs_state: bool, device: torch.device
) -> Loop:
    settings, agents = LearnerSettings.of(experiment), experiment.agents or AgentSettings()
    source = replace(
        GameSource.for_training(experiment), num_workers=experiment.resources.env_runners
    )
    make_sampler = functools.partial(GameSampler, learner, settings, agents, source, needs_state)
    sampler: Sampler
    if experiment.resources.env_runners:
        from rollyard.training.env_runners import RemoteSampler, RunnerSettings  # imports Ray

        # Every column of a rollout has its place in a learner, so no runner may be missing.
        parts = experiment.num_envs, experiment.resources, RunnerSettings(restarts=None)
        sampler = RemoteSampler.start(make_sampler, *parts)
    else:
        sampler = make_sampler(range(experiment.num_envs))
    with closed_on_failure(sampler):
        layout, *others = sampler.describe_each()
        for other in others:
            layout.require_agents(other.roster.groups)
        return Loop(
            sampler, learner(layout, settings, agents, device), (), Multipliers.of(experiment)
        )
