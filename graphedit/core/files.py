"""Files, local or remote, through tf.io.gfile and with errors that name the path."""

import contextlib
import io
import os
import posixpath
import secrets
import weakref
from collections.abc import Iterator
from typing import IO, Any

import tensorflow as tf

from graphedit.core.errors import GraphEditError
from graphedit.core.text import listed

gfile = tf.io.gfile
join = posixpath.join
Path = str | os.PathLike[str]
BLOCK_BYTES = 4 << 20


def checked(path: Path) -> str:
    """The path as text. An unknown scheme is refused: it might be taken for a local folder."""
    text = os.fspath(path).removeprefix("file://")
    if any("\ud800" <= letter <= "\udfff" for letter in text):
        raise GraphEditError(
            f"{text!a} is no text in this locale, and TensorFlow opens only UTF-8 paths. Set "
            "LC_ALL=C.UTF-8, or rename it"
        )
    scheme, remote, _ = text.partition("://")
    known = sorted(filter(None, gfile.get_registered_schemes()))
    if remote and scheme not in known:
        raise GraphEditError(
            f"{text}: this TensorFlow has no file system for {scheme}:// (it has {listed(known)}). "
            "Use a local path, or install the package that adds the scheme"
        )
    return text.rstrip("/") or text


def is_local(path: str) -> bool:
    return "://" not in path


@contextlib.contextmanager
def explained(action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, OSError) as error:
        cause = error.message if isinstance(error, tf.errors.OpError) else error
        raise GraphEditError(f"cannot {action}: {cause}. {advice}") from error


def reading(path: str) -> contextlib.AbstractContextManager[None]:
    return explained(f"read {path}", "Check the path and its permissions")


def writing(path: str) -> contextlib.AbstractContextManager[None]:
    return explained(
        f"write to {path}", "Check its permissions and the free space, or choose another place"
    )


def read(path: str) -> bytes:
    with reading(path), gfile.GFile(path, "rb") as file:
        return bytes(file.read())


def blocks(path: str) -> Iterator[bytes]:
    with reading(path), gfile.GFile(path, "rb") as file:
        while block := file.read(BLOCK_BYTES):
            yield block


def write(path: str, content: bytes | Iterator[bytes]) -> None:
    with writing(path):
        gfile.makedirs(posixpath.dirname(path) or ".")
        with open_file(path, "wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` only once it is whole."""
    folder, name = posixpath.split(path)
    draft = join(folder, f".{name}.{secrets.token_hex(4)}.partial")
    try:
        with writing(path):
            gfile.makedirs(folder or ".")
            with open_file(draft, "wb") as file:
                yield file
            gfile.rename(draft, path, overwrite=True)
    finally:
        with contextlib.suppress(tf.errors.OpError):
            gfile.remove(draft)


def walk(folder: str) -> list[str]:
    """The files below `folder`, relative to it."""
    with reading(folder):
        paths = [join(parent, name) for parent, _, names in gfile.walk(folder) for name in names]
    return sorted(path[len(folder) :].lstrip("/") for path in paths)


def size(path: str) -> int:
    with reading(path):
        return int(gfile.stat(path).length)


def modified(path: str) -> float:
    with reading(path):
        return os.stat(path).st_mtime if is_local(path) else gfile.stat(path).mtime_nsec / 1e9


class RandomAccess:
    """Open files, end to end, for any number of interleaved readers."""

    def __init__(self, *paths: str) -> None:
        self._files = []
        for path in paths:
            file = open(path, "rb") if is_local(path) else gfile.GFile(path, "rb")  # noqa: SIM115
            weakref.finalize(self, file.close)
            self._files.append((file, size(path)))

    def read(self, offset: int, count: int) -> bytes:
        parts = []
        for file, length in self._files:
            if count and offset < length:
                file.seek(offset)
                parts.append(file.read(min(count, length - offset)))
                count -= len(parts[-1])
            offset = max(0, offset - length)
        return b"".join(parts)


def open_file(path: str, mode: str) -> IO[bytes]:
    """A GFile behind the io interface, which gzip, csv and pyarrow expect."""
    raw = _Raw(gfile.GFile(path, mode), mode)
    return io.BufferedReader(raw, 1 << 18) if mode == "rb" else io.BufferedWriter(raw, 1 << 18)


class _Raw(io.RawIOBase):
    """Adapts TensorFlow's file to Python's raw interface."""

    def __init__(self, file: Any, mode: str) -> None:
        self._file, self._reads, self._position = file, mode == "rb", 0
        if not self._reads:
            file.write(b"")  # GFile creates the file at the first write.

    def readable(self) -> bool:
        return self._reads

    seekable = readable

    def writable(self) -> bool:
        return not self._reads

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def write(self, data: Any) -> int:
        self._file.write(content := bytes(data))
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = 0) -> int:
        if self._reads:
            self._file.seek(offset, whence)
            self._position = self._file.tell()
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._file.close()
