"""Schedules written for hlprims 0.1 import `phase` from here."""

from hlprims.algorithms.window import phase

__all__ = ["phase"]
