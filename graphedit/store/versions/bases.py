"""A delta's base: finding it, and the tables that the two versions can share."""

import dataclasses
import secrets
from collections.abc import Callable, Mapping

from graphedit.core.errors import GraphEditError
from graphedit.core.names import VersionKeys
from graphedit.core.tables import Bytes, StoredTable
from graphedit.store.redis.client import Client
from graphedit.store.rows.delta import BaseTables, find_changes
from graphedit.store.rows.renumber import renumbered
from graphedit.store.rows.stored import UnusableBaseError, VersionRows
from graphedit.store.versions import digests
from graphedit.store.versions.manifest import PUBLISHED, Manifest, read_version


def require_base(client: Client, keys: VersionKeys, digest: str | None = None) -> Manifest:
    """The published version `keys`, with this digest if one is given."""
    base = read_version(client, keys)
    if base is None or (digest and base.digest != digest):
        why = "is not in" if base is None else "holds other content in"
        raise UnusableBaseError(
            f"the base version {keys.stem} {why} {client.name}. Upload it first, from the export "
            f"of version {keys.version} or another Redis; `graphedit versions` lists what is there"
        )
    if base.state != PUBLISHED or digests.unservable(client, keys, base.digest):
        state = "incomplete" if base.state == PUBLISHED else base.state
        raise UnusableBaseError(
            f"the base version {keys.stem} in {client.name} is {state}. Choose a published one, or "
            f"restore it with `graphedit upload` from the export of version {keys.version}"
        )
    return base


def root_base(client: Client, keys: VersionKeys, layout: str) -> Manifest:
    """The version itself or, for a delta, its base: chains never form."""
    base = require_base(client, keys)
    if base.layout != layout:
        raise GraphEditError(
            f"the base version {keys.stem} has the layout {base.layout!r}, and a delta reads its "
            f"base in its own layout. Pass --layout {base.layout}, or leave --base_version out"
        )
    if not base.base_version:
        return base
    return require_base(client, VersionKeys(base.key_prefix, base.base_version), base.base_digest)


def base_tables(rows: VersionRows, base: Manifest) -> BaseTables:
    """The base's tables of the same names whose rows are laid out alike. Table ids can shift."""

    def looks(table: StoredTable) -> object:
        kind = table.dtype, table.stored_format, table.row_bytes, table.hashing is None
        return table.name, *kind, *table.shape[1:]

    known = {looks(table): table for table in base.tables}
    alike = (known.get(looks(table)) for table in rows.stored)
    return {t.name: (rows.layout.locate(base.keys, base.digest, t), t) for t in alike if t}


def on_base(rows: VersionRows, base: Manifest | None, changes: Mapping[str, Bytes]) -> VersionRows:
    """The same rows, of which only the changed ones are the version's own."""
    tables = base_tables(rows, base) if base else {}
    shared = {name: (at, changes[name]) for name, (at, _) in tables.items() if name in changes}
    return dataclasses.replace(rows, shared=shared, base_tables={n: tables[n][1] for n in shared})


def compared(
    client: Client, rows: VersionRows, base: Manifest, notify: Callable[[str], None]
) -> VersionRows:
    """The rows as a delta on `base`, found by reading all of that."""
    rows, known = renumbered(client, rows, alike := base_tables(rows, base), only=alike)
    return on_base(rows, base, find_changes(client, rows, alike, known, base.version, notify))


def partial_base(
    client: Client, keys: VersionKeys, digest: str, tables: list[StoredTable], layout: str
) -> Manifest | None:
    """A manifest for as much of a base as one delta reads.

    None if the base itself is there, or if a node may hold another model's rows under its name.
    """
    if (found := read_version(client, keys)) and not found.partial:
        is_whole = found.state == PUBLISHED and not digests.unservable(client, keys, digest)
        if is_whole or {found.digest, *digests.held(client, keys)} != {digest}:
            return None
    wanted = Manifest(keys.version, keys.key_prefix, digest, tables, secrets.token_hex(8))
    return dataclasses.replace(wanted, layout=layout, partial=True)
