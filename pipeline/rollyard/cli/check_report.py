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


def as_text(found: Survey) -> str:
    speed, episodes = found.steps_per_second, len(found.episode_lengths)
    rows = [
        ("Observations", textwrap.shorten(found.observation_space, 400)),
        ("Actions", textwrap.shorten(found.action_space, 400)),
        ("Masks", f"from {found.action_masks}" if found.action_masks else "none"),
        ("Speed", f"{number(speed)} steps/s, called from Python" if speed else "not measured"),
        ("Episodes", f"{episodes:,} ended in {found.steps:,} steps of random actions"),
        ("  length", _spread(found.episode_lengths)),
        ("  return", _spread(found.episode_returns)),
        ("Reward", _spread(found.rewards)),
        ("Seeding", _SEEDING[found.seeding]),
    ]
    if found.agents:
        rows[:3] = _about_agents(found)
    elif not found.observation_space:  # the task has no env
        rows = list(found.facts)
    rows += [
        *(("Error" if breach.fatal else "Warning", _told(breach)) for breach in found.breaches),
        *(("Note", text) for text in found.notices.values()),
        ("Result", "ready to train" if found.can_train else "cannot train: fix the errors above"),
    ]
    hanging = "\n" + " " * _INDENT
    return "\n".join(
        name.ljust(_INDENT) + text.replace("\n", hanging) for name, text in rows if text
    )


def as_json(found: Survey) -> dict[str, Any]:
    return (
        {
            "ok": found.can_train,
            "observation_space": found.observation_space,
            "action_space": found.action_space,
            "action_masks": found.action_masks,
            "steps": found.steps,
            "steps_per_second": found.steps_per_second,
            "episodes": len(found.episode_lengths),
            "episode_length": _statistics(found.episode_lengths),
            "episode_return": _statistics(found.episode_returns),
            "reward": _statistics(found.rewards),
            "seeding": found.seeding,
            "breaches": [asdict(breach) | {"text": _told(breach)} for breach in found.breaches],
            "notices": list(found.notices.values()),
        }
        | _agents_as_json(found)
        | found.details
    )


def _about_agents(found: Survey) -> list[tuple[str, str]]:
    state = f"{found.state_size:,} numbers, from state()" if found.state_size else "none"
    rows = [("API", f"{found.api}, with {count_of(len(found.agents), 'agent')}"), ("State", state)]
    for name, agent in list(found.agents.items())[:_MOST_AGENTS]:
        rows += [
            ("Agent", f"{name}, which acted {count_of(agent.decisions, 'time')}"),
            ("  sees", textwrap.shorten(agent.observation_space, 400)),
            ("  does", textwrap.shorten(agent.action_space, 400)),
            ("  masks", f"from {agent.action_masks}" if agent.action_masks else ""),
            ("  return", _spread(agent.episode_returns)),
        ]
    if len(found.agents) > _MOST_AGENTS:
        rows.append(("Agents", f"{len(found.agents) - _MOST_AGENTS:,} more, which --json lists"))
    return rows


def _agents_as_json(found: Survey) -> dict[str, Any]:
    if not found.agents:
        return {}
    agents = {name: asdict(agent) for name, agent in found.agents.items()}
    for agent in agents.values():
        agent["episode_return"] = _statistics(agent.pop("episode_returns"))
    return {"api": found.api, "state_size": found.state_size, "agents": agents}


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
    if (found := _statistics(values)) is None:
        return ""
    mean, std, low, high = (number(value + 0.0).removesuffix(".0") for value in found.values())
    return f"always {low}" if low == high else f"mean {mean}, deviation {std}, from {low} to {high}"
