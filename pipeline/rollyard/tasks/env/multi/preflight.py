"""Trying what training will do with a game, before anything slow is started."""

import contextlib
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from rollyard.config.places import cluster_address
from rollyard.config.registry import specs_for
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, errors_about, failures_as_bad_input
from rollyard.core.records import Checked, Plan
from rollyard.environment.checks.huge_bounds import require_decided
from rollyard.environment.checks.repeats import note_order
from rollyard.environment.loading.references import make_callback
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.games import RLlibGame, TurnBasedGame
from rollyard.environment.multi_agent.python import PythonGames
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.spaces.structure import children, describe, rebuild
from rollyard.policy.rules import Rule
from rollyard.seeds import Episodes
from rollyard.tasks.env.checks import check_network, check_searched_arguments, other_configs
from rollyard.tasks.env.multi.findings import notice_of_sides, with_findings
from rollyard.tasks.env.multi.matches import Lineup, play
from rollyard.tasks.env.multi.roster import Roster, suit_one_policy
from rollyard.tasks.env.multi.score import TeamScorer
from rollyard.tasks.env.multi.sides import Evidence
from rollyard.tasks.env.multi.spec import GameAlgorithmSpec
from rollyard.tasks.env.single.spec import kind_of_actions
from rollyard.tasks.env.video import can_record
from rollyard.tasks.preflight import checking, require_room_for, with_searched_algorithms

_TURNS_TRIED = 3  # of each agent
_ORDER_STEPS = 50  # how far into an episode the check looks for a sign that no seed decides it


def check_here(
    experiment: Experiment, factory: Any, plan: Plan, is_alone_in_process: bool = False
) -> Checked:
    """The experiment that it returns has `agents.sides`."""
    source = GameSource.of(experiment, factory)
    with checking(experiment, is_alone_in_process) as (checked, files):
        with failures_as_bad_input():
            checked.experiment, evidence = with_findings(experiment, source)
            source = GameSource.of(checked.experiment, factory)
            files.end_of_env()
            roster, stored, can_render = _check_game(checked, source, plan, evidence)
        if evidence is not None:
            checked.notices["sides"] = notice_of_sides(roster, evidence)
        if not source.is_standard:
            note_order(checked, source, source.episode_order(_ORDER_STEPS))
        checked.require_no_refusal(plan)
        _check_other_configs(checked.experiment, source, roster)
        if plan.kind == "tune":
            check_searched_arguments(checked.experiment, source)
        for reference in experiment.callbacks:
            make_callback(reference)
        used, checked.sources = files.result()
    checked.provenance = replace(used, spaces=stored, can_render=can_render)
    return checked


def _check_game(
    checked: Checked, source: GameSource, plan: Plan, evidence: Evidence | None
) -> tuple[Roster, list[dict[str, Any]], bool]:
    """Returns the roster, the trained agents' spaces as they are stored, and if it can render."""
    experiment = checked.experiment
    tried = [*with_searched_algorithms(experiment, plan), experiment]
    needs_state = any(game_spec_of(each).needs_state for each in tried)
    with contextlib.closing(game := source.game()):
        roster = Roster.of(game.spaces, game.settings)
        envs = PythonGames([game], roster.groups, source.reading, needs_state)
        for group in () if plan.spaces else envs.groups:
            require_decided(group.decoder)
        _try_players(experiment, envs, roster)
        TeamScorer(experiment).check_objective(envs, roster)
        checked.notices |= envs.take_report().notices
        if plan.spaces:
            _require_stored_spaces(plan, envs, roster)
        for each in tried:
            _require_fit(each, envs, roster, evidence)
            game_spec_of(each).check_on(each, envs, roster)
            if not cluster_address():  # a cluster's nodes may be larger than this one
                require_room_for(game_spec_of(each).memory_needs(each, envs, roster))
            for group in envs.groups[: len(roster.policies)]:
                check_network(each, group.encoder, group.decoder)
        stored = [
            describe(spaces.Dict([(agent, game.spaces[agent][part]) for agent in roster.trained]))
            for part in range(2)
        ]
        return roster, stored, can_record(source, game.env)


def game_spec_of(experiment: Experiment) -> GameAlgorithmSpec:
    assert isinstance(experiment.spec, GameAlgorithmSpec)
    return experiment.spec


def _try_players(experiment: Experiment, envs: GameBatch, roster: Roster) -> None:
    """A few steps with the fixed agents, with the opponent and with the baseline."""
    scorer, baseline = TeamScorer(experiment), experiment.evaluation.baseline
    lineups: list[Lineup] = [{**dict.fromkeys(roster.trained), **scorer.fixed(roster)}]
    for seat in scorer.seats(roster, Episodes.REPORT, 1)[:2]:
        lineups.append(seat.lineup(None if baseline is None else Rule(baseline)))
    for lineup in lineups:
        play(envs, lineup, [0], _TURNS_TRIED * len(envs.agents))


