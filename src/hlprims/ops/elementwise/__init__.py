"""Elementwise chains."""
