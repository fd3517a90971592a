"""One run's claim on a version, from before its first row until it is published or given up."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Sequence

from graphedit.core.errors import GraphEditError
from graphedit.core.tables import StoredTable
from graphedit.store.redis.client import Client
from graphedit.store.redis.fence import Fence
from graphedit.store.versions import digests
from graphedit.store.versions.manifest import (
    DROPPING,
    PUBLISHED,
    UPLOADED,
    UPLOADING,
    ClaimLostError,
    Manifest,
    fence_for,
    lost_error,
    read_manifest,
    register,
    registered,
    update,
)
from graphedit.store.versions.removal import remove_strays, remove_version

_ELSEWHERE = "Choose another --model_version, or a --key_prefix for this model"
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 60


class Claim:
    """The same digest joins or resumes. Another digest is refused."""

    def __init__(self, client: Client, wanted: Manifest) -> None:
        self.client, self.manifest, self._wanted = client, wanted, wanted
        self._wrote = False
        self.base: Claim | None = None  # If this run restores the part of a base that it needs.

    @property
    def is_ours(self) -> bool:
        return self.manifest.claim == self._wanted.claim

    def take(self, find_row: Callable[[], str | None], rows_match: Callable[[], bool]) -> None:
        client, wanted, keys = self.client, self._wanted, self._wanted.keys
        while True:
            if found := read_manifest(client, keys.stem):
                found.require_readable(client)
                if joined := update(client, found, self._join):
                    self.manifest = joined
                    register(client, joined)
                    return
            elif not (row := find_row() or self._find_digest()):
                self._create(wanted)
            elif self._lost_its_manifest(rows_match):
                # Under a claim of nobody's, since a failure must not remove rows that are served.
                self._create(dataclasses.replace(wanted, claim=secrets.token_hex(8), joined=True))
            # The row may also be that of a run which has claimed the version meanwhile.
            elif not read_manifest(client, keys.stem):
                raise GraphEditError(
                    f"{client.name} already holds keys of version {keys.version} that graphedit "
                    f"did not write for this model, such as {row}. They are never overwritten. "
                    f"{_ELSEWHERE}"
                )

    def _find_digest(self) -> str | None:
        """A digest without a manifest may be all that shows a version of another layout."""
        key = self._wanted.keys.digest_key
        return None if self.client.call("GET", key) is None else key

    def _lost_its_manifest(self, rows_match: Callable[[], bool]) -> bool:
        """As when a shard is lost. Equal rows alone prove nothing: another tool may have them."""
        keys = self._wanted.keys
        if held := digests.held(self.client, keys):
            return held == {self._wanted.digest}
        return keys.stem in registered(self.client) and rows_match()

    def _join(self, found: Manifest) -> Manifest:
        where = f"version {found.keys.stem} in {self.client.name}"
        drop = found.keys.drop_command(self.client.address.url)
        # Two bases may hold the same rows, but a manifest protects only its own.
        bases = {found.base_version, self._wanted.base_version} - {None}
        if found.digest != self._wanted.digest or len(bases) > 1:
            unfinished = (
                "" if found.state == PUBLISHED else f". If that upload was abandoned, run {drop}"
            )
            raise GraphEditError(
                f"{where} holds other content, and a version never changes. "
                f"{_ELSEWHERE}{unfinished}"
            )
        if found.state == DROPPING:
            raise GraphEditError(
                f"{where} is being dropped. Finish that with {drop}, then run this again"
            )
        found = dataclasses.replace(found, retired=found.retired and self._wanted.partial)
        if found.partial or self._wanted.partial:  # So that a drop finds the keys of both runs.
            by_size = sorted(
                [*self._wanted.tables, *found.tables], key=lambda t: (t.shape[0], bool(t.blocks))
            )
            tables = sorted({table.id: table for table in by_size}.values(), key=lambda t: t.id)
            found = dataclasses.replace(found, tables=tables, partial=True)
        if found.state == PUBLISHED or found.claim == self._wanted.claim:
            return found
        return found.touched(joined=True)

    def _advance(self, change: Callable[[Manifest], Manifest]) -> None:
        """A published manifest stays as it is, unless it is partial."""

        def unless_settled(current: Manifest) -> Manifest:
            settled = current.state == DROPPING or (
                current.state == PUBLISHED and not current.partial
            )
            return current if settled else change(current)

        result = update(self.client, self.manifest, unless_settled)
        if result is None or result.state == DROPPING:
            raise lost_error(self.client, self.manifest)
        self.manifest = result

    def place(self, tables: Sequence[StoredTable]) -> None:
        """Records the blocks before the first is written, so that a drop can find them."""

        def with_blocks(current: Manifest) -> Manifest:
            pairs = zip(current.tables, tables, strict=True)
            placed = [
                dataclasses.replace(old, blocks=old.blocks or new.blocks) for old, new in pairs
            ]
            return dataclasses.replace(current, tables=placed)

        self._advance(with_blocks)
        self._wanted = with_blocks(self._wanted)
        if [table.blocks for table in self.manifest.tables] != [table.blocks for table in tables]:
            raise GraphEditError(
                f"an earlier run found other rows changed in version {self.manifest.stem}, so its "
                f"base in {self.client.name} is or was damaged. Check the base with `graphedit "
                f"upload --check`. {_ELSEWHERE}"
            )

    def fence(self) -> Fence:
        """Every write goes through it: rows must never land under someone else's claim."""
        self._wrote = True
        return fence_for(self.client, self.manifest)

    def show_life(self) -> None:
        idle = time.time() - self.manifest.updated
        if self.manifest.state != PUBLISHED and idle > _SECONDS_BETWEEN_SIGNS_OF_LIFE:
            self.confirm()

    def confirm(self) -> None:
        due = time.time() - _SECONDS_BETWEEN_SIGNS_OF_LIFE
        self._advance(lambda m: m if m.updated > due else m.touched())

    def mark_uploaded(self, tables: list[StoredTable], needs_base: bool) -> None:
        """From here on the op serves the version."""

        def finish(current: Manifest) -> Manifest:
            if current.partial and not self._wanted.partial:
                current = current.touched(
                    partial=False, tables=tables, created=self._wanted.created
                )
            if current.state != UPLOADING:
                return current
            if current.partial:
                return current.touched(state=UPLOADED)
            if not needs_base:  # Every table went up whole, so the base is free to be dropped.
                current = dataclasses.replace(current, base_version=None, base_digest=None)
            counted = [
                dataclasses.replace(old, own_rows=new.own_rows)
                for old, new in zip(current.tables, tables, strict=True)
            ]
            return current.touched(state=UPLOADED, tables=counted)

        faulty = digests.faulty(self.client, self.manifest.keys, digest := self.manifest.digest)
        self.fence().set(dict.fromkeys(faulty, digest.encode()))
        self._advance(finish)

    def mark_published(self) -> None:
        self._advance(lambda current: current.touched(state=PUBLISHED))

    def abandon(self) -> bool:
        """Removes the rows if this run made the claim and nobody joined.

        False if rows are left that no published version owns.
        """
        return all([self._give_up(), not self.base or self.base.abandon()])

    def _give_up(self) -> bool:
        def give_up(current: Manifest) -> Manifest:
            alone = self.is_ours and not current.joined and current.state != PUBLISHED
            return dataclasses.replace(current, state=DROPPING) if alone else current

        with contextlib.suppress(GraphEditError):
            result = update(self.client, self.manifest, give_up)
            if result and (result.state != DROPPING or result.drop_mark):
                return result.state in (DROPPING, PUBLISHED)
            if not (result and remove_version(self.client, result)[1]) and self._wrote:
                self._sweep()
            return True
        return False

    def _sweep(self) -> None:
        """The claim has gone. On a cluster a row can land even then, and would stay for ever."""
        client, sweeping = self.client, dataclasses.replace(self._wanted, state=DROPPING)
        # With its digest still there, a version has only lost its manifest, and is being served.
        if self.manifest.state == PUBLISHED and client.call("GET", sweeping.keys.digest_key):
            return None
        while True:
            self._create(sweeping)
            if not (owner := read_manifest(client, sweeping.stem)):
                continue
            if not owner.is_readable:
                return None
            with contextlib.suppress(ClaimLostError):
                if owner.claim != sweeping.claim:
                    return remove_strays(client, sweeping, owner)
                if remove_version(client, owner)[1]:
                    return None

    def _create(self, manifest: Manifest) -> bool:
        return bool(self.client.call("SET", manifest.keys.manifest_key, manifest.to_bytes(), "NX"))
