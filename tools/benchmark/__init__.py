"""Measures every figure in docs/performance.md. Run it with `python -m tools.benchmark`."""
