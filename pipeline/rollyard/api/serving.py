"""`rollyard serve`: a policy behind HTTP."""

import contextlib
import json
import socket
import time
from collections import OrderedDict
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from gymnasium import spaces

from rollyard.core.errors import InputError, did_you_mean
from rollyard.environment.spaces.masks import observes_mask
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.team import Team

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8000
MAX_SESSIONS, IDLE_SECONDS = 1000, 3600
_FIELDS = "observation", "action_mask", "session", "reset"
_LONGEST_SESSION_NAME = 200
# A request may have this much room for each number of an observation and a mask, and this beside.
_BYTES_PER_NUMBER, _SPARE_BYTES = 32, 2**20


Served = SingleAgentPolicy | Team


class Sessions:
    """Each holds one episode's memory. None is dropped while it is in use, to make room."""

    def __init__(self, policy: Served, most: int, idle_seconds: float) -> None:
        self._policy, self._most, self._idle_seconds = policy, most, idle_seconds
        networks = [each._network for each in _by_agent(policy).values()]
        self._has_memory = any(each.frames > 1 or each.memory_width > 0 for each in networks)
        self._open: OrderedDict[str, tuple[Served, float]] = OrderedDict()

    def act(self, name: str | None, resets: bool, observation: Any, mask: Any) -> Any:
        if name is None or not self._has_memory:
            self._policy.reset()
            return self._policy.act(observation, action_mask=mask)
        if name not in self._open:
            self._make_room()
        is_new = resets or name not in self._open
        policy = self._policy._copy(self._policy.sampled) if is_new else self._open[name][0]
        action = policy.act(observation, action_mask=mask)
        self._open[name] = policy, time.monotonic()  # only now, so a bad request changes nothing
        self._open.move_to_end(name)
        return action

    def end(self, name: str) -> None:
        self._open.pop(name, None)

    def _make_room(self) -> None:
        if len(self._open) < self._most:
            return
        oldest, (_, used) = next(iter(self._open.items()))
        if time.monotonic() - used < self._idle_seconds:
            raise HTTPException(
                429, f"There are {self._most:,} sessions. End one with DELETE /sessions/NAME."
            )
        self.end(oldest)


def application(
    policy: Served,
    host: str = LOOPBACK,
    most_sessions: int = MAX_SESSIONS,
    idle_seconds: float = IDLE_SECONDS,
) -> FastAPI:
    """Its handlers are coroutines, so they take turns and no two use the policy at once."""
    app = FastAPI(openapi_url=None)  # whose pages would load scripts from the internet
    if host == LOOPBACK:  # or a web page could reach it through a name that it points here
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])
    sessions = Sessions(policy, most_sessions, idle_seconds)
    numbers = sum(
        each._encoder.num_features + each._encoder.num_pixels + each._decoder.num_options
        for each in _by_agent(policy).values()
    )
    limit = _SPARE_BYTES + _BYTES_PER_NUMBER * numbers

    @app.get("/")
    async def about() -> dict[str, Any]:
        if isinstance(policy, Team):
            return {"agents": {agent: _about(each) for agent, each in _by_agent(policy).items()}}
        return _about(policy)

    @app.post("/act")
    async def act(request: Request) -> dict[str, Any]:
        fields = _fields_in(await _body_of(request, limit))
        session, mask = fields.get("session"), fields.get("action_mask")
        name = None if session is None else str(session)
        try:
            observation = _observation_for(policy, fields["observation"], mask)
            with np.errstate(over="ignore"):  # a number too large for float32 is refused by name
                action = sessions.act(name, fields.get("reset", False), observation, mask)
        except InputError as error:
            raise HTTPException(400, _printable(str(error))) from None
        return {"action": _plain(action)}

    @app.delete("/sessions/{name:path}", status_code=204)
    async def end(name: str) -> None:
        sessions.end(name)

    return app


def _by_agent(policy: Served) -> dict[str, SingleAgentPolicy]:
    if isinstance(policy, Team):
        return {agent: policy.policies[name] for agent, name in policy.agents.items()}
    return {"": policy}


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


def listen_on(host: str, port: int | None) -> socket.socket:
    """By default on the usual port, or on any free one if that is taken."""
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((host, DEFAULT_PORT))
    try:
        return socket.create_server((host, port or 0))
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port or 'any'}: {error.strerror}. Choose another."
        ) from None


def serve(app: FastAPI, listening: socket.socket) -> None:
    # Without it each reply waits 40 ms for the acknowledgement of its headers.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, log_level="warning", limit_concurrency=MAX_SESSIONS + 100)
    uvicorn.Server(config).run([listening])


async def _body_of(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise HTTPException(413, f"The request is past the limit of {limit:,} bytes.")
    return bytes(body)


def _fields_in(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The request is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise HTTPException(400, 'observation is missing. Send {"observation": ...}.')
    if unknown := [name for name in fields if name not in _FIELDS]:
        fix = did_you_mean(unknown[0], _FIELDS) or f" The fields are {', '.join(_FIELDS)}."
        raise HTTPException(400, f"{unknown[0]!a:.80} is not a field.{fix}")
    if "observation" not in fields:
        raise HTTPException(400, 'observation is missing. Send {"observation": ...}.')
    session = fields.get("session")
    if not isinstance(session, str | int | None) or len(str(session)) > _LONGEST_SESSION_NAME:
        raise HTTPException(400, f"session must be up to {_LONGEST_SESSION_NAME} characters.")
    if not isinstance(fields.get("reset", False), bool):
        raise HTTPException(400, "reset must be true or false.")
    return fields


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
