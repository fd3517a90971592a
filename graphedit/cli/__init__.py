"""The command line: arguments in, rendered reports out.

It may import every other package, and imports TensorFlow only through the verb that it runs.
"""
