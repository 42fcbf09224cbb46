"""Sampling maps at any points, for models."""
