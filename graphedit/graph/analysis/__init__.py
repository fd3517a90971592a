"""Tracing tables, planning what moves, and describing models. It changes nothing.

It may import patterns/, ir/ and core/.
"""
