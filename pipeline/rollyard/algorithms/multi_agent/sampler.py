"""Some copies of the game with all that plays them, in the trial's process or an env runner's."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollyard.algorithms.multi_agent.collector import Episode, GameCollector, Request
from rollyard.algorithms.multi_agent.identity import Identities
from rollyard.algorithms.multi_agent.learners import Layout
from rollyard.algorithms.multi_agent.spec import TeamSpec
from rollyard.algorithms.multi_agent.states import StateTable
from rollyard.config.agents import AgentSettings
from rollyard.config.schema import Experiment
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.report import EnvReport
from rollyard.policy.rules import Rule
from rollyard.sampling.collector import Actor
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Episodes, seed_global_generators
from rollyard.tasks.multi_agent.players import contestant_named, player_for
from rollyard.tasks.multi_agent.roster import Roster


class Sampled(NamedTuple):
    rollouts: list[Rollout]
    states: np.ndarray  # the table that their rows point to, and no wider than zero if they do not
    episodes: list[Episode]
    report: EnvReport
    masked: set[str]  # the agents that have been given action masks


class Sampler:
    """It has those of the run's `envs`, as env runner number `worker` or, with 0, as the trial."""

    def __init__(self, experiment: Experiment, envs: range, worker: int = 0) -> None:
        spec, settings = experiment.spec, experiment.agents or AgentSettings()
        assert isinstance(spec, TeamSpec)
        seed_global_generators(experiment.seed, Episodes.TRAINING, worker)
        named = {name: contestant_named(name, "agents.fixed") for name in settings.fixed.values()}
        source = GameSource.of(experiment)
        source = replace(source, worker_index=worker, num_workers=experiment.resources.env_runners)
        game = source.game()
        roster = Roster.of(game.spaces, game.settings)
        # A rule may look at the envs themselves, so they cannot be compiled ones.
        has_rules = any(isinstance(each, Rule) for each in named.values())
        batch_of = source.plain_batch if has_rules else source.fastest_batch
        self._envs: GameBatch = batch_of(game, len(envs), roster.groups, spec.needs_state)
        try:
            source.prepare_for_training(self._envs)
            groups, learner = self._envs.groups[: len(roster.policies)], spec.learner_class()
            self._layout = layout = Layout(
                roster,
                [(group.encoder.space, group.decoder.space) for group in groups],
                [group.places for group in groups],
                self._envs.states.shape[1],
                [
                    Identities(roster.codes_of(agents), experiment.policy.frames)
                    for agents in roster.policies.values()
                ],
            )

            def new_actors() -> list[Actor]:
                networks = [learner.new_network(experiment, layout, i) for i in range(len(groups))]
                each = zip(networks, groups, strict=True)
                return [
                    learner.new_actor(experiment, one, len(group.values)) for one, group in each
                ]

            fixed = [player_for(self._envs, a, named[name]) for a, name in roster.fixed.items()]
            self._collector = GameCollector(
                self._envs,
                roster,
                layout.identities,
                new_actors,
                fixed,
                experiment.seed,
                envs.start,
            )
            self._rollouts = learner.new_rollouts(experiment, layout)
            self._points_to_states = learner.points_to_states
        except BaseException:
            self._envs.close()
            raise

    def layout(self) -> Layout:
        return self._layout

    def sample(self, request: Request) -> Sampled:
        record, episodes = self._collector.collect(request)
        report = self._envs.take_report()
        report.count_rewards(float(record.rewards.min()), float(record.rewards.max()))
        states = StateTable(record, self._layout.state_size if self._points_to_states else 0)
        rollouts = [each.of(record, states) for each in self._rollouts]
        return Sampled(rollouts, states.whole(), episodes, report, set(self._envs.mask_sources))

    def get_state(self) -> dict[str, Any]:
        rollouts = [each.get_state() for each in self._rollouts]
        return {"collector": self._collector.get_state(), "rollouts": rollouts}

    def set_state(self, state: dict[str, Any]) -> bool:
        """For a sampler that has not sampled yet. False if it starts new episodes."""
        if goes_on := self._collector.set_state(state["collector"]):
            for each, saved in zip(self._rollouts, state["rollouts"], strict=True):
                each.set_state(saved)
        return goes_on or state["collector"] is None

    def close(self) -> None:
        self._envs.close()
