"""Finding and opening files of rows, and a reader for each format.

It may import data/batch.py and core/.
"""
