"""Several shapes in one module."""
