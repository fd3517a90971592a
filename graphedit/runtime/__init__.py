"""Running models: the op library, sessions, comparing and scoring.

It may import core/.
"""
