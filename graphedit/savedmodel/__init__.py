"""The folder on disk: its protos, its checkpoint as a stream, its assets, and publishing it.

It may import core/.
"""
