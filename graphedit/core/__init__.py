"""What every package shares: tables, options, reports, errors, files and text.

It imports no other package.
"""
