"""Notices and progress. They go to the `graphedit` logger, or to a bar on a terminal."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

log = logging.getLogger("graphedit")
_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress(action: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each number of rows done."""
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        with tqdm(desc=action, total=total, unit=" rows", unit_scale=True) as bar:
            yield bar.update
        return
    done, start = 0, time.monotonic()
    due = start + _SECONDS_BETWEEN_LINES

    def report() -> None:
        of = "" if total is None else f" of {total:,}"
        log.info("%s: %s%s rows in %.1f s", action, f"{done:,}", of, time.monotonic() - start)

    def advance(rows: int) -> None:
        nonlocal done, due
        done += rows
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            report()

    yield advance
    report()


class Notices(list[str]):
    """What a run has told its user, each thing once, kept for its report."""

    def add(self, text: str) -> None:
        if text not in self:
            self.append(text)
            log.warning("%s", text)
