"""Commands on rows and on single keys, alike for one server, Sentinel and a cluster."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from redis.crc import key_slot

from graphedit.errors import GraphEditError
from graphedit.store import framing
from graphedit.store.address import Address, Endpoint
from graphedit.store.keys import decimal_ids
from graphedit.store.link import Command, ErrorReply, Link, LinkError, refusal
from graphedit.store.servers import Servers
from graphedit.tables import Bytes, Ids

_MOST_REDIRECTS = 5  # More means that the nodes disagree for now, which takes waiting.
# A full Redis refuses MULTI and SET, but lets a script go on writing once it has deleted.
_SWAP_WHEN_FULL = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return nil end
redis.call('UNLINK', KEYS[1])
return redis.call('SET', KEYS[1], ARGV[2])
"""


class Client:
    def __init__(self, address: Address, timeout_ms: int = 1500) -> None:
        self.address = address
        self.name = f"Redis at {address.url}"
        self.servers = Servers(address, timeout_ms)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.servers.close()

    def _checked(self, link: Link, replies: list[Any]) -> list[Any]:
        for reply in replies:
            if isinstance(reply, ErrorReply):
                raise refusal(link.name, reply, self.address)
        return replies

    def _at_key(self, key: str, talk: Callable[[Link, list[Command]], list[Any]]) -> list[Any]:
        """Runs `talk` on the key's server. Its second argument is what must precede a command."""

        def attempt() -> list[Any]:
            asked = None
            for _ in range(_MOST_REDIRECTS):
                endpoint = asked or self.servers.owner(key_slot(key.encode()))
                with self.servers.link(endpoint) as link:
                    replies = talk(link, [("ASKING",)] if asked else [])
                    if not (redirect := next(filter(self.servers.is_redirect, replies), None)):
                        return self._checked(link, replies)
                asked = self.servers.redirect(redirect, endpoint)
            raise self._unsettled()

        return self.servers.patiently(attempt)

    def _unsettled(self) -> LinkError:
        return LinkError(
            f"{self.name} keeps redirecting. Check the cluster with redis-cli --cluster check"
        )

    def call(self, name: str, key: str, *arguments: str | bytes) -> Any:
        return self._at_key(key, lambda link, first: link.call(*first, (name, key, *arguments)))[-1]

    def swap(self, key: str, old: bytes, new: bytes | None) -> bool:
        """Sets or (for None) deletes the key if it still holds `old`."""

        def talk(link: Link, first: list[Command]) -> list[Any]:
            read = link.call(*first, ("WATCH", key), *first, ("GET", key))
            if read[-1] != old or any(isinstance(reply, ErrorReply) for reply in read):
                link.call(("UNWATCH",))
                return [*read, None]
            # Without permission for MULTI, a pipelined write would go through unguarded.
            self._checked(link, link.call(*first, ("MULTI",)))
            done = link.call(("UNLINK", key) if new is None else ("SET", key, new), ("EXEC",))
            if not str(done[0]).startswith("OOM "):
                return done
            if new is None:
                return link.call(*first, ("UNLINK", key))
            return link.call(*first, ("EVAL", _SWAP_WHEN_FULL, 1, key, old, new))

        return self._at_key(key, talk)[-1] is not None

    def ask_primaries(self, *command: str) -> list[Any] | None:
        """Each primary's answer, or None where the command is blocked."""

        def attempt() -> list[Any] | None:
            replies = []
            for endpoint in self.servers.layout[0]:
                with self.servers.link(endpoint) as link:
                    replies += link.call(command)
            return None if any(isinstance(reply, ErrorReply) for reply in replies) else replies

        return self.servers.patiently(attempt)

    def scan(self, pattern: str) -> Iterator[list[bytes]]:
        def step(endpoint: Endpoint, cursor: bytes) -> Any:
            with self.servers.link(endpoint) as link:
                return self._checked(
                    link, link.call(("SCAN", cursor, "MATCH", pattern, "COUNT", 1000))
                )[0]

        for endpoint in self.servers.layout[0]:
            cursor = None
            while cursor != b"0":
                # No retry: after a failover the cursor would mean something else.
                cursor, keys = step(endpoint, cursor or b"0")
                if keys:
                    yield keys

    def set_rows(self, prefix: str, ids: Ids, rows: Bytes) -> None:
        for _, replies in self._on_rows(b"MSET", b"SET", prefix, ids, rows):
            if replies.count(b"OK") != len(replies):
                raise GraphEditError(
                    f"{self.name} did not confirm a write. Check any proxy before it"
                )

    def get_rows(self, prefix: str, ids: Ids) -> list[bytes | None]:
        values = np.empty(len(ids), object)
        for positions, replies in self._on_rows(b"MGET", b"GET", prefix, ids):
            found = replies if self.servers.clustered else [v for reply in replies for v in reply]
            values[positions] = np.array(found, object)
        # A proxy can put an error in the place of a value.
        return [value if isinstance(value, bytes) else None for value in values.tolist()]

    def count_rows(self, prefix: str, ids: Ids) -> int:
        return sum(sum(replies) for _, replies in self._on_rows(b"EXISTS", b"EXISTS", prefix, ids))

    def delete_rows(self, prefix: str, ids: Ids) -> int:
        return sum(sum(replies) for _, replies in self._on_rows(b"UNLINK", b"UNLINK", prefix, ids))

    def _on_rows(
        self, many: bytes, one: bytes, prefix: str, ids: Ids, rows: Bytes | None = None
    ) -> Iterator[tuple[Ids, list[Any]]]:
        """Positions in `ids` with their replies: one a key on a cluster, else one a command."""
        run, name = (self._on_cluster, one) if self.servers.clustered else (self._on_server, many)
        for positions, digits in decimal_ids(ids):
            chosen = rows if rows is None or len(positions) == len(ids) else rows[positions]
            yield positions, run(name, prefix.encode(), digits, chosen)

    def _on_server(
        self, name: bytes, prefix: bytes, digits: Bytes, rows: Bytes | None
    ) -> list[Any]:
        data, count = framing.many_key_commands(name, prefix, digits, rows)

        def attempt() -> list[Any]:
            with self.servers.link(self.servers.owner(0)) as link:
                link.send(data)
                return self._checked(link, link.receive(count))

        return self.servers.patiently(attempt)

    def _on_cluster(
        self, name: bytes, prefix: bytes, digits: Bytes, rows: Bytes | None
    ) -> list[Any]:
        slots = framing.slots(prefix, digits)

        def send(link: Link, which: Ids, asking: bool) -> None:
            chosen = None if rows is None else rows[which]
            link.send(framing.one_key_commands(name, prefix, digits[which], chosen, asking))

        def attempt() -> list[Any]:
            results = np.empty(len(digits), object)
            pending = np.arange(len(digits))
            asks: dict[Endpoint, list[int]] = {}
            for _ in range(_MOST_REDIRECTS):
                primaries, owners = self.servers.layout
                routes = [
                    (e, pending[owners[slots[pending]] == i], False)
                    for i, e in enumerate(primaries)
                ]
                routes += [(endpoint, np.array(which), True) for endpoint, which in asks.items()]
                redirects = self._exchange([r for r in routes if len(r[1])], send, results)
                if not redirects:
                    return list(results)
                asks = defaultdict(list)
                moved: list[int] = []
                for (sender, reply), which in redirects.items():
                    if reply.startswith("MOVED ") and moved:
                        moved += which  # One look at the slot map serves them all.
                    elif target := self.servers.redirect(reply, sender):
                        asks[target] += which
                    else:
                        moved += which
                pending = np.array(moved, np.int64)
            raise self._unsettled()

        return self.servers.patiently(attempt)

    def _exchange(
        self,
        routes: list[tuple[Endpoint, Ids, bool]],
        send: Callable[[Link, Ids, bool], None],
        results: Any,
    ) -> dict[tuple[Endpoint, str], list[int]]:
        """Sends to every node before reading from any. Returns the redirected positions."""
        redirects = defaultdict(list)
        with contextlib.ExitStack() as stack:
            links = [stack.enter_context(self.servers.link(route[0])) for route in routes]
            for link, (_, which, asking) in zip(links, routes, strict=True):
                send(link, which, asking)
            for link, (endpoint, which, asking) in zip(links, routes, strict=True):
                replies = link.receive(len(which) * (1 + asking))[asking :: 1 + asking]
                results[which] = np.array(replies, object)
                if ErrorReply not in set(map(type, replies)):
                    continue
                for position, reply in zip(which.tolist(), replies, strict=True):
                    if self.servers.is_redirect(reply):
                        redirects[endpoint, str(reply)].append(position)
                    else:
                        self._checked(link, [reply])
        return redirects
