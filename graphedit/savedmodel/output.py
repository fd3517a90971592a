"""The output folder, in which a version appears whole or not at all."""

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Iterator

import tensorflow as tf

from graphedit.core import files
from graphedit.core.errors import GraphEditError
from graphedit.core.files import gfile, join
from graphedit.savedmodel.folder import GRAPH_FILE, has_graph
from graphedit.savedmodel.record import RECORD_FILE, ConversionRecord, read_record

ID_FILE = "embed_name_to_ids.txt"
_STAGING = ".graphedit-staging-"  # Not a number, so TensorFlow Serving does not try to load it.
_ABANDONED_AFTER_SECONDS = 24 * 3600


class OutputFolder:
    """The user's output folder, and one version's place in it."""

    def __init__(self, folder: files.Path, version: str, source: str | None) -> None:
        self.folder = files.checked(folder)
        self.path = join(self.folder, version)
        self._local = files.is_local(self.folder)
        if source and f"{_absolute(self.folder)}/".startswith(f"{_absolute(source)}/"):
            raise GraphEditError(
                f"--output_dir {self.folder} is inside the source model, which is never changed. "
                "Choose another folder"
            )

    def holds(self, record: ConversionRecord) -> bool:
        """Whether this very version is already there. Other content under its name is an error."""
        with files.reading(self.path):
            if not gfile.exists(self.path) or (
                gfile.isdir(self.path) and not gfile.listdir(self.path)
            ):
                return False
            ours = gfile.isdir(self.path) and read_record(self.path) == record
            if ours and (has_graph(self.path) or not self._local):
                return has_graph(self.path)  # An object store may hold half of an earlier try.
        raise GraphEditError(
            f"{self.path} exists with other content, and a version never changes. Choose another "
            "--model_version or --output_dir"
        )

    def require_writable(self) -> None:
        probe = join(self.folder, _STAGING + secrets.token_hex(4))
        with files.writing(self.folder):
            gfile.makedirs(self.folder)
            try:
                with gfile.GFile(probe, "wb") as file:
                    file.write(b"probe")
            finally:
                with contextlib.suppress(tf.errors.NotFoundError):
                    gfile.remove(probe)

    @contextlib.contextmanager
    def staging(self) -> Iterator[str]:
        """A local folder in which to write and verify the model."""
        if self._local:
            self._remove_abandoned()
        path = join(
            self.folder if self._local else tempfile.gettempdir(), _STAGING + secrets.token_hex(4)
        )
        try:
            yield path
        finally:
            with contextlib.suppress(tf.errors.OpError):
                gfile.rmtree(path)

    def _remove_abandoned(self) -> None:
        """What a killed run left. A recent one may belong to a run that is still going."""
        with contextlib.suppress(OSError, tf.errors.OpError):
            for entry in os.scandir(self.folder):
                idle = entry.name.startswith(_STAGING) and time.time() - entry.stat().st_mtime
                if idle > _ABANDONED_AFTER_SECONDS:
                    gfile.rmtree(entry.path)

    def write_id_file(self, content: bytes) -> None:
        path = join(self.folder, ID_FILE)
        if not gfile.exists(path) or files.read(path) != content:
            with files.replacing(path) as file:
                file.write(content)

    def publish(self, staged: str, record: ConversionRecord) -> None:
        if self.holds(record):
            return  # Another run with the same content was quicker.
        if not self._local:
            # No atomic rename. The record marks the folder as ours; the graph makes it a model.
            for name in sorted(
                files.walk(staged), key=lambda n: (n != RECORD_FILE, n == GRAPH_FILE)
            ):
                files.write(join(self.path, name), files.blocks(join(staged, name)))
            return
        with files.writing(self.path):
            for name in files.walk(staged):
                with open(join(staged, name), "rb") as file:
                    os.fsync(file.fileno())
            try:
                os.rename(staged, self.path)
            except OSError:
                if not self.holds(record):
                    raise


def _absolute(path: str) -> str:
    return os.path.realpath(path) if files.is_local(path) else path
