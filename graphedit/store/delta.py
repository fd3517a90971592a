"""Delta versions: finding the base, and which rows differ from its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from graphedit.errors import GraphEditError
from graphedit.store import digests
from graphedit.store.client import Client
from graphedit.store.keys import VersionKeys
from graphedit.store.manifest import PUBLISHED, Manifest, StoredTable, read_version
from graphedit.tables import Bytes, Chunk, Ids, Table

# Beyond this share, a delta saves little and would keep its base from being dropped.
_MOSTLY_CHANGED = 0.5


def require_base(client: Client, keys: VersionKeys, digest: str | None = None) -> Manifest:
    """The published version `keys`, with this digest if one is given."""
    base = read_version(client, keys)
    if base is None or (digest and base.digest != digest):
        why = "is not in" if base is None else "holds other content in"
        raise GraphEditError(
            f"the base version {keys.stem} {why} {client.name}. Upload it first; `graphedit "
            "versions` lists what is there"
        )
    if base.state != PUBLISHED or digests.unservable(client, keys, base.digest):
        state = "incomplete" if base.state == PUBLISHED else base.state
        raise GraphEditError(
            f"the base version {keys.stem} in {client.name} is {state}. Choose a published one"
        )
    return base


def root_base(client: Client, keys: VersionKeys) -> Manifest:
    """The version itself or, for a delta, its base: chains never form."""
    base = require_base(client, keys)
    if not base.base_version:
        return base
    return require_base(client, VersionKeys(base.key_prefix, base.base_version), base.base_digest)


def counterparts(tables: Iterable[Table], base: Manifest) -> dict[str, StoredTable]:
    """The base's tables of the same names whose rows are laid out alike. Table ids can shift."""
    known = {(t.name, t.dtype, t.stored_format, tuple(t.shape[1:])): t for t in base.tables}
    looks = ((t.name, t.dtype, t.stored_format, t.row_shape) for t in tables)
    return {look[0]: known[look] for look in looks if look in known}


def differences(
    client: Client, prefix: str, chunk: Chunk
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which of the rows Redis lacks, and which it lacks or holds otherwise."""
    values, width = client.get_rows(prefix, chunk.ids), chunk.rows.shape[1]
    lengths = np.fromiter(
        (-1 if value is None else len(value) for value in values), np.int64, len(values)
    )
    fits = lengths == width
    stored = b"".join(value for value in values if value and len(value) == width)
    wrong = ~fits
    wrong[fits] = (np.frombuffer(stored, np.uint8).reshape(-1, width) != chunk.rows[fits]).any(
        axis=1
    )
    return lengths < 0, wrong


def changed_rows(
    client: Client,
    table: Table,
    chunks: Iterable[Chunk],
    base: StoredTable,
    prefix: str,
    advance: Callable[[int], object],
) -> Bytes | None:
    """A bit for each row, lowest first. None if most rows have changed."""
    bits, count = np.zeros((table.rows + 7) // 8, np.uint8), 0
    for chunk in chunks:
        changed = differences(client, prefix, chunk)[1]
        if not base.hashed:
            changed |= (chunk.ids < 0) | (
                chunk.ids >= base.shape[0]
            )  # Such a key is not the base's.
        places = chunk.places[changed]
        np.bitwise_or.at(bits, places >> 3, (1 << (places & 7)).astype(np.uint8))
        advance(len(chunk.ids))
        if (count := count + len(places)) > table.rows * _MOSTLY_CHANGED:
            return None
    return bits


def is_set(bits: Bytes, places: Ids) -> NDArray[np.bool_]:
    return np.asarray(bits[places >> 3] >> (places & 7) & 1, bool)
