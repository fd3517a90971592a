"""Files, local or in an object store, with errors that name the path. TensorFlow is not needed."""

import contextlib
import fnmatch
import functools
import io
import os
import posixpath
import re
import secrets
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.fs

from graphedit.core.errors import GraphEditError, UsageError
from graphedit.core.text import listed

join = posixpath.join
Path = str | os.PathLike[str]
BLOCK_BYTES = 4 << 20
DRAFT_ENDING = ".partial"
_OBJECT_STORES = ("gs", "hdfs", "s3")
_READ_AHEAD = 1 << 20
_LARGEST_MOVE = 4 << 30  # S3 moves an object by a copy, which it refuses beyond 5 GB.


def checked(path: Path) -> str:
    """The path as text. An unknown scheme is refused: it might be taken for a local folder."""
    text = os.fspath(path).removeprefix("file://")
    if any("\ud800" <= letter <= "\udfff" for letter in text):
        raise GraphEditError(
            f"{text!a} is no text in this locale, and TensorFlow opens only UTF-8 paths. Set "
            "LC_ALL=C.UTF-8, or rename it"
        )
    scheme, remote, rest = text.partition("://")
    if remote and scheme in _OBJECT_STORES and re.search(r"^[^/]*[@?]|\?\w+=", rest):
        raise UsageError(
            f"a {scheme}:// path takes no credentials or options. Set them in the store's usual "
            "variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"
        )
    if remote and scheme not in _OBJECT_STORES:
        from graphedit.core.tf_files import schemes

        if scheme not in schemes():
            raise GraphEditError(
                f"{text}: there is no file system for {scheme}://. Use a local path, or one of "
                f"{listed(sorted({*_OBJECT_STORES, *schemes()}))}"
            )
    return text.rstrip("/") or text


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return os.path.realpath(path) if is_local(path) else path


def _locate(path: str) -> tuple[Any, str]:
    """The file system, and the path within it."""
    scheme, remote, rest = path.partition("://")
    if not remote:
        return pyarrow.fs.LocalFileSystem(), os.path.join(os.getcwd(), path)
    if scheme not in _OBJECT_STORES:
        from graphedit.core.tf_files import TensorFlowFiles

        return TensorFlowFiles(), path
    host, _, inner = rest.partition("/")
    settings = frozenset(pair for pair in os.environ.items() if pair[0].startswith("AWS_"))
    system, root = _connect(f"{scheme}://{host}/", settings)
    return system, posixpath.normpath(join(root, inner.lstrip("/")))


@functools.lru_cache(16)
def _connect(uri: str, _settings: object) -> Any:
    try:
        return pyarrow.fs.FileSystem.from_uri(uri)
    except pa.ArrowException as error:
        raise OSError(str(error)) from error


