"""Protos in, protos out, and no I/O: finding tables, and rewriting their lookups.

It may import core/. Inside it, imports point from passes/ to analysis/ to patterns/ to ir/.
"""
