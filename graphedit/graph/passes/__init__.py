"""One rewrite a file. rewrite.py runs them in order, on a copy of the model.

It may import the rest of graph/, and core/.
"""
