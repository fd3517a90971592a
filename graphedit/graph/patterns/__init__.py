"""One recognised subgraph a file. An attempt gives a match or a reason, and changes nothing.

It may import ir/ and core/.
"""
