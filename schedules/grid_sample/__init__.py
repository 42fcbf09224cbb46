"""Sampling maps at any points."""
