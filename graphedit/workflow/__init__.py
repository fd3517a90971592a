"""The steps that verbs share. Each takes frozen results and returns the next.

It joins graph/, savedmodel/, store/ and data/, and may also import runtime/ and core/.
"""
