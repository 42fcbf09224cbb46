"""The product by weights of a few bits, for models."""
