"""A client's connection: which user of this host holds it, and how long it may wait to send a request."""

import asyncio
import socket
import struct
from pathlib import Path
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from .uploads import STALL_SECONDS

# From Linux's netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, sender
_REQUEST = struct.Struct("=BBxxI")  # family, protocol, states; the ends follow
_ENDS = struct.Struct("!HH16s16s4x8s")  # source and destination port, the two addresses, a cookie
_ANSWER = struct.Struct(f"=xBxx{_ENDS.size}x12xII")  # state, uid, inode
_ANY_STATE, _ANY_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_CONNECTED = (1, 4, 5)  # ESTABLISHED, and FIN_WAIT1 and 2 for a client that has shut only its sending side


def owner_of(connection: Any) -> int | None:
    """The uid of the socket at the other end. None if it is on another host, is closed, or the system does not tell."""
    try:
        (client, client_port), (server, server_port) = connection.getpeername()[:2], connection.getsockname()[:2]
        addresses = (socket.inet_pton(connection.family, host) for host in (client, server))
        request = _REQUEST.pack(connection.family, socket.IPPROTO_TCP, _ANY_STATE)
        request += _ENDS.pack(client_port, server_port, *addresses, _ANY_COOKIE)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
            answer = kernel.recv(4096, socket.MSG_DONTWAIT)
        if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
            return None
        state, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
        # A socket that its process has closed lingers without an inode, and then shows as root's.
        return uid if inode and state in _CONNECTED and not _stands_for_anyone(uid) else None
    except (OSError, AttributeError, struct.error):  # only Linux has AF_NETLINK
        return None


def _stands_for_anyone(uid: int) -> bool:
    """In a user namespace, as in a rootless container, all users outside it get one uid."""
    if uid != int(Path("/proc/sys/kernel/overflowuid").read_text()):
        return False
    return Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]


class Connection(H11Protocol):
    """Puts `owner` into each request's state. Drops a client that does not finish the head of a request."""

    _patience: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, "owner": owner_of(transport.get_extra_info("socket"))}
        self._await_request()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._patience:
            self._patience.cancel()

    def _await_request(self) -> None:
        if self._patience:
            self._patience.cancel()
        self._patience = self.loop.call_later(STALL_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
