"""A quicker start for the processes that are graphedit's own."""

import contextlib
import gc
import sys
from collections.abc import Iterator

# TensorFlow imports these if it can, and they bring SciPy, pandas and Matplotlib along.
_UNNEEDED = ("keras", "jax")


@contextlib.contextmanager
def lean_imports() -> Iterator[None]:
    """In this block TensorFlow loads in about half the time. What it skips stays importable."""
    if "tensorflow" in sys.modules:
        yield
        return
    hidden = [name for name in _UNNEEDED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None means "absent".
    gc.disable()
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()  # Modules live to the end, so no collection needs to look at them.
        gc.enable()
