"""Checking and timing any registered primitive."""
