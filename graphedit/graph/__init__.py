"""Protos in, protos out, no I/O: finding the tables, and rewriting their lookups."""
