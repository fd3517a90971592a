"""Talking to Redis: addresses, connections, routing, fenced writes, memory and replicas.

It may import core/.
"""
