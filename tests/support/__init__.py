"""Helpers that several test files share. Test files never import each other."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
