"""Functions of arrays of any type, for models."""
