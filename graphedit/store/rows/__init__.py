"""Rows in Redis: one file for each layout, and uploading, checking and comparing with a base.

It may import store/redis/, runtime/ and core/.
"""
