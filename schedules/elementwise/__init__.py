"""The schedule of an elementwise chain."""
