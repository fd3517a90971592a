"""Moves a SavedModel's embedding tables to Redis. docs/python.md describes these names."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graphedit.errors import GraphEditError, UsageError, VerificationError

if TYPE_CHECKING:
    from graphedit.demonstration import demo
    from graphedit.editor import MetaGraphEditor
    from graphedit.housekeeping import drop, versions
    from graphedit.inspection import inspect
    from graphedit.pipeline import convert
    from graphedit.prediction import Predictor, predict
    from graphedit.restoring import upload
    from graphedit.runtime.library import load_op_library, op_library_path, stats
    from graphedit.verification import verify

__version__ = "0.1.0"
__all__ = [
    "GraphEditError",
    "MetaGraphEditor",
    "Predictor",
    "UsageError",
    "VerificationError",
    "convert",
    "demo",
    "drop",
    "inspect",
    "load_op_library",
    "op_library_path",
    "predict",
    "stats",
    "upload",
    "verify",
    "versions",
]

# Imported on first use, since TensorFlow takes seconds to load.
_MODULES = {
    "MetaGraphEditor": "editor",
    "Predictor": "prediction",
    "convert": "pipeline",
    "demo": "demonstration",
    "drop": "housekeeping",
    "inspect": "inspection",
    "load_op_library": "runtime.library",
    "op_library_path": "runtime.library",
    "predict": "prediction",
    "stats": "runtime.library",
    "upload": "restoring",
    "verify": "verification",
    "versions": "housekeeping",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'graphedit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphedit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
