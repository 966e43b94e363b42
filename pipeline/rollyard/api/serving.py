"""`rollyard serve`: a policy behind HTTP."""

import contextlib
import functools
import json
import socket
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import numpy as np
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from gymnasium import spaces
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from starlette.requests import ClientDisconnect

from rollyard.api.serving_access import LOOPBACK, require_access
from rollyard.core.errors import InputError, did_you_mean
from rollyard.environment.spaces.layout import Column
from rollyard.environment.spaces.masks import observes_mask
from rollyard.policy.logs import LogsPolicy
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.team import Team

if TYPE_CHECKING:
    from rollyard.api.serving_log import LoggingPlayer

MAX_SESSIONS, IDLE_SECONDS = 1000, 3600
_MOST_DROPPED_NAMES = 100_000
# A request may have this much room for each number of an observation and a mask, and this beside.
_BYTES_PER_NUMBER, _SPARE_BYTES, _BYTES_FOR_SETS = 32, 2**20, 2**25


Served = SingleAgentPolicy | Team | LogsPolicy
Body = TypeVar("Body", bound=BaseModel)
# Has a policy act on an observation and a mask, and gives the reply.
Answer = Callable[[Any, Any, Any], dict[str, Any]]


class _ActRequest(BaseModel, extra="forbid", strict=True):
    """A field's description completes the error for a bad value."""

    observation: Any = Field(description='is missing. Send {"observation": ...}.')
    action_mask: Any = None
    session: Annotated[str, Field(max_length=200)] | int | None = Field(
        None, description="must be up to 200 characters."
    )
    reset: bool = Field(False, description="must be true or false.")
    step: NonNegativeInt | None = Field(
        None, description="must be a whole number, from 0 at an episode's start."
    )


class _RewardRequest(BaseModel, extra="forbid", strict=True):
    id: str = Field(description='must be that of an answer, as in {"id": ..., "reward": 1}.')
    reward: float = Field(allow_inf_nan=False, gt=-1e30, lt=1e30, description="must be a number.")
    terminated: bool = Field(False, description="must be true or false.")


def _plain_answer(policy: Served, observation: Any, mask: Any) -> dict[str, Any]:
    return {"action": policy.act(observation, action_mask=mask)}


class _Episode(NamedTuple):
    policy: Served
    steps: int
    last_used: float


class Sessions:
    """A session holds one episode's memory. Only an idle one is dropped to make room."""

    def __init__(self, policy: Served, most: int, idle_seconds: float) -> None:
        self._policy, self._most, self._idle_seconds = policy, most, idle_seconds
        networks = [each._network for each in _by_agent(policy).values()]
        self.are_needed = any(each.frames > 1 or each.memory_width > 0 for each in networks)
        self._open: OrderedDict[str, _Episode] = OrderedDict()
        self._dropped: OrderedDict[str, None] = OrderedDict()

    def act(
        self,
        name: str | None,
        resets: bool,
        observation: Any,
        mask: Any,
        step: int | None = None,
        answer: Answer = _plain_answer,
    ) -> dict[str, Any]:
        """`step` is the number of earlier steps in the episode, as the client counts them."""
        if not self.are_needed:
            self._policy.reset()
            return answer(self._policy, observation, mask)
        assert not isinstance(self._policy, LogsPolicy)
        if name is None:
            raise InputError(
                "session is missing. This policy acts on what it has seen earlier in the episode, "
                'so name each episode, as in "session": "episode-1".'
            )
        episode = None if resets or step == 0 else self._continued(name)
        policy, steps, _ = episode or (self._policy._copy(self._policy.sampled), 0, 0.0)
        if step not in (None, steps):
            raise HTTPException(
                409,
                f"step is {step}, and this session is at step {steps}. A request was lost or "
                "repeated, or the server was restarted. Start the episode again with step 0.",
            )
        if name not in self._open:
            self._make_room()
        reply = answer(policy, observation, mask)
        self.end(name)  # only now, so a bad request changes nothing
        self._open[name] = _Episode(policy, steps + 1, time.monotonic())
        return reply

    def end(self, name: str) -> None:
        self._open.pop(name, None)
        self._dropped.pop(name, None)

    def _continued(self, name: str) -> _Episode | None:
        if name in self._dropped:
            raise HTTPException(
                409,
                "This session was idle and was dropped to make room, so its episode is forgotten. "
                'Start another with "reset": true.',
            )
        return self._open.get(name)

    def _make_room(self) -> None:
        if len(self._open) < self._most:
            return
        oldest, episode = next(iter(self._open.items()))
        if time.monotonic() - episode.last_used < self._idle_seconds:
            raise HTTPException(
                429, f"There are {self._most:,} sessions. End one with DELETE /sessions/NAME."
            )
        self.end(oldest)
        self._dropped[oldest] = None
        if len(self._dropped) > _MOST_DROPPED_NAMES:
            self._dropped.popitem(last=False)


