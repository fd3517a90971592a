"""How much memory rows take in Redis, and whether a server has that much."""

from __future__ import annotations

from collections.abc import Iterable

from graphedit.errors import GraphEditError
from graphedit.store.client import Client
from graphedit.store.keys import VersionKeys
from graphedit.tables import Table
from graphedit.text import size

_ENTRY, _OBJECT, _BUCKETS = 32, 16, 12  # A hash table has between one and two 8-byte buckets a key.
_LONGEST_EMBEDDED = 44
# Redis 8 and Valkey keep the key inside the entry. Refusing needs a figure that is not too high.
_NEWER_SERVERS_NEED_AT_LEAST = 0.6


def _allocated(count: int) -> int:
    """jemalloc's size classes: steps of 16, and then four steps to each doubling."""
    step = max(16, 1 << max(0, (count - 1).bit_length() - 3))
    return -(-count // step) * step


def _string(length: int) -> int:
    return _allocated(
        length + 1 + (1 if length < 32 else 3 if length < 256 else 5 if length < 65536 else 9)
    )


def expected_bytes(table: Table, keys: VersionKeys) -> int:
    """The table's share of `used_memory` on Redis 7."""
    stored = table.stored_bytes
    value = (
        _allocated(_OBJECT + stored + 4)
        if stored <= _LONGEST_EMBEDDED
        else _OBJECT + _string(stored)
    )
    digits = 19 if table.hash_keys else len(str(table.rows // 2))
    return table.rows * (
        _ENTRY + _BUCKETS + _string(len(keys.row_prefix(table.id)) + digits) + value
    )


def server_info(client: Client) -> list[dict[str, str]]:
    """INFO from each primary; nothing where it is blocked."""
    texts = (text.decode(errors="replace") for text in client.ask_primaries("INFO") or [])
    return [dict(line.partition(":")[::2] for line in text.splitlines()) for text in texts]


def evictions(infos: Iterable[dict[str, str]]) -> int | None:
    counts = [int(info["evicted_keys"]) for info in infos if "evicted_keys" in info]
    return sum(counts) if counts else None


def require_room(client: Client, infos: list[dict[str, str]], needed: int) -> None:
    if not infos or not all(int(info.get("maxmemory", 0)) for info in infos):
        return
    free = sum(int(info["maxmemory"]) - int(info.get("used_memory", 0)) for info in infos)
    newer = "valkey_version" in infos[0] or infos[0].get("redis_version", "") >= "8"
    if needed * (_NEWER_SERVERS_NEED_AT_LEAST if newer else 1) > free:
        raise GraphEditError(
            f"{client.name} has {size(max(free, 0))} left under its maxmemory, and the rows need "
            f"about {size(needed)}. Drop old versions, use --store_as or --base_version, or raise "
            "the limit"
        )


def eviction_warning(client: Client, infos: Iterable[dict[str, str]]) -> str | None:
    """Rows have no expiry, so the volatile-* policies leave them alone."""
    for info in infos:
        if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
            return (
                f"{client.name} has maxmemory-policy {policy}, and may evict rows when it is full. "
                "Lookups of them would then fail: set it to noeviction or a volatile-* policy"
            )
    return None
