"""Frozen, hashable, validated descriptions of what to compute. Nothing here knows Halide."""
