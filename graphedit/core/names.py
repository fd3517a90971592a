"""A version's name, and its bookkeeping keys in Redis."""

import re
import shlex
from dataclasses import dataclass

from graphedit.core.errors import UsageError

REGISTRY_KEY = "graphedit:versions"  # A set of every version's stem.
_VERSION = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,199}")
_LONGEST_PREFIX = 200


def is_version(text: str) -> bool:
    return bool(_VERSION.fullmatch(text))


@dataclass(frozen=True)
class VersionKeys:
    """A version under its key prefix."""

    key_prefix: str
    version: str

    def __post_init__(self) -> None:
        if not is_version(self.version):
            raise UsageError(
                f"{self.version!r} cannot be a version. Pass --model_version with up to 200 "
                "letters, digits, '.', '_' or '-', not starting with '.'"
            )
        if not self.key_prefix.isprintable() or len(self.key_prefix) > _LONGEST_PREFIX:
            raise UsageError(f"--key_prefix takes up to {_LONGEST_PREFIX} printable characters")

    @property
    def stem(self) -> str:
        """Prefix "a" with version "1" has the row keys of version "a1", so both have one claim."""
        return self.key_prefix + self.version

    @property
    def manifest_key(self) -> str:
        return manifest_key(self.stem)

    @property
    def digest_key(self) -> str:
        return f"{self.stem}:digest"

    def drop_command(self, url: str) -> str:
        """For messages. Without its prefix, it would name another model's version."""
        words = [f"--redis_url={url}", f"--model_version={self.version}"]
        words += [f"--key_prefix={self.key_prefix}"] * bool(self.key_prefix)
        return f"`graphedit drop {shlex.join(words)} --yes`"


def manifest_key(stem: str) -> str:
    return f"{stem}:manifest"
