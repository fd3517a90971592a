"""The least that Redis can be asked for the same rows: bytes encoded before, and never parsed."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import Any

import hiredis
import redis
from redis.crc import key_slot

from tools.benchmark.serving import WIDTH

Plan = list[tuple[socket.socket, bytes, int]]  # Where, what to send, and the reply's length.
_ROW_REPLY = len(b"$64\r\n\r\n") + 4 * WIDTH


def pack(*words: bytes) -> bytes:
    return bytes(hiredis.pack_command(words))  # type: ignore[arg-type]


def connect(port: int) -> socket.socket:
    link = socket.create_connection(("127.0.0.1", port))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


class Floor:
    """One MGET to a single server, or pipelined GETs to all of a cluster's nodes at once."""

    def __init__(self, ports: Sequence[int]) -> None:
        self._links = {port: connect(port) for port in ports}
        self._buffer, self._owners = bytearray(1 << 22), {}
        if len(ports) > 1:
            with redis.Redis("127.0.0.1", ports[0]) as client:
                for first, last, primary in client.execute_command("CLUSTER", "SLOTS"):
                    self._owners.update(dict.fromkeys(range(first, last + 1), primary[1]))

    def plan(self, request: Sequence[Any]) -> Plan:
        keys = [b"1_%d_%d" % (t, i) for t, ids in enumerate(request) for i in set(ids.tolist())]
        if not self._owners:
            length = len(b"*%d\r\n" % len(keys)) + len(keys) * _ROW_REPLY
            return [(link, pack(b"MGET", *keys), length) for link in self._links.values()]
        commands: dict[int, list[bytes]] = {port: [] for port in self._links}
        for key in keys:
            commands[self._owners[key_slot(key)]].append(pack(b"GET", key))
        return [(self._links[p], b"".join(c), len(c) * _ROW_REPLY) for p, c in commands.items()]

    def run(self, *plan: tuple[socket.socket, bytes, int]) -> None:
        for link, commands, _ in plan:
            link.sendall(commands)
        for link, _, length in plan:
            while length:
                length -= link.recv_into(self._buffer, length)