def application(
    policy: Served,
    host: str = LOOPBACK,
    most_sessions: int = MAX_SESSIONS,
    idle_seconds: float = IDLE_SECONDS,
    token: str | None = None,
    player: "LoggingPlayer | None" = None,
) -> FastAPI:
    """The handlers are coroutines, so they take turns and no two use the policy at once."""

    async def admit(request: Request) -> None:
        require_access(request, host, token)

    # The pages of OpenAPI would load scripts from the internet.
    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)])
    sessions = Sessions(policy, most_sessions, idle_seconds)
    numbers = sum(
        each._encoder.num_features + each._encoder.num_pixels + each._decoder.num_options
        for each in _by_agent(policy).values()
    )
    has_sets = any(each._encoder.sets for each in _by_agent(policy).values())
    limit = (_BYTES_FOR_SETS if has_sets else _SPARE_BYTES) + _BYTES_PER_NUMBER * numbers

    @app.get("/")
    async def about() -> dict[str, Any]:
        shared = {"needs_session": sessions.are_needed}
        if isinstance(policy, Team):
            return shared | {"agents": {k: _about(each) for k, each in _by_agent(policy).items()}}
        if isinstance(policy, LogsPolicy):
            return _about_columns(policy) | shared
        return _about(policy) | shared

    @app.post("/act")
    async def act(request: Request) -> dict[str, Any]:
        body, answer = await _parse(request, limit, _ActRequest), _plain_answer
        name, mask = None if body.session is None else str(body.session), body.action_mask
        if player is not None:
            starts = body.reset or body.step == 0
            answer = functools.partial(player.answer, session=name, starts=starts)
        try:
            observation = _observation_for(policy, body.observation, mask)
            # A number too large for float32 is refused by name.
            with np.errstate(over="ignore"), _writing():
                reply = sessions.act(name, body.reset, observation, mask, body.step, answer)
        except InputError as error:
            raise HTTPException(400, _printable(str(error))) from None
        return reply | {"action": _plain(reply["action"])}

    @app.post("/reward")
    async def reward(request: Request) -> dict[str, Any]:
        if player is None:
            raise HTTPException(404, "This server keeps no log. Start it with --log FOLDER.")
        body = await _parse(request, _SPARE_BYTES, _RewardRequest)
        with _writing():
            if not player.log.has_decision(body.id):
                raise HTTPException(404, f"id {body.id!a:.80} is that of no decision in this log.")
            player.log.add_reward(body.id, body.reward, body.terminated)
        return {"id": body.id}

    @app.delete("/sessions/{name:path}", status_code=204)
    async def end(name: str) -> None:
        sessions.end(name)
        if player is not None:
            with _writing():
                player.log.end_session(name)

    return app


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HTTPException(503, f"The log cannot be written: {error.strerror}.") from None


def _by_agent(policy: Served) -> dict[str, SingleAgentPolicy]:
    if isinstance(policy, Team):
        return {agent: policy.policies[name] for agent, name in policy.agents.items()}
    return {"": policy._inner if isinstance(policy, LogsPolicy) else policy}


