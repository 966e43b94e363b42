"""From an experiment and its cases to a batch of episodes, and what is to be said about those."""

import collections
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets
from rollyard.core.conversation import Conversation, Message, as_given
from rollyard.data.language.layouts import Example, prompt_of_row
from rollyard.nn.language.sampling import Sampling
from rollyard.seeds import Draws, Episodes, episode_seeds, generator
from rollyard.tasks.language.agents.episode import Episode, Limit, Rules, Start
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.spec import params_of

MAX_TURNS, TIMEOUT = 20, 60.0  # by default

_COUNTS = "calls", "bad_calls", "tool_errors", "tool_timeouts"
_LIMITS = {
    Limit.TURNS: "reached the limit on turns, which is {max_turns}. If they need more, raise "
    "max_episode_steps",
    Limit.LENGTH: "filled the model's context or params.max_length, and ended there",
    Limit.TIME: "ended because the env gave no answer within resources.step_timeout, which is "
    "{timeout:g} s",
    Limit.TEMPLATE: "ended because the chat template refused a message",
}


def rules_of(experiment: Experiment, purpose: Episodes, is_greedy: bool = False) -> Rules:
    params, is_training = params_of(experiment), purpose == Episodes.TRAINING
    return Rules(
        experiment.env,
        experiment.env_config if is_training else experiment.scored_env_config,
        experiment.tools,
        experiment.max_episode_steps or MAX_TURNS,
        params.max_new_tokens,
        params.max_length,
        experiment.resources.step_timeout or TIMEOUT,
        Sampling(params.temperature, is_greedy, params.stop_strings, draws_by_race=True),
        any(reward.function for reward in experiment.reward),
        known_secrets(experiment.model_dump()),
    )


def starts_of(
    experiment: Experiment,
    examples: Sequence[Example],
    purpose: Episodes,
    steps: int = 0,
    group_size: int = 1,
) -> list[Start]:
    """Each group has one seed for its envs. No two purposes share a seed."""
    seeds = episode_seeds(experiment.seed, purpose, range(len(examples)), steps)
    rng, starts = generator(experiment.seed, Draws.TOKENS, purpose, steps), []
    for index, example in enumerate(examples):
        prompt, row = example.prompt, None
        if experiment.env is not None and experiment.dataset is not None:
            prompt = prompt_of_row(example)
            row = example.columns | ({"prompt": as_given(prompt)} if prompt else {})
        starts.append(Start(seeds[index // group_size], int(rng.integers(2**63)), prompt, row))
    return starts


def answer_of(example: Example, episode: Episode) -> Answer:
    """A check or a reward model takes the last reply, and all before it as the prompt."""
    conversation, completion = episode.conversation, episode.completion
    last = max((at for at, is_own in enumerate(conversation.learned) if is_own), default=None)
    text = "" if last is None else conversation.messages[last]["content"]
    example = replace(example, prompt=conversation[:last].as_context())
    return Answer(example, text, completion.ids, completion.is_finished, episode.rows, episode)


def figures_of_episodes(episodes: Sequence[Episode]) -> dict[str, float]:
    """The means of an episode. Those of tools are there only if there are tools."""
    columns = columns_of(episodes)
    limits = columns.pop("limit")
    columns |= {limit.value: [each == limit for each in limits] for limit in Limit}
    return {name: float(np.mean(values)) for name, values in columns.items()}


def columns_of(episodes: Sequence[Episode]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {"turns": [len(each.turns) for each in episodes]}
    columns["limit"] = [each.limit and each.limit.value for each in episodes]
    if any(each.conversation.tools for each in episodes):
        columns |= {name: [getattr(each, name) for each in episodes] for name in _COUNTS}
    if any(each.is_success is not None for each in episodes):
        columns["success"] = [bool(each.is_success) for each in episodes]
    return columns


def warnings_about(episodes: Sequence[Episode], rules: Rules) -> list[str]:
    counts = collections.Counter(each.limit for each in episodes)
    warnings = [
        f"{counts[limit]:,} of {len(episodes):,} episodes {text.format(**rules._asdict())}."
        for limit, text in _LIMITS.items()
        if counts[limit]
    ]
    if timeouts := sum(each.tool_timeouts for each in episodes):
        warnings.append(
            f"{timeouts:,} of the tool calls gave no answer within resources.step_timeout, which "
            f"is {rules.timeout:g} s. The model was told so, and went on."
        )
    errors, calls = sum(e.tool_errors for e in episodes), sum(e.calls for e in episodes)
    if errors > calls / 2:
        warnings.append(
            f"In {errors:,} of {calls:,} calls the tool raised an error. Read it in the "
            "transcripts, since the tool itself may be at fault."
        )
    return warnings


def notices_about(episodes: Sequence[Episode]) -> dict[str, str]:
    """For the user to hear of once in training."""
    notices, openings = dict[str, str](), dict[int, list[Message]]()
    for each in episodes:
        if each.latest_error is not None:
            notices.setdefault("tool", each.latest_error)
        opening = each.conversation.messages[: each.opening]
        if openings.setdefault(each.seed, opening) != opening:
            notices["seed"] = (
                "env: two copies began differently with the same seed, so a group does not compare "
                "like with like, and a resume is not exact. Draw everything from reset's `seed`."
            )
    return notices


def as_text(conversation: Conversation) -> str:
    """A transcript for people to read."""
    lines = []
    for message in conversation.messages:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = (
            f"{f['name']}({json.dumps(f['arguments'], ensure_ascii=False)})" for f in functions
        )
        thought = message.get("reasoning_content")
        parts = thought and f"(thinks: {thought})", message["content"], *calls
        lines.append(f"{message['role']}: {' '.join(filter(None, parts))}")
    return "\n".join(lines)
