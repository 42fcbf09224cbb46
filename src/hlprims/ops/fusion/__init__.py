"""Layers that run as one kernel."""