def _about_columns(policy: LogsPolicy) -> dict[str, Any]:
    def kinds(columns: tuple[Column, ...]) -> dict[str, Any]:
        return {column.name: column.categories or "a number" for column in columns}

    layout = policy.layout
    return {"observation": kinds(layout.observations), "action": kinds(layout.actions)} | {
        "mask": layout.mask,
        "sampled": policy.sampled,
    }


def _about(policy: SingleAgentPolicy) -> dict[str, Any]:
    return {
        "observation_space": str(policy.observation_space),
        "action_space": str(policy.action_space),
        "needs_action_mask": _needs_mask(policy),
        "sampled": policy.sampled,
    }


def _needs_mask(policy: SingleAgentPolicy) -> bool:
    return policy.masked and not observes_mask(policy.observation_space)


def _observation_for(policy: Served, given: Any, mask: Any) -> Any:
    """What `act` takes, from its JSON. A team's observation and mask are objects by agent."""
    if isinstance(policy, LogsPolicy):
        return given
    if isinstance(policy, Team):
        if not (isinstance(given, dict) and isinstance(mask, dict | None)):
            raise InputError('A team takes {"observation": {AGENT: ...}}, and any masks likewise.')
        observations = dict(given)
        for agent in given.keys() & policy.agents.keys():
            own = policy.policies[policy.agents[agent]]
            try:
                observations[agent] = _observation_for(own, given[agent], (mask or {}).get(agent))
            except InputError as error:
                raise InputError(f"For {agent}: {error}") from None
        return observations
    if _needs_mask(policy) and mask is None:
        raise InputError("action_mask is missing. This policy was trained with one.")
    if mask is not None and not policy._decoder.num_options:
        raise InputError("action_mask is for discrete actions. Leave it out.")
    return _with_keys_of(policy.observation_space, given)


def serve(app: FastAPI, listening: socket.socket) -> None:
    # Without it each reply waits 40 ms for the acknowledgement of its headers.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Its own logging config would close the handlers that a policy's code has set up.
    config = uvicorn.Config(
        app, log_config=None, log_level="warning", limit_concurrency=MAX_SESSIONS + 100
    )
    uvicorn.Server(config).run([listening])


async def _parse(request: Request, limit: int, kind: type[Body]) -> Body:
    """As a parameter of the route, the body would have no limit and need a Content-Type."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(413, f"The request is past the limit of {limit:,} bytes.")
        return kind.model_validate(json.loads(body))
    except ClientDisconnect:
        print("A client hung up before it had sent its whole request.", file=sys.stderr)
        raise HTTPException(400, "The request is incomplete.") from None
    except ValidationError as error:
        fields, place = kind.model_fields, error.errors()[-1]["loc"]
        if (name := str(place[0]) if place else next(iter(fields))) in fields:
            raise HTTPException(400, f"{name} {fields[name].description}") from None
        fix = did_you_mean(name, fields) or f" The fields are {', '.join(fields)}."
        raise HTTPException(400, f"{name!a:.80} is not a field.{fix}") from None
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The request is not JSON: {error}") from None


def _with_keys_of(space: Any, value: Any) -> Any:
    """JSON has only text for keys, and a Dict space may have numbers."""
    if isinstance(space, spaces.Dict) and isinstance(value, dict):
        return {
            k: _with_keys_of(part, value[str(k)]) for k, part in space.items() if str(k) in value
        }
    if isinstance(space, spaces.Tuple) and isinstance(value, list) and len(value) == len(space):
        return [_with_keys_of(*pair) for pair in zip(space, value, strict=True)]
    return value


def _plain(action: Any) -> Any:
    if isinstance(action, dict):
        return {str(key): _plain(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return list(map(_plain, action))
    return np.asarray(action).tolist()


def _printable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which a reply could not be encoded with."""
    return text.encode(errors="backslashreplace").decode()
