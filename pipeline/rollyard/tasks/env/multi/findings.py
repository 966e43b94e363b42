"""Filling in the settings under `agents` that only playing the env can show."""

import contextlib
from typing import Any

from rollyard.config.changes import changed
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.environment.multi_agent.discovery import find_respawning
from rollyard.environment.multi_agent.games import ParallelGame, RLlibGame
from rollyard.environment.multi_agent.source import GameSource
from rollyard.seeds import Episodes, global_generators_seeded
from rollyard.tasks.env.multi.roster import Roster, fixed_agents
from rollyard.tasks.env.multi.sides import Evidence, as_patterns, watch_random_play


def with_findings(experiment: Experiment, source: GameSource) -> tuple[Experiment, Evidence | None]:
    """Also returns what showed the sides, unless the experiment says who competes."""
    evidence = None
    with (
        global_generators_seeded(0, Episodes.REPORT),
        contextlib.closing(source.plain_batch(game := source.game(), 1)) as envs,
    ):
        settings = game.settings
        for name, kind in (("seats", RLlibGame), ("respawn", ParallelGame)):
            if getattr(settings, name) and not isinstance(game, kind):
                raise InputError(f"agents.{name}: this is for the API {kind.api}. Leave it out.")
        Roster.of(envs.spaces, settings.model_copy(update={"self_play": "none"}))  # fails sooner
        findings: dict[str, Any] = {"agents.seats": settings.seats}
        if isinstance(game, ParallelGame) and settings.respawn is None:
            findings["agents.respawn"] = game.respawns = find_respawning(envs)
        if settings.sides is None:
            evidence = watch_random_play(envs, list(envs.spaces))
            findings["agents.sides"] = as_patterns(_sides_by(evidence, experiment, source))
    return changed(experiment, findings, "the env"), evidence


def _sides_by(evidence: Evidence, experiment: Experiment, source: GameSource) -> list[list[str]]:
    fixed = list(fixed_agents(evidence.agents, source.agents))
    trained = [agent for agent in evidence.agents if agent not in fixed]
    has_opponent = experiment.evaluation.opponent is not None
    is_known_to_compete = has_opponent or source.agents.self_play != "none"
    sides = evidence.sides(is_known_to_compete)
    if has_opponent and fixed and len(sides) == 1:
        return [trained, fixed]
    # The score of a single trained agent is its own return, whatever the sides are.
    is_moot = len(trained) == 1 or (is_known_to_compete and len(evidence.agents) == 2)
    if evidence.relations.rivals.any() or is_moot or not (unknown := evidence.in_doubt(trained)):
        return sides
    cause = f"random play seldom or never changed the rewards of {', '.join(unknown):.200}"
    if evidence.is_too_short:
        cause = "this env is too slow for enough random play"
    raise InputError(
        f"agents.sides: {cause}, so nothing shows who competes, and the score depends on that. "
        "Set it to [['*']] for one team, to [] if each plays for itself, or to a list of patterns "
        "for each side, such as [['red_*'], ['blue_*']]."
    )


def notice_of_sides(roster: Roster, evidence: Evidence) -> str:
    if roster.is_competitive:
        sides = " against ".join(", ".join(side) for side in roster.sides)
        text = f"The agents compete: {sides:.300}. Each side is scored against fixed opponents."
    elif len(roster.trained) == 1:
        text = "Random play showed no rivals. The score is the return of the trained agent."
    else:
        text = "In random play each agent had a reward of its own, and none gained as another lost"
        if evidence.have_a_common_reward(roster.trained):
            text = "In random play the rewards rose and fell together"
        text += ", so the agents are one team. The score is their mean return."
    return f"{text} To say otherwise, set agents.sides."
