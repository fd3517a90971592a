"""The output folder, in which a version appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator

from graphedit.core import files
from graphedit.core.errors import GraphEditError
from graphedit.core.files import join
from graphedit.savedmodel.folder import has_graph
from graphedit.savedmodel.record import GRAPH_FILE, RECORD_FILE, ConversionRecord, read_record
from graphedit.savedmodel.version_folders import STAGING

ID_FILE = "embed_name_to_ids.txt"
_ABANDONED_AFTER_SECONDS = 24 * 3600


class OutputFolder:
    """The user's output folder, and one version's place in it."""

    def __init__(self, folder: files.Path, version: str, source: str | None) -> None:
        self.folder = files.checked(folder)
        self.path = join(self.folder, version)
        self._local = files.is_local(self.folder)
        if source and f"{files.absolute(self.folder)}/".startswith(f"{files.absolute(source)}/"):
            raise GraphEditError(
                f"--output_dir {self.folder} is inside the source model, which is never changed. "
                "Choose another folder"
            )

    def holds(self, record: ConversionRecord) -> bool:
        """Whether this very version is already there. Other content under its name is an error."""
        if not files.exists(self.path):
            return False
        if files.is_folder(self.path):
            found = read_record(self.path)
            if has_graph(self.path):
                if found == record:
                    return True
            elif found:  # Half of an earlier try, which no server can have loaded.
                if not self._local and (found.stem, found.source) == (record.stem, record.source):
                    return False
            elif all(name.endswith(files.DRAFT_ENDING) for name in files.walk(self.path)):
                return False
        raise GraphEditError(
            f"{self.path} exists with other content, and a version never changes. Choose another "
            "--model_version or --output_dir"
        )

    def require_writable(self) -> None:
        files.write(probe := join(self.folder, STAGING + secrets.token_hex(4)), b"probe")
        files.remove(probe)

    @contextlib.contextmanager
    def staging(self) -> Iterator[str]:
        """A local folder in which to write and verify the model."""
        if self._local:
            self._remove_abandoned()
        path = join(
            self.folder if self._local else tempfile.gettempdir(), STAGING + secrets.token_hex(4)
        )
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def _remove_abandoned(self) -> None:
        """What a killed run left. A recent one may belong to a run that is still going."""
        with contextlib.suppress(OSError):
            for entry in os.scandir(self.folder):
                idle = entry.name.startswith(STAGING) and time.time() - entry.stat().st_mtime
                if idle > _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(entry.path, ignore_errors=True)

    def write_id_file(self, content: bytes) -> None:
        path = join(self.folder, ID_FILE)
        if not files.exists(path) or files.read(path) != content:
            with files.replacing(path) as file:
                file.write(content)

    def publish(self, staged: str, record: ConversionRecord) -> None:
        if self.holds(record):
            return  # Another run with the same content was quicker.
        if not self._local:
            self._copy(staged)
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

    def _copy(self, staged: str) -> None:
        """A store cannot rename. The record marks a folder as ours, and the graph as a model."""
        others = [name for name in files.walk(staged) if name not in (RECORD_FILE, GRAPH_FILE)]
        try:
            files.remove(self.path)
            for name in (RECORD_FILE, *others, GRAPH_FILE):
                content = files.blocks(join(staged, name))
                if name in others or (name == RECORD_FILE and files.is_object_store(self.path)):
                    files.write(join(self.path, name), content)
                    continue
                with files.replacing(join(self.path, name)) as file:
                    file.writelines(content)
        except BaseException:
            with contextlib.suppress(GraphEditError):
                if not has_graph(self.path):
                    files.remove(self.path)
            raise