@contextlib.contextmanager
def _explained(action: str, path: str, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = advice if is_local(path) else "Check the path, the credentials and the endpoint"
        raise GraphEditError(f"cannot {action} {path}: {error}. {advice}") from error


def reading(path: str) -> contextlib.AbstractContextManager[None]:
    return _explained("read", path, "Check the path and its permissions")


def writing(path: str) -> contextlib.AbstractContextManager[None]:
    advice = "Check its permissions and the free space, or choose another place"
    return _explained("write to", path, advice)


def _info(path: str, needed: bool = False) -> pyarrow.fs.FileInfo:
    with reading(path):
        system, inner = _locate(path)
        info = system.get_file_info(inner)
        if needed and info.type == pyarrow.fs.FileType.NotFound:
            raise FileNotFoundError("there is no such file")
        return info


def exists(path: str) -> bool:
    return bool(_info(path).type != pyarrow.fs.FileType.NotFound)


def is_folder(path: str) -> bool:
    return bool(_info(path).type == pyarrow.fs.FileType.Directory)


def size(path: str) -> int:
    return int(_info(path, needed=True).size or 0)


def modified(path: str) -> float:
    return float(_info(path, needed=True).mtime_ns) / 1e9


def listing(folder: str) -> dict[str, bool]:
    """The names in a folder, sorted, each with whether it is a folder itself."""
    with reading(folder):
        system, inner = _locate(folder)
        found = system.get_file_info(pyarrow.fs.FileSelector(inner))
    return dict(sorted((i.base_name, i.type == pyarrow.fs.FileType.Directory) for i in found))


def walk(folder: str) -> list[str]:
    """The files below `folder`, relative to it."""
    found = []
    for name, inner in listing(folder).items():
        if not inner:
            found.append(name)
        elif is_local(folder) or exists(join(folder, name)):  # A store may list an emptied one.
            found += [join(name, below) for below in walk(join(folder, name))]
    return sorted(found)


def glob(pattern: str) -> list[str]:
    if not re.search(r"[*?\[]", pattern):
        return [pattern] if exists(pattern) else []
    parent, name = posixpath.split(pattern)
    folders = [parent] if is_folder(parent) else list(filter(is_folder, glob(parent)))
    return [join(f, match) for f in folders for match in fnmatch.filter(listing(f), name)]


def open_file(path: str, mode: str) -> IO[bytes]:
    if is_local(path):
        return open(path, mode, 1 << 18)
    system, inner = _locate(path)
    if mode == "rb":
        return io.BufferedReader(system.open_input_file(inner), _READ_AHEAD)
    return io.BufferedWriter(system.open_output_stream(inner, compression=None), 1 << 18)


def read(path: str) -> bytes:
    with reading(path), open_file(path, "rb") as file:
        return file.read()


def blocks(path: str) -> Iterator[bytes]:
    with reading(path), open_file(path, "rb") as file:
        while block := file.read(BLOCK_BYTES):
            yield block


def is_object_store(path: str) -> bool:
    """It has no folders, and a file appears there only once it is complete."""
    return path.startswith(("s3://", "gs://"))


def _make_parent(path: str) -> None:
    """An object store needs no folders, and an empty one would look like a version."""
    if not is_object_store(path):
        system, inner = _locate(posixpath.dirname(path))
        system.create_dir(inner)


def write(path: str, content: bytes | Iterator[bytes]) -> None:
    with writing(path):
        _make_parent(path)
        with open_file(path, "wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` only once it is whole."""
    folder, name = posixpath.split(path)
    draft = join(folder, f".{name}.{secrets.token_hex(4)}{DRAFT_ENDING}")
    try:
        with writing(path):
            _make_parent(path)
            with open_file(draft, "wb") as file:
                yield file
            if path.startswith("s3://") and size(draft) > _LARGEST_MOVE:
                write(path, blocks(draft))
            else:
                system, inner = _locate(draft)
                system.move(inner, _locate(path)[1])
    finally:
        with contextlib.suppress(GraphEditError):
            remove(draft)


def remove(path: str) -> None:
    """A file, or a folder with all that it holds. It need not exist."""
    with _explained("remove", path, "Check its permissions"):
        system, inner = _locate(path)
        if is_folder(path):
            # Some stores keep a folder that is emptied through its parent.
            for name, is_inner in () if is_local(path) else listing(path).items():
                if is_inner:
                    remove(join(path, name))
            system.delete_dir(inner)
        elif exists(path):
            system.delete_file(inner)


@contextlib.contextmanager
def local_copy(folder: str) -> Iterator[str]:
    """For TensorFlow, which cannot read an object store. A local folder is itself."""
    if is_local(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="graphedit-") as copy:
        for name in walk(folder):
            if ".." not in name.split("/"):  # An object's name is any text.
                write(join(copy, name), blocks(join(folder, name)))
        yield copy


class RandomAccess:
    """Open files, end to end, for any number of readers in any threads."""

    def __init__(self, *paths: str) -> None:
        self._files, self._remote = [], not is_local(paths[0])
        self._held = -1, b""  # The last read, by its offset.
        for system, inner in map(_locate, paths):
            file = system.open_input_file(inner)
            weakref.finalize(self, file.close)
            self._files.append((file, file.size()))

    def read(self, offset: int, count: int) -> bytes:
        """A store's requests are slow, so small reads that follow each other share one."""
        if not self._remote or count >= _READ_AHEAD:
            return self.read_exactly(offset, count)
        start, held = self._held
        if not start <= offset <= offset + count <= start + len(held):
            follows = start <= offset <= start + len(held)
            start, held = self._held = (
                offset,
                self.read_exactly(offset, _READ_AHEAD if follows else count),
            )
        return held[offset - start : offset - start + count]

    def read_exactly(self, offset: int, count: int) -> bytes:
        parts = []
        for file, length in self._files:
            if count and offset < length:
                parts.append(file.read_at(min(count, length - offset), offset))
                count -= len(parts[-1])
            offset = max(0, offset - length)
        return b"".join(parts)
