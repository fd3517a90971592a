"""Streams a table's rows, under the ids by which the model looks them up."""

from collections.abc import Iterator

import numpy as np

from graphedit.core.errors import GraphEditError
from graphedit.core.tables import Bytes, Chunk, Ids, Part, Table
from graphedit.savedmodel.checkpoint import Checkpoint, rows_per_chunk


class ModelRows:
    """The rows of an export's tables, from its checkpoint or its constants."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = checkpoint

    def require_checkpoint(self) -> Checkpoint:
        if self.checkpoint is None:
            raise GraphEditError("the tables' values are in a checkpoint: pass saved_model_dir too")
        return self.checkpoint

    def chunks(self, table: Table) -> Iterator[Chunk]:
        step = rows_per_chunk(table.row_bytes)
        if table.hash_keys:
            ordered = self.sorted_keys(table)
            keys = self.require_checkpoint().read_keys(table.hash_keys.key, step)
            for ids, rows in zip(keys, self._rows(table.parts[0], step), strict=True):
                chunk = Chunk(ids, np.searchsorted(ordered, ids), rows)
                yield chunk.take(np.isin(ids, table.markers, invert=True))
            return
        first = 0
        for number, part in enumerate(table.parts):
            done = 0
            for rows in self._rows(part, step):
                local = np.arange(done, done := done + len(rows), dtype=np.int64)
                ids = (
                    local * len(table.parts) + number if table.partition == "mod" else local + first
                )
                yield Chunk(ids, ids, rows)
            first += done

    def id_chunks(self, table: Table) -> Iterator[Chunk]:
        keys, step = self.sorted_keys(table) if table.hash_keys else None, rows_per_chunk(1)
        for start in range(0, table.rows, step):
            places = np.arange(start, min(start + step, table.rows), dtype=np.int64)
            yield Chunk(
                places if keys is None else keys[places],
                places,
                np.empty((len(places), 0), np.uint8),
            )

    def sorted_keys(self, table: Table) -> Ids:
        assert table.hash_keys, "only a hash table has keys"
        ordered, done = np.empty(table.rows, np.int64), 0
        for keys in self.require_checkpoint().read_keys(table.hash_keys.key):
            live = keys[np.isin(keys, table.markers, invert=True)]
            ordered[done : done + len(live)] = live
            done += len(live)
        ordered.sort()
        return ordered

    def _rows(self, part: Part, step: int) -> Iterator[Bytes]:
        if not part.constant:
            return self.require_checkpoint().read_rows(part.key, part.extent, step)
        values = part.constant()
        rows = values.reshape(len(values), -1).view(np.uint8)
        return (rows[start : start + step] for start in range(0, len(rows), step))
