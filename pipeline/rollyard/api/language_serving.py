"""`rollyard serve` for a language model: Transformers' own server, behind our check of access.

This is the one place that uses the parts of that server, which are no public API.
"""

import contextlib
import logging
import socket
from collections.abc import Iterator
from typing import Any

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from transformers.cli.serving import chat_completion, completion, model_manager, server, utils

from rollyard.api import serving
from rollyard.api.serving_access import require_access
from rollyard.core.errors import InputError
from rollyard.core.scratch import Scratch
from rollyard.core.variables import HUB_NO_TELEMETRY, variables_set
from rollyard.policy.language import LanguagePolicy

MAX_REQUEST_BYTES = 2**24
# The server's other routes load and unload models.
_PATHS = "/v1/chat/completions", "/v1/completions", "/v1/models", "/health"


def serve(
    policy: LanguagePolicy, listening: socket.socket, host: str, token: str | None, url: str
) -> None:
    """Serve until interrupted, and print `url` once the model is ready."""
    if policy.is_reward_model:
        raise InputError("A reward model generates nothing. Use load_policy(run).score(...).")
    with _folder_of(policy) as folder, variables_set(HUB_NO_TELEMETRY):
        utils.set_serve_log_level(logging.WARNING, False)
        state = utils.GenerationState()
        loader = model_manager.ModelLoader(trust_remote_code=policy.source.trust_remote_code)
        manager = model_manager.ModelManager(loader, state, force_model=folder)
        try:
            defaults = _defaults_of(policy)
            chats = chat_completion.ChatCompletionHandler(manager, state)
            chat_defaults = defaults | ({"tools": policy.tools} if policy.tools else {})
            app = server.build_server(
                manager,
                _WithDefaults(chats, chat_defaults, folder),
                _WithDefaults(completion.CompletionHandler(manager, state), defaults, folder),
                *[None] * 3,
            )
            for kind in (HTTPException, ValueError):
                app.add_exception_handler(kind, _as_openai_refuses)
            app.add_middleware(_Guard, host, token)
            print(url, flush=True)
            serving.serve(app, listening)
        finally:
            manager.shutdown()


def _defaults_of(policy: LanguagePolicy) -> dict[str, Any]:
    defaults: dict[str, Any] = {} if policy.sampled else {"temperature": 0}
    if policy.max_new_tokens is not None:
        defaults["max_tokens"] = policy.max_new_tokens
    return defaults | ({"stop": list(policy.stop_strings)} if policy.stop_strings else {})


@contextlib.contextmanager
def _folder_of(policy: LanguagePolicy) -> Iterator[str]:
    """A policy that was fetched, or that holds only trained weights, is written out first."""
    if policy.weights is None and (folder := policy.source.folder) and folder.is_dir():
        yield str(folder)
        return
    with Scratch() as scratch:
        policy.save(scratch)
        yield str(scratch)


def _as_openai_refuses(request: Request, error: Exception) -> JSONResponse:
    """OpenAI's client shows a message only if it has this form."""
    if not isinstance(error, HTTPException):
        error = HTTPException(400, str(error))
    return JSONResponse({"error": {"message": error.detail}}, error.status_code, error.headers)


class _WithDefaults:
    """OpenAI's client must name a model, and any name means the one that is served."""

    def __init__(self, handler: Any, defaults: dict[str, Any], model: str) -> None:
        self._handler, self._defaults, self._model = handler, defaults, model

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        if body.get("n") not in (None, 1) or body.get("logprobs"):
            raise HTTPException(400, "This server gives one choice, and no logprobs.")
        for message in body["messages"] if isinstance(body.get("messages"), list) else ():
            if isinstance(message, dict) and message.get("role") == "developer":
                message["role"] = "system"  # as in training. Most templates would drop it.
        body = self._defaults | body | {"model": self._model}
        if (choice := body.pop("tool_choice", None)) == "none":
            body.pop("tools", None)
        elif choice not in (None, "auto"):
            raise HTTPException(400, "This server cannot force a call. Use tool_choice auto.")
        return await self._handler.handle_request(body, request_id)


class _Guard:
    def __init__(self, app: Any, host: str, token: str | None) -> None:
        self._app, self._host, self._token = app, host, token

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        answer = self._app
        try:
            if scope["type"] == "http":
                self._admit(Request(scope))
        except HTTPException as error:
            answer = _as_openai_refuses(Request(scope), error)
        await answer(scope, receive, send)

    def _admit(self, request: Request) -> None:
        require_access(request, self._host, self._token)
        if request.scope["path"] not in _PATHS:
            raise HTTPException(404, f"This server answers {', '.join(_PATHS)}.")
        if "transfer-encoding" in request.headers:
            raise HTTPException(411, "Send the request with its Content-Length.")
        if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            raise HTTPException(
                413, f"The request is past the limit of {MAX_REQUEST_BYTES:,} bytes."
            )
