"""Rewrites that run before planning, and turn other kinds of lookup into plain gathers.

None changes what the model answers. It may import the rest of graph/, and core/.
"""
