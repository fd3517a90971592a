"""The benchmark, the examples and a C host. None of it is installed with the package."""
