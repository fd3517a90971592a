"""The versions in a serving folder: which it holds, and removing old ones. No TensorFlow."""

from __future__ import annotations

import os
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from graphedit.core import files
from graphedit.savedmodel.record import GRAPH_FILE, ConversionRecord, read_record

STAGING = ".graphedit-staging-"  # Not a number, so TensorFlow Serving does not try to load it.


def models_in(folder: str, key_prefix: str) -> dict[str, str]:
    """The stem of each model in or below a folder, by its real path."""
    stems, stack = {}, [folder]
    while stack:
        if record := read_record(path := stack.pop()):
            stems[files.absolute(path)] = record.stem
            continue
        for name, is_folder in files.listing(path).items():
            inner = files.join(path, name)
            # A store may go on listing a folder that was emptied.
            if (
                not is_folder
                or files.is_local(inner)
                or (files.exists(inner) and files.walk(inner))
            ):
                stems[f"{inner}/"] = key_prefix + name  # One that is being copied counts too.
                stack += [inner] * is_folder
    return stems


@dataclass(frozen=True)
class VersionFolder:
    """One that graphedit wrote, under the name that it gave it."""

    path: str
    record: ConversionRecord
    is_whole: bool

    def remove(self) -> None:
        """It stops being a model in one step."""
        path = self.path
        if files.is_local(path):
            with files.writing(path):
                hidden = files.join(os.path.dirname(path), STAGING + secrets.token_hex(4))
                os.rename(path, path := hidden)
        else:
            # The record goes last, so that the next run still knows a remnant for ours.
            for name in (GRAPH_FILE, *(n for n in files.listing(path) if n != "assets.extra")):
                files.remove(files.join(path, name))
        files.remove(path)


def version_folders(folder: str, key_prefix: str) -> list[VersionFolder]:
    found = []
    for name, is_folder in files.listing(folder).items():
        path = files.join(folder, name)
        record = read_record(path) if is_folder and not os.path.islink(path) else None
        if record and (record.key_prefix, record.version) == (key_prefix, name):
            found.append(VersionFolder(path, record, files.exists(files.join(path, GRAPH_FILE))))
    return found


def older_folders(
    folders: Collection[VersionFolder], count: int, served: Mapping[str, float]
) -> list[VersionFolder]:
    """All before the last `count` that can be served. `served` has those stems, with their dates.

    Numbers decide the order, as they do for TensorFlow Serving. Other names go by date.
    """

    def age(folder: VersionFolder) -> tuple[int, float]:
        name = folder.record.version
        return int(name) if name.isdigit() else -1, served.get(folder.record.stem, 0)

    ordered = sorted(folders, key=age)
    good = [n for n, f in enumerate(ordered) if f.is_whole and f.record.stem in served]
    first_kept = len(ordered) if not count else good[-count] if len(good) >= count else 0
    # What a killed run left goes as soon as a later version is there.
    return [
        f for n, f in enumerate(ordered) if n < (first_kept if f.is_whole else max(good, default=0))
    ]
