"""What `rollyard check` prints."""

import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rollyard.environment.checks.survey import Breach, Survey
from rollyard.reports.wording import count_of, number

_SEEDING = {
    "works": "works: the same seed repeats an episode, and another seed does not",
    "no randomness": "repeats, and another seed changed nothing: no randomness was seen",
    "global generators": "the env draws from `random` or `np.random`, which Rollyard seeds for it. "
    "With `self.np_random` it would repeat anywhere",
    "broken": "the env does not repeat an episode from its seed. Rollyard seeds the generators "
    "that it holds, and a note below says if that is not enough",
    None: "not tried",
}
_INDENT, _MOST_AGENTS = 14, 12


def as_text(survey: Survey) -> str:
    speed, episodes = survey.steps_per_second, len(survey.episode_lengths)
    rows = [
        ("Observations", textwrap.shorten(survey.observation_space, 400)),
        ("Actions", textwrap.shorten(survey.action_space, 400)),
        ("Masks", f"from {survey.action_masks}" if survey.action_masks else "none"),
        ("Speed", f"{number(speed)} steps/s, called from Python" if speed else "not measured"),
        ("Episodes", f"{episodes:,} ended in {survey.steps:,} steps of random actions"),
        ("  length", _spread(survey.episode_lengths)),
        ("  return", _spread(survey.episode_returns)),
        ("Reward", _spread(survey.rewards)),
        ("Seeding", _SEEDING[survey.seeding]),
    ]
    if survey.agents:
        rows[:3] = _about_agents(survey)
    elif not survey.observation_space:  # the task has no env
        rows = list(survey.facts)
    rows += [
        ("Chosen", "\n".join(f"{key}: {value}" for key, value in survey.chosen.items())),
        *(("Error" if breach.fatal else "Warning", _told(breach)) for breach in survey.breaches),
        *(("Note", text) for text in survey.notices.values()),
        ("Result", "ready to train" if survey.can_train else "cannot train: fix the errors above"),
    ]
    hanging = "\n" + " " * _INDENT
    return "\n".join(
        name.ljust(_INDENT) + text.replace("\n", hanging) for name, text in rows if text
    )


def as_json(survey: Survey) -> dict[str, Any]:
    return (
        {
            "ok": survey.can_train,
            "observation_space": survey.observation_space,
            "action_space": survey.action_space,
            "action_masks": survey.action_masks,
            "steps": survey.steps,
            "steps_per_second": survey.steps_per_second,
            "episodes": len(survey.episode_lengths),
            "episode_length": _statistics(survey.episode_lengths),
            "episode_return": _statistics(survey.episode_returns),
            "reward": _statistics(survey.rewards),
            "seeding": survey.seeding,
            "chosen": survey.chosen,
            "breaches": [asdict(breach) | {"text": _told(breach)} for breach in survey.breaches],
            "notices": list(survey.notices.values()),
        }
        | _agents_as_json(survey)
        | survey.details
    )


def _about_agents(survey: Survey) -> list[tuple[str, str]]:
    state = f"{survey.state_size:,} numbers, from state()" if survey.state_size else "none"
    rows = [
        ("API", f"{survey.api}, with {count_of(len(survey.agents), 'agent')}"),
        ("State", state),
    ]
    for name, agent in list(survey.agents.items())[:_MOST_AGENTS]:
        rows += [
            ("Agent", f"{name}, which acted {count_of(agent.decisions, 'time')}"),
            ("  sees", textwrap.shorten(agent.observation_space, 400)),
            ("  does", textwrap.shorten(agent.action_space, 400)),
            ("  masks", f"from {agent.action_masks}" if agent.action_masks else ""),
            ("  return", _spread(agent.episode_returns)),
        ]
    if len(survey.agents) > _MOST_AGENTS:
        rows.append(("Agents", f"{len(survey.agents) - _MOST_AGENTS:,} more, which --json lists"))
    return rows


def _agents_as_json(survey: Survey) -> dict[str, Any]:
    if not survey.agents:
        return {}
    agents = {name: asdict(agent) for name, agent in survey.agents.items()}
    for agent in agents.values():
        agent["episode_return"] = _statistics(agent.pop("episode_returns"))
    return {"api": survey.api, "state_size": survey.state_size, "agents": agents}


def _told(breach: Breach) -> str:
    times = f" ({breach.count:,} times in all)" if breach.count > 1 else ""
    if breach.field in ("env", "dataset"):
        return breach.text + times
    return f"At step {breach.step:,}, {breach.text.removesuffix(',')}{times}."


def _statistics(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    mean, std = statistics.fmean(values), statistics.pstdev(map(float, values))
    return {"mean": mean, "std": std, "min": min(values), "max": max(values)}


def _spread(values: Sequence[float]) -> str:
    if (summary := _statistics(values)) is None:
        return ""
    mean, std, low, high = (number(value + 0.0).removesuffix(".0") for value in summary.values())
    return f"always {low}" if low == high else f"mean {mean}, deviation {std}, from {low} to {high}"
