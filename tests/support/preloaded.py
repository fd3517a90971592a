"""What forks.py's processes start with, imported as a real verifying process imports it."""

import importlib

from graphedit.core.startup import lean_imports

with lean_imports():
    for name in ("graphedit.verbs.convert", "graphedit.cli.main", "pytest", "pandas"):
        importlib.import_module(name)