def _require_stored_spaces(plan: Plan, envs: GameBatch, roster: Roster) -> None:
    observations, actions = (dict(children(rebuild(each)) or []) for each in plan.spaces)
    for agent in roster.trained:
        if agent not in observations or agent not in actions:
            raise InputError(f"{plan.if_spaces_differ} The policy is not trained to play {agent}.")
        if not suit_one_policy((observations[agent], actions[agent]), envs.spaces[agent]):
            raise InputError(
                f"{plan.if_spaces_differ} The policy of {agent} is trained on "
                f"{observations[agent]} and {actions[agent]}, and the env has "
                f"{' and '.join(map(str, envs.spaces[agent]))}. The two must agree."
            )


def _require_fit(
    experiment: Experiment, envs: PythonGames, roster: Roster, evidence: Evidence | None
) -> None:
    has_own_rewards = evidence and not evidence.have_a_common_reward(roster.trained)

    def why_not(spec: Any) -> str | None:
        for agent in roster.trained:
            kind = kind_of_actions(envs.seats[envs.places[agent]].decoder)
            if kind not in spec.actions:
                return f"takes {' or '.join(spec.actions)}, and {agent} has {kind}"
            if envs.seats[envs.places[agent]].encoder.sets and "policy.sets" not in spec.uses:
                return f"takes no sets or graphs, and {agent} observes one"
        if spec.needs_common_reward and len(sides := roster.trained_sides) > 1:
            return (
                f"needs a reward that is common to the trained agents, and {sides[0][0]} competes "
                f"with {sides[1][0]}. Train one side, with the others in agents.fixed"
            )
        if spec.needs_common_reward and has_own_rewards:
            return (
                "needs a reward that is common to the trained agents, and here each has its own. "
                "To have it learn from their mean, set agents.sides=[['*']]"
            )
        if not spec.takes_turns and _takes_turns(envs):
            return "takes agents that act at the same time, as in a PettingZoo parallel_env"
        return _why_it_is_no_duel(envs, roster) if spec.needs_duel else None

    if reason := why_not(experiment.spec):
        names = [spec.name for spec in specs_for(experiment.spec.task) if not why_not(spec)]
        raise InputError(
            f"algorithm: {experiment.algorithm} {reason}. These fit this env: {', '.join(names)}."
        )
    if game_spec_of(experiment).needs_state and not envs.states.size:
        raise InputError(
            f"algorithm: {experiment.algorithm} learns from the state of the whole game, and this "
            "env has only images or sets. Give it a state() of up to 4,096 numbers, or use ppo or "
            "vdn."
        )


def _why_it_is_no_duel(envs: PythonGames, roster: Roster) -> str | None:
    if len(envs.agents) != 2 or not _takes_turns(envs):
        return "takes two players who move in turn, as in a PettingZoo AEC env"
    if not roster.is_competitive:
        return "takes two rivals, and here both are on one side. If they compete, set agents.sides"
    if not suit_one_policy(*envs.spaces.values()):
        return "plays both seats with one network, and the two have different spaces"
    return "takes no images" if envs.seats[0].encoder.images else None


def _takes_turns(envs: PythonGames) -> bool:
    """RLlib's API does not say, so it goes by the first steps."""
    if not isinstance(envs.games[0], RLlibGame) or len(envs.agents) == 1:
        return isinstance(envs.games[0], TurnBasedGame)
    counts = []
    steps, lineup = _TURNS_TRIED * len(envs.agents), dict.fromkeys(envs.agents)
    play(envs, lineup, [0], steps, before_step=lambda _: counts.append(envs.acting.sum()))
    return bool(max(counts) == 1)


def _check_other_configs(experiment: Experiment, source: GameSource, roster: Roster) -> None:
    """A scored env may have more or fewer agents of each kind, and one that trains may not."""
    if not (others := other_configs(experiment, source)):
        return
    with contextlib.closing(source.game()) as game:
        usual = game.spaces
    for key, other in others.items():
        with (
            errors_about(key),
            failures_as_bad_input(),
            contextlib.closing(other.plain_batch(other.game(), 1)) as envs,
        ):
            theirs = Roster.of(envs.spaces, other.agents)
            if not key.startswith("evaluation.") and theirs != roster:
                raise InputError("the agents must stay the same during training.")
            for agent in theirs.trained:
                models = [agent] if agent in usual else roster.trained
                if not any(suit_one_policy(usual[each], envs.spaces[agent]) for each in models):
                    raise InputError(f"it gives {agent} other spaces than it is trained on.")
            _try_players(experiment, envs, theirs)
