"""One logged-in connection. Bulk traffic cannot afford redis-py's work for each command."""

from __future__ import annotations

import socket
from collections.abc import Iterable
from typing import Any

import hiredis

from graphedit.errors import GraphEditError
from graphedit.store.address import Address, Endpoint
from graphedit.store.tls import secure
from graphedit.text import printable

Command = tuple[str | bytes | int, ...]
ErrorReply = hiredis.ReplyError
# A large batch on a busy server takes longer than a lookup may.
_LEAST_SECONDS_TO_CONNECT, _LEAST_SECONDS_TO_ANSWER = 2, 10


class LinkError(GraphEditError):
    """The server cannot be reached or is not ready. It may be again in a moment."""


class FullError(GraphEditError):
    """The server is over its memory limit, and takes neither writes nor transactions."""


class CrossSlotError(GraphEditError):
    """The server takes several keys at once only if they share a slot."""


def pack(commands: Iterable[Command]) -> bytes:
    return b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]


def describe(endpoint: Endpoint) -> str:
    host, port = endpoint
    return host if not port else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Link:
    def __init__(self, address: Address, endpoint: Endpoint, timeout_ms: int) -> None:
        self.name = f"Redis at {describe(endpoint)}"
        self._reader = hiredis.Reader()
        self._seconds_to_connect = max(timeout_ms / 1000, _LEAST_SECONDS_TO_CONNECT)
        try:
            if address.tls:
                self._socket = secure(address, endpoint[0], lambda: self._connect(endpoint))
            else:
                self._socket = self._connect(endpoint)
        except OSError as error:
            hint = (
                f"Check {address.variables}_CA_FILE, _CERT_FILE and _KEY_FILE, and"
                if address.tls
                else "Check"
            )
            raise LinkError(
                f"cannot reach {self.name}: {str(error).rstrip('.')}. {hint} that it runs at "
                "--redis_url"
            ) from error
        self._socket.settimeout(max(timeout_ms / 1000, _LEAST_SECONDS_TO_ANSWER))

    def _connect(self, endpoint: Endpoint) -> socket.socket:
        """Resolves the name anew: managed services fail over by changing what it points to."""
        if endpoint[1]:
            made = socket.create_connection(endpoint, self._seconds_to_connect)
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return made
        with socket.socket(socket.AF_UNIX) as made:
            made.settimeout(self._seconds_to_connect)
            made.connect(endpoint[0])
            return made.dup()

    def hurry(self) -> None:
        self._socket.settimeout(self._seconds_to_connect)

    def log_in(self, user: str, password: str, advice: str) -> None:
        words = [word.encode(errors="surrogateescape") for word in (user, password)]
        # The reply is left out of the message: an unknown command is echoed with its arguments.
        if isinstance(self.call(("AUTH", *words[not user :]))[0], ErrorReply):
            self.close()
            raise GraphEditError(f"{self.name} refused the user name or password. Check {advice}")

    def close(self) -> None:
        self._socket.close()

    def send(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise self._lost(error) from error

    def receive(self, count: int) -> list[Any]:
        """The next replies. Errors are returned among them, as ErrorReply."""
        self._reader.feed(b"*%d\r\n" % count)  # As one array they are parsed in a single call.
        try:
            while (replies := self._reader.gets()) is False:
                if not (data := self._socket.recv(1 << 16)):
                    raise ConnectionError("the server closed the connection")
                self._reader.feed(data)
        except (OSError, hiredis.ProtocolError) as error:
            raise self._lost(error) from error
        return list(replies)

    def call(self, *commands: Command) -> list[Any]:
        self.send(pack(commands))
        return self.receive(len(commands))

    def _lost(self, error: Exception) -> LinkError:
        self.close()
        return LinkError(
            f"no answer from {self.name}: {printable(str(error))}. Check that it is a Redis, that "
            "it is running, and whether it needs TLS (rediss://)"
        )


def open_link(address: Address, endpoint: Endpoint, timeout_ms: int) -> Link:
    """Connects to `endpoint`, or to the primary that the Sentinels name now."""
    link = Link(address, _primary(address, timeout_ms) if address.service else endpoint, timeout_ms)
    if (password := address.password()) or address.user:
        link.log_in(address.user, password, f"--redis_passwd or {address.variables}_PASSWORD")
    if address.database and isinstance(
        reply := link.call(("SELECT", address.database))[0], ErrorReply
    ):
        link.close()
        raise refusal(link.name, reply, address)
    return link


def _primary(address: Address, timeout_ms: int) -> Endpoint:
    ask = ("SENTINEL", "get-master-addr-by-name", address.service)
    failure: GraphEditError | None = None
    for sentinel in address.endpoints:
        try:
            link = Link(address, sentinel, timeout_ms)
            link.hurry()  # There may be others to ask.
            if str(reply := link.call(ask)[0]).startswith("NOAUTH"):
                own = address.setting("SENTINEL_PASSWORD")
                user, advice = "" if own else address.user, f"{address.variables}_SENTINEL_PASSWORD"
                link.log_in(user, own or address.password(), advice)
                reply = link.call(ask)[0]
            link.close()
        except LinkError as error:
            failure = error
            continue
        if isinstance(reply, list):
            return reply[0].decode(), int(reply[1])
        failure = GraphEditError(
            f"{link.name} is no Sentinel for a service named {address.service!r}. Check --redis_url"
        )
    assert failure is not None
    raise failure


def refusal(server: str, reply: Exception, address: Address) -> GraphEditError:
    """An error reply, with what to do about it."""
    text = printable(str(reply))[:200].rstrip(".")
    code = text.partition(" ")[0]
    if code == "NOAUTH":
        return GraphEditError(
            f"{server} needs a password. Pass --redis_passwd or set {address.variables}_PASSWORD"
        )
    advice = {
        "OOM": "It is out of memory: drop old versions, use --store_as, or raise maxmemory",
        "READONLY": "It is a replica: pass the primary's address",
        "NOPERM": "Give the user the permissions for publishing, which docs/redis.md lists",
        "MOVED": "It is a cluster: allow CLUSTER SLOTS for this user",
    }.get(code, "Check the server's log")
    # READONLY: after a failover, the name or the Sentinels soon lead to the new primary.
    passing = code in ("LOADING", "CLUSTERDOWN", "TRYAGAIN", "MASTERDOWN", "BUSY", "READONLY")
    kind = LinkError if passing else FullError if code == "OOM" else GraphEditError
    return (CrossSlotError if "CROSSSLOT" in text else kind)(f"{server} answered: {text}. {advice}")
