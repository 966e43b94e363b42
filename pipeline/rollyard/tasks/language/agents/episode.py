"""One episode: the model speaks, its tools and the env answer, and so on until one of them ends it.

An episode is a generator. It yields what it waits for, so that many can be played side by side.
"""

import enum
import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rollyard.config.secrets import scrub
from rollyard.core.conversation import Conversation, Message, Text
from rollyard.core.errors import InputError, RollyardError, RunError, user_traceback
from rollyard.nn.language.calls import BadCallError, CallReader
from rollyard.nn.language.packing import Ids, Tokens, rows_of_turns
from rollyard.nn.language.sampling import Completion, Request, Sampling, text_of
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.tasks.language.agents.calling import Caller, CallTimeoutError, PendingCall
from rollyard.tasks.language.agents.envs import TextEnv, as_conversation, factory_of, read_reward
from rollyard.tasks.language.agents.tools import Toolbox, functions_named, text_of_result

MOST_CALLS = 16  # in one turn

Waiting = Generator[Request | PendingCall, Any, Any]


class Limit(enum.StrEnum):
    """What can end an episode before the env or the model does. Each is a metric."""

    TURNS = "turn_limit"
    LENGTH = "length_limit"
    TIME = "env_timeouts"
    TEMPLATE = "template_errors"


class Rules(NamedTuple):
    """The same for every episode of a batch. It travels to wherever the model is."""

    env: str | None
    env_config: dict[str, Any]
    tools: list[str]
    max_turns: int
    max_new_tokens: int
    max_length: int | None
    timeout: float
    sampling: Sampling
    keeps_envs: bool  # whether a reward function may read them
    secrets: Sequence[str] = ()  # which a tool's error must not teach the model


class Start(NamedTuple):
    """The episodes of a group differ only in `token_seed`."""

    seed: int
    token_seed: int
    prompt: Text = ""
    row: dict[str, Any] | None = None


class Turn(NamedTuple):
    context: Ids
    completion: Completion
    reward: float = 0.0


@dataclass
class Episode:
    """`opening` is how many messages came before the first turn."""

    seed: int
    conversation: Conversation = field(default_factory=lambda: Conversation([], []))
    opening: int = 0
    turns: list[Turn] = field(default_factory=list)
    env_return: float | None = None  # None where no env gives rewards
    is_success: bool | None = None
    limit: Limit | None = None
    calls: int = 0
    bad_calls: int = 0
    tool_errors: int = 0
    tool_timeouts: int = 0
    latest_error: str | None = None  # of a tool or of the template, for a notice
    env: Any = None  # a snapshot

    @property
    def is_broken_off(self) -> bool:
        """The limit on turns is the same for every episode, and so is part of the task."""
        return self.limit not in (None, Limit.TURNS)

    @property
    def completion(self) -> Completion:
        """All of the model's own tokens."""
        parts = [turn.completion for turn in self.turns]
        ids = tuple(token for part in parts for token in part.ids)
        log_probs = np.concatenate([np.zeros(0, np.float32), *(part.log_probs for part in parts)])
        return Completion(ids, log_probs, self.limit is None and parts[-1].is_finished)

    @property
    def rows(self) -> tuple[Tokens, ...]:
        """Each turn in the very context that it was sampled in. Turns that only add share a row."""
        turns = ((context + completion.ids, len(context)) for context, completion, _ in self.turns)
        return tuple(rows_of_turns(turns))


class BatchSetup:
    """What the episodes of a batch share."""

    def __init__(self, tokenizer: Tokenizer, rules: Rules) -> None:
        self.tokenizer, self.rules = tokenizer, rules
        self.factory = None if rules.env is None else factory_of(rules.env)
        self.functions = functions_named(rules.tools)

    @functools.cached_property
    def reader(self) -> CallReader:
        return CallReader(self.tokenizer)


