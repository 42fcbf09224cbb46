"""The primitives. Each folder holds public functions, a registry entry and a NumPy reference."""
