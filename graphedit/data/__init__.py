"""Users' rows: reading, sampling, feeding a signature, and writing results.

It may import core/.
"""