class EpisodePlayer:
    """Plays one episode, which it fills in as it goes."""

    def __init__(self, setup: BatchSetup, start: Start) -> None:
        self._setup, self._start, self._rules = setup, start, setup.rules
        self._tokenizer = setup.tokenizer
        self._env: TextEnv | None = None
        self._rng, self._text = np.random.default_rng(start.token_seed), ""
        self.caller, self.episode = Caller(start.seed, setup.rules.timeout), Episode(start.seed)

    def play(self) -> Waiting:
        episode = self.episode
        yield from self._open()
        try:
            while not (episode.limit or (yield from self._take_turn())):
                if len(episode.turns) == self._rules.max_turns:
                    episode.limit = Limit.TURNS
            if (env := self._env) is not None and env.gives_rewards and not env.has_gymnasiums_form:
                reward = yield from self._ask("get_reward", env.inner.get_reward)
                self._reward(0.0 if reward is None else read_reward(reward, "get_reward"))
        except CallTimeoutError:
            episode.limit = Limit.TIME
        if self._env is not None and self._rules.keeps_envs:
            episode.env = self._env.snapshot()

    def close(self) -> PendingCall:
        """The env is closed in its own thread, which then ends."""
        inner = None if self._env is None else self._env.inner
        closing = self.caller.start(getattr(inner, "close", lambda: None))
        self.caller.close()
        return closing

    def _open(self) -> Waiting:
        start, factory, episode = self._start, self._setup.factory, self.episode
        opening = as_conversation(start.prompt) if start.prompt else None
        if factory is not None:
            try:
                make = functools.partial(TextEnv, factory, self._rules.env_config)
                self._env = env = yield from self._ask("its constructor", make)
                reset = functools.partial(env.reset, start.seed, start.row)
                opening = env.read_reset((yield from self._ask("reset", reset)), opening)
            except CallTimeoutError:
                raise RunError(
                    f"env: making and resetting it took over {self.caller.seconds:g} seconds. Fix "
                    "what hangs, or raise resources.step_timeout."
                ) from None
            episode.env_return = 0.0 if env.gives_rewards else None
        assert opening is not None
        self._toolbox = Toolbox([*self._setup.functions, *(self._env.tools if self._env else ())])
        episode.conversation = replace(opening[:0], tools=self._toolbox.schemas or opening.tools)
        self._add(opening)
        episode.opening = len(opening)

    def _take_turn(self) -> Waiting:
        """Returns whether the episode is over."""
        episode, rules, tokenizer = self.episode, self._rules, self._tokenizer
        if (context := self._context()) is None:
            return True
        limit = rules.max_length or tokenizer.limit
        room = min(tokenizer.room_after(context), limit - len(context), rules.max_new_tokens)
        if room < 1:
            episode.limit = Limit.LENGTH
            return True
        completion = yield Request(context, self._rng.random(room))
        episode.turns.append(Turn(context, completion))
        if not completion.is_finished and room < rules.max_new_tokens:
            episode.limit = Limit.LENGTH
        message = {"role": "assistant"}
        message["content"] = text_of(tokenizer, context, completion, rules.sampling)
        try:
            if tools := self._toolbox.schemas:
                message = self._setup.reader.message(context, completion.ids, tools, episode.calls)
        except BadCallError as error:
            episode.calls, episode.bad_calls = episode.calls + 1, episode.bad_calls + 1
            episode.conversation += Conversation([message], [True])
            # Many templates take a tool's message only after a call that was read.
            self._add(Conversation.of_turn("user", f"Error: {error}"))
            return False
        episode.conversation += Conversation([message], [True])
        if calls := message.get("tool_calls"):
            yield from self._carry_out(calls)
            return False
        if self._env is None or not self._env.has_gymnasiums_form:
            return True
        step = functools.partial(self._env.inner.step, message["content"])
        outcome = self._env.read_step((yield from self._ask("step", step)))
        self._reward(outcome.reward)
        episode.is_success = outcome.is_success
        if outcome.said is not None:
            self._add(outcome.said)
        if outcome.is_over:
            episode.limit = None
        return outcome.is_over

    def _context(self) -> Ids | None:
        """What the template makes of the conversation, as it will when the model is deployed.

        Where that only adds to the last turn, the sampled ids are kept: their text may encode to
        others. None if the template refuses what the model or a tool has written.
        """
        episode, tokenizer, template = self.episode, self._tokenizer, self._tokenizer.template
        if not episode.turns:
            self._text = template.context(episode.conversation)
            return tokenizer.encode_rendered(self._text)
        context, completion, _ = episode.turns[-1]
        so_far = self._text + tokenizer.text_of(completion.ids, context, with_frame=True)
        try:
            self._text = template.context_of_turn(episode.conversation)
        except InputError as error:
            episode.limit, episode.latest_error = Limit.TEMPLATE, f"In one episode, {error}"
            return None
        ids = tokenizer.encode_rendered(self._text)
        if self._text.startswith(so_far):
            known = tokenizer.encode_rendered(so_far)
            if ids[: len(known)] == known:
                return context + completion.ids + ids[len(known) :]
        return ids

    def _carry_out(self, calls: Any) -> Waiting:
        """One after the other, since a later call may need what an earlier one has done."""
        episode = self.episode
        for index, call in enumerate(calls):
            name, episode.calls = call["function"]["name"], episode.calls + 1
            try:
                if index >= MOST_CALLS:
                    raise BadCallError(f"A turn can have at most {MOST_CALLS} calls.")
                bound = self._toolbox.bound(name, call["function"]["arguments"])
                text = text_of_result((yield self.caller.start(bound)))
            except BadCallError as error:
                text, episode.bad_calls = f"Error: {error}", episode.bad_calls + 1
            except CallTimeoutError:
                text = f"Error: {name} gave no answer within {self.caller.seconds:g} seconds."
                episode.tool_timeouts += 1
            except (Exception, SystemExit) as error:
                text = text_of_result(f"Error: {type(error).__name__}: {error}")
                text = scrub(text, self._rules.secrets)
                episode.tool_errors += 1
                episode.latest_error = f"The tool {name} failed:\n{user_traceback(error)}"
            answer = {"role": "tool", "content": text, "name": name, "tool_call_id": call["id"]}
            self._add(Conversation([answer], [False]))

    def _ask(self, method: str, call: Callable[[], Any]) -> Waiting:
        """Unlike a tool's, a failure of the env is a fault of the user's code, and ends the run."""
        try:
            return (yield self.caller.start(call))
        except (RollyardError, CallTimeoutError):
            raise
        except (Exception, SystemExit) as error:
            said = self.episode.conversation.messages[-1:]
            after = f", after the reply {said[0]['content']!r:.300}" if said else ""
            raise RunError(
                f"env: {method} failed with the seed {self._start.seed}{after}:\n"
                f"{user_traceback(error)}"
            ) from error

    def _add(self, said: Conversation) -> None:
        messages = list(map(self._as_mere_text, said.messages))
        self.episode.conversation += Conversation(messages, [False] * len(messages))

    def _as_mere_text(self, message: Message) -> Message:
        text = message["content"].encode(errors="replace").decode()
        return message | {"content": self._tokenizer.as_mere_text(text)}

    def _reward(self, reward: float) -> None:
        episode = self.episode
        episode.env_return = (episode.env_return or 0.0) + reward
        if episode.turns:
            last = episode.turns[-1]
            episode.turns[-1] = last._replace(reward=last.reward + reward)
