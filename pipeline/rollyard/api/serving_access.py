"""Where `rollyard serve` listens, and who may ask it."""

import contextlib
import ipaddress
import os
import re
import secrets
import socket
import sys

from fastapi import HTTPException, Request

from rollyard.core.errors import InputError

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8000
TOKEN_VARIABLE = "ROLLYARD_SERVE_TOKEN"


def listen_on(host: str, port: int | None) -> socket.socket:
    """By default on the usual port, or on any free one if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((host, DEFAULT_PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port or 'any'}: {error.strerror}. Choose another."
        ) from None


def token_for(address: str) -> str | None:
    """The token that a server bound to this IP address requires. A generated one is printed."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    if _is_loopback(address):
        return None
    token = secrets.token_urlsafe(32)
    print(
        f"Other machines can reach {address}, so each request needs this header:\n"
        f"Authorization: Bearer {token}\nTo choose the token yourself, set {TOKEN_VARIABLE}.",
        file=sys.stderr,
    )
    return token


def require_access(request: Request, host: str, token: str | None) -> None:
    """Without a token, a request must be addressed to this machine.

    Otherwise a web page could reach the server through a name of its own that it points here.
    """
    if token is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode("latin-1"), os.fsencode(token))
        if not (is_right and scheme.lower() == "bearer"):
            raise HTTPException(
                401,
                "The token is missing or wrong. Send the header Authorization: Bearer TOKEN.",
                {"WWW-Authenticate": "Bearer"},
            )
        return
    named = re.sub(r":\d*$", "", request.headers.get("host", "")).strip("[]").lower()
    if not (named in ("localhost", host.lower()) or _is_loopback(named)):
        raise HTTPException(
            400,
            f"The Host header names {named!a:.80}, which is not this machine. Behind a proxy, set "
            f"{TOKEN_VARIABLE} and send that token.",
        )


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
