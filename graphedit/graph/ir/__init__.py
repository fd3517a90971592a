"""An editable index over a model's protos: nodes, calls, constants and new nodes.

It may import core/.
"""
