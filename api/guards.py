"""Who may talk to the service, and which paths and devices a request may name."""

import ipaddress
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from checker.errors import InputError, OptionError
from checker.options import Options

# The pages hold no data, and /shared checks a key of its own.
_NEEDS_NO_TOKEN = re.compile(r"/(health|docs|openapi\.json|(static|static-offline-docs|shared)/.*)?")
# A proxy passes on everyone's requests under its own user.
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
_HOST = re.compile(r"\[([^\]]*)\](?::\d+)?|([^:]*)(?::\d+)?")


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def same_secret(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())


@dataclass(frozen=True)
class Access:
    token: str
    where: str  # tells a client that has none how to get it
    trusts_owner: bool = False  # the server's own user and root need no token


class Guard:
    """Asks for the token. Where the owner needs none, keeps out other web sites that the owner's browser has open."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app = app
        self.access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["X-Content-Type-Options"] = "nosniff"
                headers["X-Frame-Options"] = "DENY"
                headers["Referrer-Policy"] = "same-origin"
            await send(message)

        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send_guarded)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and same_secret(given, self.access.token):
            return None
        is_owner = scope["state"].get("owner") in (0, os.geteuid())
        if not (self.access.trusts_owner and is_owner) or any(name in headers for name in _PROXY_HEADERS):
            if _NEEDS_NO_TOKEN.fullmatch(scope["path"]):
                return None
            detail = f"send the service's token in the header 'Authorization: Bearer <token>'. {self.access.where}"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        host = headers.get("host", "")
        match = _HOST.fullmatch(host)
        if not (match and is_loopback(match[1] or match[2] or "")):  # a name that was rebound to 127.0.0.1
            return JSONResponse({"detail": "without its token the service answers only to localhost"}, 403)
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return JSONResponse({"detail": "requests from other web sites are refused"}, 403)
        return None


def dump_under(root: Path | None, name: str) -> Path:
    """The dump that a request names. What lies outside the root looks the same as what does not exist."""
    if root is None:
        raise OptionError("this service takes uploads only; start it with --dump-root to name dumps by path")
    try:
        path = (root / name).resolve(strict=True)
        if name and path.is_relative_to(root) and (path.is_file() or path.is_dir()):
            return path
    except (OSError, ValueError, RuntimeError):  # missing or too long, a NUL, a loop of links
        pass
    raise InputError(f"there is no file or folder {name!r} under the dump root")


def device_within(offered: str, asked: str) -> str:
    """The device for a job, which may use the CPU and the devices that the operator gave to the service."""
    ours, theirs = Options(device=offered), Options(device=asked)
    if asked in ("auto", ours.device_type):
        return offered
    has_those_ids = not ours.device_ids or set(theirs.device_ids) <= set(ours.device_ids)
    if offered == "auto" or asked == "cpu" or (theirs.device_type == ours.device_type and has_those_ids):
        return asked
    raise OptionError(f"this service runs on {offered}, so a job cannot have the device {asked}")
